"""Text as a table of cells: any usual delimiter, a title above it, a remark below it, and decimal commas."""

import csv
import itertools
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nightbench.formats.readers.report import Malformed, Quantity, check_limit, is_missing, number, split_unit
from nightbench.model.units import direction_of, unit_in

INDEX = "unnamed:_0"  # the key of a first column with no title, which is also what pandas calls it
FIRST_CELLS = 10_000  # so many of a column show what kind of cells it has
_RULE = re.compile(r":?-+:?|=+")
_FIGURE = re.compile(r"\W?\d")
_SENTENCE = re.compile(r": |[.!:]$|(\S+ ){3}")
_SPACES = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019](?=\d{3}(\D|$))")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}

Record = tuple[int, list[str]]  # a line's number and its cells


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
        return self._number(self.cell(key))

    def quantity(self, key: str) -> Quantity | float | str:
        """As `value`, for a cell that may also hold its unit or its spread."""
        if isinstance(plain := self.value(key), float):
            return plain
        digits, unit = split_unit(plain)
        if not isinstance(found := self._number(digits), float):
            return plain
        return Quantity(found, unit) if unit else found

    def _number(self, cell: str) -> float | str:
        mark = self.table.decimal_mark
        found = parse_number(cell, mark or ".")
        if found is not None and (mark or "," not in cell):
            return found
        if (other := parse_number(cell, "." if mark == "," else ",")) is None:
            return cell if found is None else found
        if found is None:
            raise Malformed(f"{cell} has another decimal mark than the rest of the file. Use one", self.line)
        raise Malformed(f"{cell} could be {found:g} or {other:g}. Write it with no comma", self.line)


@dataclass
class Table:
    """Kept by column, which takes a fifth of the memory."""

    titles: dict[str, str]  # each column's title as written, by its key: lower case, with _ for spaces
    columns: dict[str, list[str]]
    lines: Sequence[int]
    decimal_mark: str | None  # none where no cell shows which it is
    notes: list[str] = field(default_factory=list)  # on the lines that were left out

    def rows(self) -> Iterator[Row]:
        return (Row(self, place) for place in range(len(self.lines)))


def column_key(title: str) -> str:
    return re.sub(r"\s+", "_", title.strip().lower())


def has_direction(title: str) -> bool:
    """Whether the title shows a result, such as `latency_ms` or `speedup`."""
    return direction_of(title, unit_in(title)) is not None


def parse_number(cell: str, mark: str) -> float | None:
    """A number with this decimal mark, and perhaps in groups of three digits."""
    if mark == "." and (found := number(cell)) is not None:
        return found
    cell = _SPACES.sub("", cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("\u2212", "-"))
    group = "," if mark == "." else "."
    if _GROUPED[mark].fullmatch(cell):
        cell = cell.replace(group, "")
    return None if group in cell else number(cell.replace(",", "."))


def parse_quantity(text: str) -> Quantity | float | str:
    """A number with a decimal point, and its unit if it has one. Any other text comes back as it is."""
    digits, unit = split_unit(text.strip())
    if (value := parse_number(digits, ".")) is None:
        return text
    return Quantity(value, unit) if unit else value


def is_number(cell: str) -> bool:
    return any(parse_number(cell, mark) is not None for mark in ".,")


def parse_table(text: str, labels: Sequence[str] = ()) -> Table:
    """`labels` are the keys of columns that are known to hold no results."""
    if "\0" in text:
        raise Malformed("this is not a text file")
    hint = re.match(r'"?sep=(.)"?(?=\n)', text)
    text = text[hint.end() :] if hint else text
    delimiter = hint[1] if hint else _delimiter(text)
    check_limit(text.count(delimiter) + text.count("\n"), "cells")
    records = _records(text, delimiter, strict=True)
    top = list(itertools.islice(records, 100))
    index = _header_index(top)
    (header_line, header), footer = top[index], list[Record]()
    cells, lines = _body(_before_footer(itertools.chain(top[index + 1 :], records), len(header), footer), header)
    # A column with no title has the key that pandas gives it, unless it is empty.
    keys = [column_key(title) or (f"unnamed:_{at}" if any(cells[at]) else "") for at, title in enumerate(header)]
    if repeated := [key for key, count in Counter(keys).items() if key and count > 1]:
        raise Malformed(f"the column '{repeated[0]}' stands twice", header_line)
    titles = {key: title or key for key, title in zip(keys, header, strict=True) if key}
    if not lines and len(titles) > 1:
        shown = ", ".join(titles.values())[:200]
        raise Malformed(f"the table has a header ({shown}) and no rows, so nothing was measured")
    columns = {key: own for key, own in zip(keys, cells, strict=True) if key}
    mark = _decimal_mark({titles[key]: own for key, own in columns.items() if key not in labels}, delimiter)
    notes = [f"took line {line} for a remark below the table" for line, own in footer if own[1:]]
    return Table(titles, columns, lines, mark, notes[:1])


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

    return best if even_rows(best := max("\t;|,", key=even_rows)) else ","


def _width(cells: list[str]) -> int:
    return max(place for place, cell in enumerate(cells, 1) if cell)


def _header_index(records: list[Record]) -> int:
    """The first of the widest rows that hold no number, before the numbers begin."""
    ranks: dict[int, tuple[int, int, bool]] = {}
    for index, (_, cells) in enumerate(records):
        if not any(is_number(split_unit(cell)[0]) for cell in cells):
            # A row of group titles above the header is as wide, but has gaps and no units.
            gaps = sum(bool(cell) and not after for cell, after in itertools.pairwise(cells[: _width(cells)]))
            titles = [cell for cell in cells if not is_missing(cell)]
            has_units = any(unit_in(title) not in ("", title) or title.lower() == "value" for title in titles)
            ranks[index] = _width(cells), -gaps, has_units
        elif ranks and max(ranks.values())[0] * 2 > _width(cells):
            break
    if not ranks:
        raise Malformed("the table needs a header row that names its columns", records[0][0] if records else None)
    return max(ranks, key=ranks.__getitem__)


def _before_footer(records: Iterable[Record], width: int, footer: list[Record]) -> Iterator[Record]:
    """Yields the rows, and leaves the lines of prose below the last one in `footer`."""
    for line, cells in records:
        if _is_prose(cells, width):
            footer.append((line, cells))
        else:
            yield from (*footer, (line, cells))
            footer.clear()


def _is_prose(cells: list[str], width: int) -> bool:
    """A line with no delimiter, or a sentence with no number, failure or gap behind its first comma."""
    if len(cells) == 1:
        return width > 1 or bool(_SENTENCE.search(cells[0]))
    is_text = " " in cells[0] and (len(cells) != width or _SENTENCE.search(cells[0]))
    return bool(is_text) and not any(is_number(split_unit(c)[0]) or is_missing(c) for c in cells[1 : _width(cells)])


def _body(records: Iterable[Record], header: list[str]) -> tuple[list[list[str]], Sequence[int]]:
    columns: list[list[str]] = [[] for _ in header]
    lines, width, above = array("L"), len(header), header
    for line, cells in records:
        if cells == header:  # files that were joined repeat it
            continue
        if not any(map(_FIGURE.match, cells)):
            _check_row_of_words(cells, above, header, line)
        if any(cells[width:]):
            advice = "Put quotes around a cell that holds the delimiter"
            raise Malformed(f"the row has {len(cells)} cells, and the header {width}. {advice}", line)
        lines.append(line)
        check_limit(len(lines) * width, "cells")
        for column, cell in zip(columns, cells + [""] * (width - len(cells)), strict=False):
            column.append(cell)
        above = cells
    return columns, lines


def _check_row_of_words(cells: list[str], above: list[str], header: list[str], line: int) -> None:
    """A row with no number may tell of a failure. Anything else would become a failed case with a false name."""
    may_be_units = [cell for cell, title in zip(cells[1:], header[1:], strict=False) if "unit" not in title.lower()]
    if above is header and any(cell and unit_in(f"x {cell}") == cell for cell in may_be_units):
        raise Malformed("this is a row of units. Put each into its column's title, as in `time (ms)`", line)
    words = {column_key(cell) for cell in cells if not is_missing(cell)}
    below_numbers = [cell for cell, upper in zip(cells, above, strict=False) if _FIGURE.match(upper)]
    may_be_titles = len(set(below_numbers)) > 1 or any(map(has_direction, below_numbers))
    are_titles = may_be_titles and not any(map(is_missing, below_numbers))
    if are_titles or words.intersection(map(column_key, header)) or len(cells) == 1 < len(header):
        raise Malformed("this is a second header or a remark, and no row. Keep one table in a file", line)


def _decimal_mark(columns: Mapping[str, list[str]], delimiter: str) -> str | None:
    """Columns that plainly hold results decide, since in any other one `16,32` may be a label."""
    if not any("," in cell for column in columns.values() for cell in column):
        return "."
    firsts = {title: [split_unit(cell)[0] for cell in own[:FIRST_CELLS]] for title, own in columns.items()}
    every = [cell for own in firsts.values() for cell in own]
    results = [cell for title, own in firsts.items() if has_direction(title) for cell in own]
    if (mark := _mark_of(results)) or (mark := _mark_of(every)) != ",":
        return mark
    doubt = next((cell for cell in results or every if "." in cell and is_number(cell)), None)
    if delimiter != "," and results and doubt:
        raise Malformed(
            f"{doubt} could be {doubt} or {doubt.replace('.', '')}, as another column seems to have decimal commas. "
            "If that column holds labels, name it with --key. If not, write this number with no point"
        )
    return "." if delimiter == "," and (results or doubt) else ","


def _mark_of(cells: list[str]) -> str | None:
    """The mark with which more of them are numbers."""
    points, commas = (sum(parse_number(cell, mark) is not None for cell in cells) for mark in ".,")
    if points == commas:
        return None
    return "." if points > commas else ","
