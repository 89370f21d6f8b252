"""The rows that are no measurement: a spreadsheet's Mean and Total, and warm-ups."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence

from nightbench.formats.readers.columns import REMARKS, REPEATS
from nightbench.formats.readers.numerals import is_number, parse
from nightbench.formats.readers.rows import is_true
from nightbench.formats.readers.tables import Table

_Summary = Callable[[list[float]], float]
_SPELLINGS: dict[_Summary, str] = {
    math.fsum: "total,totals,grand total,subtotal,sum",
    statistics.fmean: "mean,average,avg,overall",
    statistics.median: "median",
    statistics.geometric_mean: "geomean,gmean,geometric mean",
    statistics.stdev: "std,stdev,stddev,std dev,sd,standard deviation",
    min: "min,minimum",
    max: "max,maximum",
    len: "count",
}
_SUMMARIES = {word: summary for summary, words in _SPELLINGS.items() for word in words.split(",")}
# Written in lower case, these are also the names of operators, and of the last phase that a script times.
_ALSO_NAMES = ("total", "sum", "mean", "median", "std", "min", "max", "count")


def _word(cell: str) -> str:
    return cell.lower().rstrip(":.")


def without_totals(table: Table, keys: Sequence[str] = ()) -> tuple[Table, list[str]]:
    """Also returns a note on the rows that might have been measurements. Names in a column of `keys` all stay."""
    sure: set[int] = set()
    likely = _unlabelled_total(table) | _warm_ups(table, keys)
    for key, cells in table.columns.items():
        has_numbers = any(map(is_number, cells[:100]))
        if key in REMARKS or (key in keys and not has_numbers):
            continue
        marked = {place for place, cell in enumerate(cells) if cell[:1].isalpha() and _word(cell) in _SUMMARIES}
        if _holds_no_names(key, [cell for place, cell in enumerate(cells[:1000]) if place not in marked]):
            sure |= marked
        else:
            likely |= _totals_below_names(table, cells, marked) | _unitless_statistics(cells, marked)
        if REPEATS.fullmatch(key) and has_numbers:  # such as `warm-up`, or a mean in another language
            likely |= {place: cell for place, cell in enumerate(cells) if cell and not any(map(str.isdigit, cell))}
    if left_out := sure.union(likely):
        kept = [place for place in range(len(table.lines)) if place not in left_out]
        columns = {key: [cells[place] for place in kept] for key, cells in table.columns.items()}
        table = dataclasses.replace(table, columns=columns, lines=[table.lines[place] for place in kept])
    names = ", ".join(map(repr, sorted({name for place, name in likely.items() if place not in sure})[:5]))
    return table, [f"left out {names}: such a row seems to be no measurement of its own"] if names else []


def _holds_no_names(key: str, others: list[str]) -> bool:
    if not any(others):
        return bool(others) and key.startswith("unnamed:")
    return bool(REPEATS.fullmatch(key)) or key in ("date", "timestamp") or all(map(is_number, filter(None, others)))


def _totals_below_names(table: Table, cells: list[str], marked: set[int]) -> dict[int, str]:
    """Among names the word is not enough: the row must really sum up the others."""
    end = len(cells)
    while end - 1 in marked:
        end -= 1
    last = {place: cells[place] for place in range(end, len(cells)) if cells[place] not in _ALSO_NAMES}
    return {place: cell for place, cell in last.items() if _sums_up(table, place, end, _SUMMARIES[_word(cell)])}


def _unitless_statistics(cells: list[str], marked: set[int]) -> dict[int, str]:
    """Of the rows of pandas' `describe()`, these two do not say how long anything took."""
    found = {place: cells[place] for place in marked if cells[place] in ("count", "std")}
    return found if len(set(found.values())) == 2 and "50%" in cells else {}


def _warm_ups(table: Table, keys: Sequence[str]) -> dict[int, str]:
    """A plain `warmup` may as well be a setting."""
    found = {
        place: f"{table.titles[key]}={cell}"
        for key in table.columns.keys() & {"is_warmup", "is_warm_up"} - set(keys)
        for place, cell in enumerate(table.columns[key])
        if is_true(cell)
    }
    return found if len(found) < len(table.lines) else {}


def _unlabelled_total(table: Table) -> dict[int, str]:
    first, last = next(iter(table.columns.values())), len(table.lines) - 1
    is_bare = not first[last] and all(first[:last])
    if is_bare and any(_sums_up(table, last, last, summary) for summary in (math.fsum, statistics.fmean)):
        return {last: f"line {table.lines[last]}"}
    return {}


def _sums_up(table: Table, place: int, end: int, summary: _Summary) -> bool:
    mark = table.decimal_mark or "."
    for cells in table.columns.values():
        if own := parse(cells[place], mark):
            above = [number for cell in cells[:end] if (number := parse(cell, mark)) and 0 < number < 1e100]
            rounding = 0.51 * 10.0 ** -len(cells[place].partition(mark)[2])
            # A column that never changes, such as a batch size, equals its own mean in any row.
            says_something = len(above) > 1 and set(above) != {own}
            if says_something and math.isclose(summary(above), own, rel_tol=1e-4, abs_tol=rounding):
                return True
    return False
