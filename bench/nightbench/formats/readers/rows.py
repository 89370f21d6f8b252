"""The columns in which a script says that a request or a check failed: a flag, an HTTP code or a count."""

import re
from collections.abc import Mapping

from nightbench.formats.readers.report import fail
from nightbench.model.run import Reading

_FLAG = re.compile(r"(is_)?(success|succeeded|ok)")
_CHECK = re.compile(r"(is_)?(correct|correctness|passed|allclose)")  # a number there is a score
_CODE = re.compile(r"(http_)?status(_code)?|(http|response)_code")
_COUNT = re.compile(r"(num_|n_)?failed(_requests)?|failure_count")
_TRUE = {"false": "true", "f": "t", "no": "yes", "n": "y", "0": "1", "0.0": "1.0"}
_FALSE = {true: false for false, true in _TRUE.items()}
_PASSED = _TRUE | {"fail": "pass", "failed": "passed"}


def is_true(cell: str) -> bool:
    return cell.lower() in _FALSE


def is_outcome(key: str) -> bool:
    return any(pattern.fullmatch(key) for pattern in (_FLAG, _CHECK, _CODE, _COUNT))


def on_success(key: str, cell: str) -> str:
    """What the cell would hold if nothing had failed."""
    if _FLAG.fullmatch(key) or (_CHECK.fullmatch(key) and cell.isalpha()):
        return _turned(cell, _PASSED)
    if _CODE.fullmatch(key):
        return "200" if re.fullmatch(r"[45]\d\d(\.0)?", cell) else cell
    if _COUNT.fullmatch(key):
        return "0" if re.fullmatch(r"[1-9]\d*(\.0)?", cell) else _turned(cell, _FALSE)
    return cell


def _turned(cell: str, opposites: Mapping[str, str]) -> str:
    """The opposite keeps the cell's letter case, since it becomes part of a case's name."""
    opposite = opposites.get(cell.lower())
    if opposite is None:
        return cell
    return opposite if cell.islower() else opposite.upper() if cell.isupper() else opposite.title()


def has_failed(reading: Reading, cells: Mapping[str, str]) -> bool:
    """A request that fails returns early and eases the load, so its time would read as an improvement."""
    for key, cell in cells.items():
        if on_success(key, cell) != cell:
            fail(reading, f"its '{key}' is {cell}")
            return True
    return False
