"""The rows of a table that are no measurement: failures, warm-ups, and a spreadsheet's Mean and Total."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence

from nightbench.base.words import listed
from nightbench.formats.readers.report import FAILED, NO_VALUE, SKIPPED, fail, number, text
from nightbench.formats.readers.roles import REMARKS, REPEAT
from nightbench.formats.readers.tables import INDEX, Table, is_number
from nightbench.model.run import Reading, Status
from nightbench.model.units import words_in

_SUCCESS = re.compile(r"(is )?(success|succeeded|ok)")
_CHECK = re.compile(r"(is )?(correct|correctness|passed|allclose)")  # a number there is a score
_HTTP_CODE = re.compile(r"(http )?status( code)?|(http|response) code")
_COUNTING = r"(num|n|number|of|total|count|http|reqs?|requests?|queries|responses|calls)"
_FAILURES = re.compile(
    rf"({_COUNTING} )*(fails?|failed|failures?|errors|errored|timeouts|error(?= {_COUNTING}))( {_COUNTING})*"
)
_NO_ERROR = (*NO_VALUE, "false", "no", "ok", "success", "no error")
_FALSE = {"true": "false", "t": "f", "yes": "no", "y": "n", "1": "0", "1.0": "0.0"}
_TRUE = {false: true for true, false in _FALSE.items()} | {"fail": "pass", "failed": "passed"}

_SUMMARY = re.compile(
    r"((grand |sub)?totals?|mean|average|avg|overall|median|g(eo)?mean|geometric mean|std ?(dev)?|stdev|sd"
    r"|standard deviation|(?P<operator>sum|min(imum)?|max(imum)?|count))[:.]?",
    re.IGNORECASE,
)


@functools.lru_cache(1024)
def is_outcome(title: str) -> bool:
    """Whether a script says under this title that a request or a check failed: by a flag, an HTTP code or a count."""
    return any(pattern.fullmatch(words_in(title)) for pattern in (_SUCCESS, _CHECK, _HTTP_CODE, _FAILURES))


@functools.lru_cache(1024)
def on_success(title: str, cell: str) -> str:
    """What the cell of an outcome would hold if nothing had failed."""
    words = words_in(title)
    if _HTTP_CODE.fullmatch(words):
        return "200" if re.fullmatch(r"[45]\d\d(\.0)?", cell) else cell
    if _FAILURES.fullmatch(words) and re.fullmatch(r"[1-9][\d,. ]*", cell):
        return "0"
    opposite = (_FALSE if _FAILURES.fullmatch(words) else _TRUE).get(cell.lower())
    if opposite is None or (_CHECK.fullmatch(words) and number(cell) is not None):
        return cell
    if cell.isupper():  # the letter case stays, since it becomes part of a case's name
        return opposite.upper()
    return opposite if cell.islower() else opposite.title()


def ended_badly(reading: Reading, status: object, error: object, outcomes: Mapping[str, str]) -> bool:
    """Marks the reading if a row says that it failed or was skipped. Its numbers are then no measurement.

    A request that fails returns early and eases the load, so its time would read as an improvement.
    """
    status, error = text(status) or "", text(error) or ""
    if error.lower() in _NO_ERROR or not re.search(r"[^\W\d]{3}", error):  # the latter is a figure, such as 1e-3
        error = ""
    if SKIPPED.match(status):
        if reading.status is Status.OK:
            reading.status, reading.error = Status.SKIPPED, error or f"its status is {status!r}"
    elif FAILED.match(status):
        fail(reading, f"its status is {status!r}" + (error and f": {error[:2000]}"))
    elif error:
        fail(reading, error[:2000])
    elif bad := [title for title, cell in outcomes.items() if on_success(title, cell) != cell]:
        fail(reading, f"its '{bad[0]}' is {outcomes[bad[0]]}")
    else:
        return False
    return True


def without_summaries(table: Table, keys: Sequence[str] = ()) -> Table:
    """Leaves out warm-ups and the rows that sum up others, with a note. Names in a column of `keys` all stay."""
    left_out: dict[int, str] = {}
    for key, cells in table.columns.items():
        has_numbers = any(map(is_number, cells[:100]))
        if key in REMARKS or (key in keys and not has_numbers):
            continue
        if key in ("is_warmup", "is_warm_up") and key not in keys:  # a plain `warmup` may as well be a setting
            left_out |= {place: f"{key}={cell}" for place, cell in enumerate(cells) if cell.lower() in _FALSE}
        else:
            for place in _summaries(key, cells, has_numbers):
                left_out[place] = cells[place] or f"line {table.lines[place]}"
    kept = [place for place in range(len(table.lines)) if place not in left_out] if left_out else []
    if not kept:
        return table
    columns = {key: [cells[place] for place in kept] for key, cells in table.columns.items()}
    note = f"left out {listed(map(repr, sorted(set(left_out.values()))), 5)}: such a row is no measurement of its own"
    return Table(table.titles, columns, [table.lines[p] for p in kept], table.decimal_mark, [*table.notes, note])


def _summaries(key: str, cells: list[str], has_numbers: bool) -> list[int]:
    """The places of the rows that this column labels as summaries."""
    if has_numbers and REPEAT.fullmatch(words_in(key)):  # `warm-up`, a mean in another language, or no label
        return [place for place, cell in enumerate(cells) if not any(map(str.isdigit, cell))]
    marked = {place: found for place, cell in enumerate(cells) if (found := _SUMMARY.fullmatch(cell))}
    others = [cell for place, cell in enumerate(cells[:1000]) if cell and place not in marked]
    if all(map(is_number, others)) and (others or (key == INDEX and not all(cells))):
        return list(marked)
    if "50%" in others:  # of the rows of pandas' `describe()`, these two do not say how long anything took
        return [place for place in marked if cells[place] in ("count", "std")]
    # Among names, `sum`, `Max` and `mean` may be operators, and `total` the last phase that a script times.
    last = list(itertools.takewhile(marked.__contains__, reversed(range(len(cells)))))
    last = [place for place in last if cells[place] not in ("total", "mean", "median", "std", "sum", "min", "max")]
    return last if others and not all(marked[place]["operator"] for place in last) else []
