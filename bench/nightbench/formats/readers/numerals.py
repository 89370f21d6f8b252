"""Numbers as spreadsheets write them: with a decimal point or comma, and perhaps in groups of three digits."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from nightbench.formats.readers.report import Malformed, number, split_unit
from nightbench.formats.readers.units import direction_of, unit_in

_SPACES = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019](?=\d{3}(\D|$))")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


def parse(cell: str, mark: str) -> float | None:
    if mark == "." and (found := number(cell)) is not None:
        return found
    cell = _SPACES.sub("", cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("\u2212", "-"))
    group = "," if mark == "." else "."
    if _GROUPED[mark].fullmatch(cell):
        cell = cell.replace(group, "")
    return None if group in cell else number(cell.replace(",", "."))


def is_number(cell: str) -> bool:
    return any(parse(cell, mark) is not None for mark in ".,")


def _marks(cell: str) -> str:
    """Those under which it is a number."""
    digits = split_unit(cell)[0]
    return "".join(mark for mark in ".," if parse(digits, mark) is not None)


def _first_cells(columns: Iterable[list[str]]) -> Iterator[str]:
    return (cell for column in columns for cell in column[:10_000])


def _shown_by(columns: Iterable[list[str]]) -> str | None:
    cells = (cell for cell in _first_cells(columns) if "." in cell or "," in cell)
    votes = Counter(marks for cell in cells if len(marks := _marks(cell)) == 1)
    return max(".,", key=lambda mark: votes[mark]) if votes else None


def decimal_mark(columns: Mapping[str, list[str]], delimiter: str) -> str | None:
    """Columns that plainly hold results decide, since in any other one `16,32` may be a label."""
    if not any("," in cell for column in columns.values() for cell in column):
        return "."
    results = [column for title, column in columns.items() if direction_of(title, unit_in(title))]
    if mark := _shown_by(results):
        return mark
    if (mark := _shown_by(columns.values())) != ",":
        return mark
    if delimiter == ",":
        return "." if results or any("." in cell and _marks(cell) for cell in _first_cells(columns.values())) else ","
    if not (doubt := next((cell for cell in _first_cells(results) if "." in cell and _marks(cell) == ".,"), None)):
        return ","
    if all("." in cell for cell in _first_cells(results) if _marks(cell)):  # three decimals throughout
        return "."
    raise Malformed(
        f"{doubt} could be {doubt} or {doubt.replace('.', '')}, as another column seems to have decimal commas. "
        "If that column holds labels, name it with --key. If not, write this number with no point"
    )
