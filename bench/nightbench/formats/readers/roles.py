"""Which columns of a plain table name a case, which hold results, and which only count the rows."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from nightbench.formats.readers.columns import (
    COUNT,
    METRIC,
    NAMES,
    REMARKS,
    REPEATS,
    SETTING,
    SIZES,
    Column,
    describe,
    is_counter,
    is_text,
)
from nightbench.formats.readers.tables import INDEX, Table

_MOST_SWEPT_IN_A_ROW = 32
_DAY = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}")


@dataclass(frozen=True)
class Roles:
    labels: list[str]  # in the table's order
    results: list[str]
    notes: list[str]


def roles_of(table: Table, keys: Sequence[str], reserved: Sequence[str]) -> Roles:
    """`keys` are the columns that the user named. `reserved` are a long table's value, and what describes it."""
    order = list(table.columns)
    columns = [describe(table, key) for key in order if key not in reserved and (key in keys or key not in REMARKS)]
    counters = [column for column in columns if column.key not in keys and is_counter(column)]
    columns = [column for column in columns if column not in counters]
    plain = [column.key for column in columns if column.is_directed and not column.may_be_swept] + list(reserved[:1])
    before = order[: min(map(order.index, plain))] if plain else None
    named = [c for c in columns if c.key in keys or c.key in NAMES or SIZES.fullmatch(c.key)]
    titled = [c.cells for c in named if not c.key.startswith("unnamed:")]
    if titled and _distinct(titled) == len(table.lines):  # an index adds nothing to names that differ already
        named = [c for c in named if c.key != INDEX or c.key in keys]
        columns = [c for c in columns if c in named or not c.key.startswith("unnamed:")]
    texts = [c for c in columns if c not in named and is_text(c, table, c.key in (before or ()))]
    numeric = [c for c in columns if c not in named + texts and (c.is_directed or any(c.cells))]
    labels = [column.cells for column in named + texts] + [table.columns[key] for key in reserved if key in METRIC]
    repeats = [column for column in counters if REPEATS.fullmatch(column.key)]
    sweep = _Sweep(len(table.lines), labels, repeats, numeric, before)
    found = sweep.find()
    if len(found) == len(numeric) and not reserved:
        found = found[:-1]  # something was measured
    swept = [] if keys else found
    results = [column for column in numeric if column not in swept]
    # Where the user has named the keys, only a column that would split their cases further is worth a word.
    doubtful = found if keys else [c for c in results if (reserved or len(results) > 1) and sweep.is_doubtful(c)]
    naming = {column.key for column in named + texts + swept if any(column.cells)}
    notes = _notes(swept + [column for column in texts if column.holds_pairs], doubtful)
    if _distinct(labels + [column.cells for column in swept]) < len(table.lines):
        notes += _trends(repeats, results) + _days(counters)
    return Roles([key for key in order if key in naming], [column.key for column in results], notes)


@dataclass(frozen=True)
class _Sweep:
    """Finds the numbers that tell apart rows which the labels alone would pool."""

    rows: int
    labels: list[list[str]]
    repeats: list[Column]
    numeric: list[Column]
    before_results: list[str] | None  # none where no title shows a result

    def _cases(self, *further: Column) -> int:
        return _distinct(self.labels + [column.cells for column in further])

    def find(self) -> list[Column]:
        able = [column for column in self.numeric if column.may_be_swept and not _counts_up(column)]
        if not able or self._cases() == self.rows:
            return []
        if self._are_repeats():  # the rows say so themselves, and it takes more to overrule them
            able = [c for c in able if c.is_even or (c.is_whole and c.is_named_a_setting)]
        leading = self._leading()
        likely = [
            column
            for column in able
            if column.is_named_a_setting
            or (column in leading and not column.says(COUNT) and (column is leading[0] or column.looks_chosen))
        ]
        swept = likely if self._cases(*likely) > self._cases() else []
        for column in able:
            is_fit = column in leading or (column.looks_chosen and (column.is_whole or column.is_even))
            is_needed = not swept or self._cases(*swept, *self.repeats) < self.rows
            if is_fit and is_needed and self._cases(*swept, column) > self._cases(*swept):
                swept = [*swept, column]
        return swept

    def _are_repeats(self) -> bool:
        return bool(self.repeats) and self._cases(*self.repeats) == self.rows

    def _leading(self) -> list[Column]:
        """Those before the first result. Where no title shows one, as in Triton's tables, fractions are results."""
        if self.before_results is not None:
            return [column for column in self.numeric if column.key in self.before_results]
        fractions = (place for place, column in enumerate(self.numeric) if not column.is_whole)
        return self.numeric[: next(fractions, 1) or 1]

    def is_doubtful(self, column: Column) -> bool:
        if column.may_be_swept and not column.is_directed and (column.is_whole or column.says(SETTING)):
            return True
        looks_it = column.may_be_swept or (not column.is_directed and column in self._leading())
        return looks_it and self._cases(column) > self._cases() and not self._are_repeats()


def _distinct(columns: list[list[str]]) -> int:
    """How many different rows they have. Hashes take less memory than the rows."""
    return len(set(map(hash, zip(*columns, strict=True)))) or 1


def _counts_up(column: Column) -> bool:
    """By one, through more values than a sweep has."""
    values = set(column.numbers)
    is_run = column.is_whole and len(values) > _MOST_SWEPT_IN_A_ROW and max(values) - min(values) == len(values) - 1
    return is_run and not column.says(SETTING)


def _trends(repeats: list[Column], results: list[Column]) -> list[str]:
    """Repeats do not double a result step by step. A sweep does, and so does a running total."""
    return [
        f"took the rows of '{counter.title}' for samples of one case, but '{result.title}' rises with it. "
        "If it is a setting, name it with --key, or with `key` in a suite"
        for counter in repeats
        for result in results
        if result.is_directed and _keeps_rising(counter, result)
    ][:1]


def _days(counters: list[Column]) -> list[str]:
    """One run may pass midnight. A log that a script adds to each night hides a slowdown among its older rows."""
    for counter in counters:
        days = {found[0] for cell in set(counter.cells) if (found := _DAY.match(cell))}
        if len(days) > (2 if any(":" in cell for cell in counter.cells) else 1):
            advice = "Ingest each night's rows alone, or judge them as a history with `check --csv`"
            return [f"took the rows of {len(days)} days in '{counter.title}' for samples of one run. {advice}"]
    return []


def _keeps_rising(counter: Column, result: Column) -> bool:
    if len(counter.numbers) != len(result.numbers):
        return False
    first: dict[float, float] = {}
    for count, value in zip(counter.numbers, result.numbers, strict=True):
        first.setdefault(count, value)
    values = [first[count] for count in sorted(first)]
    return len(values) > 2 and values[-1] >= 2 * values[0] and all(a < b for a, b in itertools.pairwise(values))


def _notes(settings: list[Column], results: list[Column]) -> list[str]:
    taken = [
        f"{', '.join(repr(column.title) for column in columns)} for {one if len(columns) == 1 else many}"
        for columns, one, many in ((settings, "a setting", "settings"), (results, "a result", "results"))
        if columns
    ]
    advice = "Name each column that is a setting with --key, or with `key` in a suite"
    return [f"took {', and '.join(taken)}. {advice}"] if taken else []
