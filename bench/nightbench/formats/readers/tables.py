"""CSV as programs and spreadsheets save it: any usual delimiter, a title above the header, decimal commas."""

import csv
import functools
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nightbench.formats.readers.numerals import decimal_mark, is_number, parse
from nightbench.formats.readers.report import MOST_VALUES, NO_VALUE, Malformed, Quantity, check_limit, split_unit
from nightbench.formats.readers.units import unit_in

INDEX = "unnamed:_0"  # the key of a first column with no title, which is also what pandas calls it
_DELIMITERS = "\t;|,"
_RULE = re.compile(r":?-+:?")
_FIRST_ROWS = 100

Record = tuple[int, list[str]]


class Row(NamedTuple):
    table: "Table"
    place: int

    @property
    def line(self) -> int:
        return self.table.lines[self.place]

    def cell(self, key: str) -> str:
        """Empty where the row or the table lacks it."""
        return self.table.columns[key][self.place] if key in self.table.columns else ""

    def value(self, key: str) -> float | str:
        """The cell's number, or else its text."""
        return self.table.number(self.cell(key), self.place)


@dataclass(frozen=True)
class Table:
    """Kept by column, which takes a fifth of the memory."""

    titles: dict[str, str]  # each column's title as written, by its key: lower case, with _ for spaces
    columns: dict[str, list[str]]
    lines: Sequence[int]
    decimal_mark: str | None  # none where no cell shows which it is

    @functools.cached_property
    def rows(self) -> list[Row]:
        return [Row(self, place) for place in range(len(self.lines))]

    def number(self, cell: str, place: int) -> float | str:
        mark = self.decimal_mark or "."
        found = parse(cell, mark)
        if found is not None and (self.decimal_mark or "," not in cell):
            return found
        other = parse(cell, "," if mark == "." else ".")
        if other is None:
            return cell if found is None else found
        if found is None:
            raise Malformed(f"{cell} has another decimal mark than the rest of the file. Use one", self.lines[place])
        raise Malformed(f"{cell} could be {found:g} or {other:g}. Write it with no comma", self.lines[place])

    def quantity(self, key: str, place: int) -> Quantity | float | str:
        """As `Row.value`, for a cell that may also hold its unit."""
        if isinstance(plain := self.number(cell := self.columns[key][place], place), float):
            return plain
        digits, unit = split_unit(cell)
        if not isinstance(found := self.number(digits, place), float):
            return cell
        return Quantity(found, unit) if unit else found


def column_key(title: str) -> str:
    return re.sub(r"\s+", "_", title.strip().lower())


def _records(text: str, delimiter: str, strict: bool) -> Iterator[Record]:
    lines = (found[0] for found in re.finditer(r".*\n|.+", text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for written in reader:
            cells = [cell.strip() for cell in written]
            if any(cells) and not cells[0].startswith("# ") and not all(map(_RULE.fullmatch, filter(None, cells))):
                yield reader.line_num, cells
    except csv.Error as error:
        raise Malformed(f"this is not valid CSV: {error}", reader.line_num) from error


def _delimiter(text: str) -> str:
    """The one that gives the most rows of one width. The comma is common in text, so it loses a tie."""

    def even_rows(delimiter: str) -> int:
        widths = Counter(len(cells) for _, cells in _records(text[:20_000], delimiter, strict=False) if cells[1:])
        return max(widths.values(), default=0)

    return best if even_rows(best := max(_DELIMITERS, key=even_rows)) else ","


def _width(cells: list[str]) -> int:
    return max(place for place, cell in enumerate(cells, 1) if cell)


def _header_index(records: list[Record]) -> int | None:
    """The first of the widest rows that hold no number, before the numbers begin."""
    best = None
    for index, (_, cells) in enumerate(records):
        if any(map(is_number, cells)):
            if best is not None and _width(records[best][1]) * 2 > _width(cells):
                break
        elif best is None or _rank(cells) > _rank(records[best][1]):
            best = index
    return best


def _rank(cells: list[str]) -> tuple[int, int, bool]:
    """A row of group titles above the header is as wide, but has gaps and no units."""
    if any(cell[0].isdigit() or cell.lower() in (*NO_VALUE, "oom") for cell in cells if cell):
        return _width(cells), -len(cells), False  # these are data, such as `12 ms`
    has_units = "value" in map(column_key, cells) or any(unit_in(cell) not in ("", cell) for cell in cells)
    gaps = sum(bool(cell) and not following for cell, following in itertools.pairwise(cells[: _width(cells)]))
    return _width(cells), -gaps, has_units


def _holds_units(cells: list[str]) -> bool:
    return not any(map(is_number, cells)) and any(cell and unit_in(f"x {cell}") == cell for cell in cells[1:])


def _keys(header: list[str], line: int, columns: list[list[str]]) -> list[str]:
    """A column with no title is passed over, unless it stands first, as pandas' index does, or alone holds names."""
    keys = list(map(column_key, header))
    for key, count in Counter(filter(None, keys)).items():
        if count > 1:
            raise Malformed(f"the column '{key}' stands twice", line)
    if INDEX in keys:
        return keys
    first = next(place for place, key in enumerate(keys) if key)
    keys[:first] = [f"unnamed:_{place}" if any(columns[place]) else "" for place in range(first)]
    named = [
        place for place, cells in enumerate(columns) if cells and all(cells) and not any(map(is_number, cells[:100]))
    ]
    if len(named) == 1 and not keys[named[0]] and INDEX not in keys:
        keys[named[0]] = INDEX
    return keys


def parse_table(text: str, labels: Sequence[str] = ()) -> Table:
    """`labels` are the keys of columns that are known to hold no results."""
    if "\0" in text:
        raise Malformed("this is not a text file")
    hint = re.match(r'"?sep=(.)"?(?=\n)', text)
    text = text[hint.end() :] if hint else text
    delimiter = hint[1] if hint else _delimiter(text)
    check_limit(text.count(delimiter) + text.count("\n"), MOST_VALUES, "cells")
    records = _records(text, delimiter, strict=True)
    top = list(itertools.islice(records, _FIRST_ROWS))
    if (index := _header_index(top)) is None:
        raise Malformed("the table needs a header row that names its columns", top[0][0] if top else None)
    header_line, header = top[index]
    cells, lines = _body(itertools.chain(top[index + 1 :], records), header)
    keys = _keys(header, header_line, cells)
    titles = {key: title or key for key, title in zip(keys, header, strict=True) if key}
    columns = {key: own for key, own in zip(keys, cells, strict=True) if key in titles}
    unsure = {titles[key]: own for key, own in columns.items() if key not in labels}
    return Table(titles, columns, lines, decimal_mark(unsure, delimiter))


def _body(records: Iterator[Record], header: list[str]) -> tuple[list[list[str]], Sequence[int]]:
    columns: list[list[str]] = [[] for _ in header]
    lines, width = array("L"), len(header)
    for line, cells in records:
        if any(cells[width:]):
            advice = "Put quotes around a cell that holds the delimiter"
            raise Malformed(f"the row has {len(cells)} cells, and the header {width}. {advice}", line)
        if not lines and _holds_units(cells):
            raise Malformed("this is a row of units. Put each into its column's title, as in `time (ms)`", line)
        if cells != header:  # files that were joined repeat it
            lines.append(line)
            check_limit(len(lines) * width, MOST_VALUES, "cells")
            for column, cell in zip(columns, cells + [""] * (width - len(cells)), strict=False):
                column.append(cell)
    return columns, lines
