"""What the title and the cells of one column say about it."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass

from nightbench.formats.readers.numerals import is_number, parse
from nightbench.formats.readers.report import NO_VALUE, split_unit
from nightbench.formats.readers.tables import INDEX, Table
from nightbench.formats.readers.units import direction_of, unit_in, words_in
from nightbench.model.units import is_size

NAMES = ("name", "case", "benchmark", "test", "model", "series", INDEX)
METRIC = ("metric", "metric_name")
SIZES = re.compile(r"batch(_size)?|bs|[mnk]|size|shape|seq(uence)?_len(gth)?|(num_)?threads|version")
_REPEATS = r"run|iter(ation)?|rep(eat|etition)?|trial|seed|(global_)?step|epoch|round|sample|attempt"
REPEATS = re.compile(rf"({_REPEATS})(_?(id|idx|index|no|nr|num|number|#))?|(batch|request)_(id|idx|index)")
_ALWAYS_COUNT = re.compile(r"run|index|iter(ation)?|rep(eat|etition)?|trial|seed|step|date|timestamp")
_NUMBERED = re.compile(rf"({_REPEATS}|warm.?up|[a-z])?[\W_]*\d[\d\W_]*", re.IGNORECASE)
_GENERATED = re.compile(r"(?=[a-f]*\d)[\da-f]{6}|\d{4}-\d\d|^(?=[a-z\d]{8}$).*\d[a-z]|^[a-z]+-[a-z]+-\d+$")
_PLACES = re.compile(r"idx|id|row|#|no\.?|pid")
_OF_THE_RUN = re.compile(r"(\w+_)?(commit|sha)(_(id|hash))?")
REMARKS = ("note", "notes", "comment", "comments", "remark", "remarks", "status", "error", "nightbench_flags")
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*")
SETTING = re.compile(
    r"\b(dims?|sizes?|len|length|width|height|depth|heads|layers|rank|workers|gpus?|procs|processes|nodes|concurrency"
    r"|batch|block|tile|hidden|channels|bits|warps|stages|sparsity|lr|dropout|limit|window)\b"
)
_RESULT = re.compile(
    r"\b(completed|failed|loss|acc|accuracy|score|err|errors?|failures|retries|perplexity|ppl|f1|bleu|util|utili[sz]ation"
    r"|power|temp|mean|median|avg|min|max|std|stdev|stddev|variance|p\d+|diff|norm|peak|used|allocated|reserved|free"
    r"|available)\b"
)
_LIMIT = re.compile(r"\b(limit|budget|cap|target|fraction|timeout|interval|window|offered)\b")
COUNT = re.compile(r"\b(count|calls|iters|iterations|loops|samples|rounds)\b")


@dataclass(frozen=True, eq=False)
class Column:
    key: str
    title: str
    cells: list[str]
    numbers: list[float]  # of its first cells
    unit: str  # that its cells hold

    @property
    def is_directed(self) -> bool:
        return direction_of(self.title, unit_in(self.title)) is not None

    @property
    def is_whole(self) -> bool:
        return all(number.is_integer() for number in self.numbers)

    @property
    def is_round(self) -> bool:
        return all(map(_is_round, self.numbers))

    @property
    def is_even(self) -> bool:
        """Each value stands equally often, and more than once, as on the axis of a grid."""
        counts = set(Counter(self.cells).values())
        return len(counts) == 1 and counts != {1}

    @property
    def looks_chosen(self) -> bool:
        return not self.is_directed and (self.is_round or self.is_even)

    def says(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.search(words_in(self.title)))

    @property
    def is_named_a_setting(self) -> bool:
        return self.says(SETTING) and not self.is_directed

    @property
    def may_be_swept(self) -> bool:
        if not self.numbers or self.unit:
            return False
        if self.is_directed:  # such as `message_bytes` or `memory_limit_gb`, but not `peak_mb` or `eager_ms`
            is_amount = is_size(unit_in(self.title)) and direction_of(self.title, "") is None and not self.says(_RESULT)
            is_wide = max(self.numbers) >= 2 * min(self.numbers) > 0
            return self.is_round and (self.says(_LIMIT) or (is_wide and (is_amount or self.key in ("qps", "rps"))))
        if _RESULT.search(words_in(self.title).rpartition(" ")[2]):  # `val_loss`, but not `power_limit`
            return False
        return self.is_whole or self.says(SETTING) or all(float(f"{number:.3g}") == number for number in self.numbers)

    @property
    def holds_pairs(self) -> bool:
        """Such as the tile `16,32`, in a table whose decimal mark is the point."""
        cells = self.cells[:10_000]
        return any(re.fullmatch(r"\d+(,\d\d?)+", cell) for cell in cells) and not any("." in cell for cell in cells)


def _is_round(number: float) -> bool:
    """As people choose numbers: 0.25, 12, 250 and 4096, but not 87 or 203."""
    has_two_digits = float(f"{number:.2g}") == number
    return number % 16 == 0 or (has_two_digits and (number <= 32 or number % 5 == 0 or number % 8 == 0))


def describe(table: Table, key: str) -> Column:
    filled = [cell for cell in table.columns[key][:10_000] if cell.lower() not in NO_VALUE]
    pairs = [split_unit(cell) for cell in filled]
    unit = next((unit for _, unit in pairs if unit), "")
    numbers = [number for digits, _ in pairs if (number := parse(digits, table.decimal_mark or ".")) is not None]
    return Column(key, table.titles[key], table.columns[key], numbers, unit)


def is_counter(column: Column) -> bool:
    """Words under `run`, such as eager and fp16, name different things. So do sizes, under `step` or as an index."""
    filled = [cell for cell in column.cells[:10_000] if cell]
    if column.key not in ("run", "seed") and _multiplies(column.numbers):
        return False
    if column.key.startswith("unnamed:"):
        return len(column.numbers) == len(filled) and _may_count_rows(column.numbers)
    if _ALWAYS_COUNT.fullmatch(column.key):
        return column.key in ("date", "timestamp") or not filled or _are_serial(filled)
    if REPEATS.fullmatch(column.key) or _PLACES.fullmatch(column.key):  # `sample` and `id` may also hold names
        may_count = REPEATS.fullmatch(column.key) or column.key == "pid" or _may_count_rows(column.numbers)
        return bool(may_count) and all(map(is_number, filled))
    is_of_the_run = _OF_THE_RUN.fullmatch(column.key) and len(set(filled)) == 1
    return bool(is_of_the_run or (filled and all(map(_MOMENT.fullmatch, filled))))


def _multiplies(numbers: list[float]) -> bool:
    """As 2, 4, 8 and 10, 100, 1000 do. But 1, 2, 4 may be a count that lost a row."""
    values = sorted(set(numbers))
    is_wide = len(values) > 2 and values[0] > 0 and values[-1] >= 8
    return is_wide and len({b / a for a, b in itertools.pairwise(values)}) == 1


def _are_serial(cells: list[str]) -> bool:
    """Such as 3, `run-3`, a hash or a date, or `exp1` and `exp2`. But `fp16` and `fp32` are names."""
    if any(_NUMBERED.fullmatch(cell) or _GENERATED.search(cell) for cell in cells):
        return True
    if len(set(cells)) == 1:  # the file's own label, which the next night's will not share
        return bool(re.search(r"\d", cells[0]))
    stems = {re.sub(r"\d+", "#", cell) for cell in cells}
    numbers = sorted({int(digits) for cell in cells for digits in re.findall(r"\d{1,9}", cell)})
    return len(stems) == 1 and bool(numbers) and (numbers[0] <= 1 or numbers[-1] - numbers[0] < len(numbers))


def _may_count_rows(numbers: list[float]) -> bool:
    """Also after the frame was sorted, filtered or joined. Sizes lie further apart."""
    return all(number.is_integer() and 0 <= number < max(16, 4 * len(numbers)) for number in numbers) or 0 in numbers


def is_text(column: Column, table: Table, precedes_results: bool) -> bool:
    if column.is_directed:
        return False
    if column.unit:  # 7B and 4KB are labels, and 12.3 ms is a result
        is_chosen = column.unit in ("%", "x", "W", "fps", "FPS") and column.is_round and precedes_results
        if column.unit == "W" and column.is_round and (is_chosen or column.says(_LIMIT)):
            return True  # `power` alone would be a result
        return not column.says(_RESULT) and (
            is_size(column.unit) or column.says(SETTING) or column.says(_LIMIT) or is_chosen
        )
    filled = [cell for cell in column.cells if cell.lower() not in NO_VALUE]
    if table.decimal_mark != "," and column.holds_pairs:
        return True
    return bool(filled) and not column.numbers and not any(map(is_number, filled))
