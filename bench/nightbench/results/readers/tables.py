"""CSV as programs and spreadsheets save it: any usual delimiter, a title above the header, decimal commas."""

import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

from nightbench.results.readers.report import Malformed, number
from nightbench.results.readers.units import unit_in

_DELIMITERS = ",;\t|"
_SPACES = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019](?=\d{3}(\D|$))")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]  # by the column's key; a short row lacks the last ones


@dataclass(frozen=True)
class Table:
    titles: dict[str, str]  # each column's title as written, by its key: lower case, with _ for spaces
    rows: list[Row]
    decimal_mark: str | None  # none where no cell shows which it is

    def value(self, row: Row, key: str) -> float | str:
        """The cell's number, or else its text."""
        cell = row.cells.get(key, "")
        with_point, with_comma = (_parse(cell, mark) for mark in ".,")
        if self.decimal_mark is None and "," in cell and None not in (with_point, with_comma):
            raise Malformed(f"{cell} could be {with_point:g} or {with_comma:g}. Write it with no comma", row.line)
        found = with_comma if self.decimal_mark == "," else with_point
        if found is None and (with_point, with_comma) != (None, None):
            raise Malformed(f"{cell} has another decimal mark than the rest of the file. Use one", row.line)
        return cell if found is None else found


def column_key(title: str) -> str:
    return re.sub(r"\s+", "_", title.lower())


def _parse(cell: str, mark: str) -> float | None:
    cell = _SPACES.sub("", cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("\u2212", "-"))
    group = "," if mark == "." else "."
    if _GROUPED[mark].fullmatch(cell):
        cell = cell.replace(group, "")
    return None if group in cell else number(cell.replace(",", "."))


def _is_number(cell: str) -> bool:
    return any(_parse(cell, mark) is not None for mark in ".,")


def _decimal_mark(rows: list[Row]) -> str | None:
    votes: Counter[str] = Counter()
    for cell in {cell for row in rows for cell in row.cells.values() if "." in cell or "," in cell}:
        if len(marks := [mark for mark in ".," if _parse(cell, mark) is not None]) == 1:
            votes.update(marks)
    return max(".,", key=lambda mark: votes[mark]) if votes else None


def _records(text: str, delimiter: str, strict: bool) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        records = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise Malformed(f"this is not valid CSV: {error}", reader.line_num) from error
    return [(line, cells) for line, cells in records if any(cells) and not cells[0].startswith("# ")]


def _header_index(records: list[tuple[int, list[str]]]) -> int | None:
    """The first of the widest rows that hold no number, before the numbers begin."""
    best = None
    for index, (_, cells) in enumerate(records):
        if any(map(_is_number, cells)):
            if best is not None and sum(map(bool, records[best][1])) * 2 > sum(map(bool, cells)):
                break
        elif best is None or sum(map(bool, cells)) > sum(map(bool, records[best][1])):
            best = index
    return best


def _holds_units(cells: list[str]) -> bool:
    return not any(map(_is_number, cells)) and any(cell and unit_in(f"x {cell}") == cell for cell in cells[1:])


def _delimiter(text: str) -> str:
    def fit(delimiter: str) -> tuple[int, int]:
        """The right one cuts out the most numbers, into the widest header."""
        records = _records(text[:20_000], delimiter, strict=False)[:50]
        if (index := _header_index(records)) is None or (width := len(records[index][1])) < 2:
            return 0, delimiter == ","
        return sum(_is_number(cell) for _, cells in records[index + 1 :] for cell in cells[:width]), width

    return max(_DELIMITERS, key=fit)


def parse_table(text: str) -> Table:
    if "\0" in text:
        raise Malformed("this is not a text file")
    hint = re.match(r'"?sep=(.)"?(?=\n)', text)
    text = text[hint.end() :] if hint else text
    records = _records(text, hint[1] if hint else _delimiter(text), strict=True)
    if (index := _header_index(records)) is None:
        raise Malformed("the table needs a header row that names its columns", records[0][0] if records else None)
    header_line, header = records[index]
    keys = list(map(column_key, header))
    for key, count in Counter(filter(None, keys)).items():
        if count > 1:
            raise Malformed(f"the column '{key}' stands twice", header_line)
    rows: list[Row] = []
    for line, cells in records[index + 1 :]:
        if any(cells[len(keys) :]):
            hint_text = "Put quotes around a cell that holds the delimiter"
            raise Malformed(f"the row has {len(cells)} cells, and the header {len(keys)}. {hint_text}", line)
        if not rows and _holds_units(cells):
            raise Malformed("this is a row of units. Put each into its column's title, as in `time (ms)`", line)
        if cells != header:  # files that were joined repeat it
            rows.append(Row(line, {key: cell for key, cell in zip(keys, cells, strict=False) if key}))
    return Table({key: title for key, title in zip(keys, header, strict=True) if key}, rows, _decimal_mark(rows))
