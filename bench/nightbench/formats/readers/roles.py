"""What the columns and rows of a plain table are.

A column names a case, holds results, or is passed over. Its role follows from its title, its place, and whether it
holds text. Its numbers never decide whether it names a case, so one header gives the same cases every night. Where that
could pool different things, the table is refused.

A row is a measurement, unless it is a failure, a warm-up, or a spreadsheet's Mean or Total.
"""

import dataclasses
import functools
import itertools
import json
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto

from nightbench.base.words import listed
from nightbench.formats.readers.report import (
    FAILED,
    NO_VALUE,
    SKIPPED,
    Malformed,
    fail,
    is_missing,
    number,
    split_unit,
    text,
)
from nightbench.formats.readers.tables import FIRST_CELLS, INDEX, Table, has_direction, is_number, parse_number
from nightbench.model.run import Reading, Status
from nightbench.model.units import direction_of, is_size, is_time, unit_in, words_in

NO_KEY = "none"  # as a key: what the titles leave open names no case
NAMES = ("name", "case", "benchmark", "test", "model", "series", INDEX)
_REMARKS = ("note", "notes", "comment", "comments", "remark", "remarks", "status", "error", "nightbench_flags")
USUAL_SIZES = re.compile(r"batch(_size)?|bs|[mnk]|size|shape|seq(uence)?_len(gth)?|(num_)?threads|version")
REPEATS = r"run|iter(?:ation)?|rep(?:eat|etition)?|trial|seed|(?:global )?step|epoch|round|sample|attempt"

# These are matched against the words of a title.
_NUMBER = r"(id|idx|index|no|nr|num|number|#)"
_REPEAT = re.compile(rf"({REPEATS})( ?{_NUMBER})?|(batch|request|job|workflow) {_NUMBER}|pid")
_ROW_NUMBER = re.compile(r"index|idx|i|id|row|query|request|#|no|unnamed \d+")
_DATE = re.compile(r"date|datetime|time ?stamp")
_COMMIT = re.compile(r"(\w+ )?(commit|sha)( (id|hash))?")
_SETTING = re.compile(
    r"\b(dims?|width|height|depth|heads|layers|rank|workers|gpus|gpu id|procs|processes|nodes|threads|cores|shards"
    r"|concurrency|clients|users|batch|block|tile|hidden|channels|features|experts|beams|bits|warps|stages|stride"
    r"|sparsity|prompts|lr|dropout|window|ctx|context|seq|seqlen|vocab|numel|resolution|version"
    r"|request rate|[tpde]p|(block|tile|top) ?[a-z])$"
)
_EARLY_SETTING = re.compile(r"^[a-z]$|\b(sizes?|len|length|layer|rows|cols|elements|d model|max (new )?tokens)$")
_LIMIT = re.compile(r"\b(limit|budget|cap)\b")
_RESULT = re.compile(
    r"\b(mean|median|avg|average|peak|p\d+|power|temp)\b|\b(value|result|completed|failed|code|ok|success|passed"
    r"|correct|loss|acc|accuracy|top ?\d|score|err|errors?|failures|retries|perplexity|ppl|f1|bleu|util"
    r"|utili[sz]ation|min|max|std|stdev|stddev|variance|diff|norm|ratio|used|allocated|reserved|free|available)$"
)
_AMOUNT = re.compile(r"\b(count|calls|iters|iterations|loops|samples|rounds|tokens|requests|sizes?|len|length)$")
_SET_OR_MEASURED = re.compile(r"^[qr]ps$|\b(target|offered|timeout|interval|window|fraction)\b")

_NUMBERED = re.compile(rf"({REPEATS}|warm.?up|exp|[a-z])?[\W_]*\d[\d\W_]*", re.IGNORECASE)
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*")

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


class Role(Enum):
    NAME = auto()  # part of the case's name
    SETTING = auto()  # the same, unless the user has named the keys
    RESULT = auto()
    LIKELY_RESULT = auto()  # by its place alone
    OPEN = auto()  # numbers of which neither title nor place tell. They are read as results
    OPEN_LABEL = auto()  # passed over, though it may be what tells the rows apart
    REPEAT = auto()  # it says that rows of one name are samples
    PASSED_OVER = auto()


def having(roles: Mapping[str, Role], *wanted: Role) -> list[str]:
    return [key for key, role in roles.items() if role in wanted]


def roles_of(table: Table, keys: Sequence[str]) -> dict[str, Role]:
    """Each column's role, in the table's order. `keys` are the columns that the user named."""
    roles: dict[str, Role] = {}
    order, is_early = list(table.titles), True
    for key in order:
        roles[key] = Role.NAME if key in keys else _role(table, key, is_early and key != order[-1])
        if roles[key] is Role.RESULT or key in ("request", "request_id"):  # in a log of requests, lengths are measured
            is_early = False
    answered = {Role.OPEN: Role.RESULT, Role.OPEN_LABEL: Role.PASSED_OVER}
    if table.titles.keys() & keys:
        answered[Role.SETTING] = Role.LIKELY_RESULT
    elif NO_KEY not in keys:
        return roles | _by_place(table, roles)
    return {key: answered.get(role, role) for key, role in roles.items()}


def labels_of(table: Table, keys: Sequence[str]) -> list[str]:
    """The columns that would name the table's cases. It adds no note to the table."""
    return having(roles_of(dataclasses.replace(table, notes=[]), keys), Role.NAME, Role.SETTING)


def _role(table: Table, key: str, is_early: bool) -> Role:
    """`is_early` holds before the first result."""
    title, cells = table.titles[key], [cell for cell in dict.fromkeys(table.columns[key][:FIRST_CELLS]) if cell]
    words, is_directed = words_in(title), has_direction(title)
    if (key in NAMES and key != INDEX) or USUAL_SIZES.fullmatch(key):
        return Role.NAME
    if key in _REMARKS or _DATE.fullmatch(words) or (cells and all(map(_MOMENT.fullmatch, cells))):
        return Role.PASSED_OVER
    if _COMMIT.fullmatch(words) or (words.startswith("unnamed") and key != INDEX and not is_early):
        return Role.OPEN_LABEL
    # `OOM` stands for a number. 7B and 4KB are words, except under a title such as `peak`.
    pairs = [split_unit(cell) for cell in cells if not is_missing(cell)]
    units = {unit for digits, unit in pairs if parse_number(digits, table.decimal_mark or ".") is not None}
    is_measured = is_directed or _RESULT.search(words)
    is_text = pairs and all(unit == "%" if key == INDEX else is_size(unit) and not is_measured for unit in units)
    if _REPEAT.fullmatch(words) and not (is_text and words == "sample"):
        return Role.REPEAT if words.endswith("id") or _counts_repeats(words, cells) else Role.OPEN_LABEL
    if is_text and key != "value" and not unit_in(title):
        return Role.OPEN if is_directed else Role.NAME  # `runtime` may hold `onnx`, or a message
    if _ROW_NUMBER.fullmatch(words):
        if not are_consecutive(cells):
            return Role.OPEN_LABEL
        return Role.PASSED_OVER if key == INDEX else Role.REPEAT  # pandas numbers the rows of a sweep too
    if _LIMIT.search(words):
        return Role.SETTING
    if _SET_OR_MEASURED.search(words) and is_early:
        return Role.OPEN
    if _RESULT.search(words) or (is_directed and not _is_amount(title)) or any(map(is_time, units)):
        return Role.RESULT
    if " per " not in words and (_SETTING.search(words) or (is_early and _EARLY_SETTING.search(words))):
        return Role.SETTING
    return Role.LIKELY_RESULT if _is_amount(title) and not is_early else Role.OPEN


def _counts_repeats(words: str, cells: list[str]) -> bool:
    """Not if they are names such as fp16, or a sweep such as 2, 4, 8. Those are never pooled without a word."""
    numbers = sorted(filter(None, map(number, cells)))
    factors = {larger / smaller for smaller, larger in itertools.pairwise(numbers)}
    is_sweep = words not in ("run", "seed") and len(numbers) > 2 and numbers[-1] >= 8 and len(factors) == 1
    return not is_sweep and all(_NUMBERED.fullmatch(cell) or is_missing(cell) for cell in cells)


def _is_amount(title: str) -> bool:
    """Such as `tokens` or `message_bytes`, which one script sets and another counts. But not `memory_mb`."""
    return bool(_AMOUNT.search(words_in(title)) or is_size(unit_in(title))) and not direction_of(title, "")


def are_consecutive(cells: Iterable[str]) -> bool:
    numbers = sorted({-math.inf if (found := number(cell)) is None else found for cell in cells})
    return all(larger - smaller == 1 for smaller, larger in itertools.pairwise(numbers))


def _by_place(table: Table, roles: Mapping[str, Role]) -> dict[str, Role]:
    """The roles of the open columns whose place tells them."""
    order, found = [key for key in roles if key != INDEX], {}
    if not having(roles, Role.RESULT):  # as in Triton's tables: after the last name, or else after the first column
        last_name = max(map(list(roles).index, having(roles, Role.NAME, Role.SETTING)), default=-1)
        after = list(roles)[last_name + 1 :] if last_name >= 0 else order[1:] or order
        found = {key: Role.LIKELY_RESULT for key in after if roles[key] is Role.OPEN}
    if len(order) > 1 and roles[order[0]] is Role.OPEN and order[0] not in found:
        # A sweep is written with its axis first. But in `eager,compiled` the first is only one of two unknowns.
        title = table.titles[order[0]]
        if _is_amount(title) or (roles[order[1]] is not Role.OPEN and not has_direction(title)):
            found[order[0]] = Role.SETTING
            table.notes.append(f"took '{title}' for a setting, as it stands first. If it is not, give {key_flags([])}")
    return found


def check_pooling(table: Table, roles: Mapping[str, Role], cases: Iterable[Sequence[int]]) -> None:
    """Rows of one name are samples. If they differ in a column that may be a setting, refuses the table or notes it.

    `cases` holds the places of each case's rows.
    """
    groups = [places for places in cases if len(places) > 1]
    unsure = having(roles, Role.OPEN, Role.OPEN_LABEL, Role.LIKELY_RESULT)
    if not (unsure := [key for key in unsure if _differs(table, key, groups)]):
        return
    missing, settings = [], having(roles, Role.SETTING)
    for key in having(roles, Role.REPEAT) + [key for key in unsure if roles[key] is not Role.LIKELY_RESULT]:
        if key in unsure and _differs(table, key, groups):
            missing.append(key)
        groups = _split(groups, table.columns[key])
    if missing:
        raise Malformed(
            f"rows of one name differ in '{table.titles[missing[0]]}', and its title does not say what it is. If it "
            f"names the cases, give {key_flags(settings + missing)}. If they are samples, give {key_flags(settings)}"
        )
    titles = listed((repr(table.titles[key]) for key in unsure), 5)
    table.notes.append(f"took rows that differ in {titles} for samples of one case. Name any setting with --key")


def _differs(table: Table, key: str, groups: list[Sequence[int]]) -> bool:
    return any(len({table.columns[key][place] for place in places} - {""}) > 1 for places in groups)


def _split(groups: list[Sequence[int]], cells: list[str]) -> list[Sequence[int]]:
    """Splits each group of rows by these cells, and keeps the parts that still have several rows."""
    parts = (itertools.groupby(sorted(places, key=cells.__getitem__), cells.__getitem__) for places in groups)
    return [places for part in parts for _, same in part if len(places := list(same)) > 1]


def key_flags(keys: Sequence[str]) -> str:
    """These keys as they are given to `ingest`, and in a suite."""
    flags = " ".join(f"--key {shlex.quote(key)}" for key in keys or [NO_KEY])
    return f"{flags} (in a suite, key = {json.dumps(keys or [NO_KEY], ensure_ascii=False)})"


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
        if key in _REMARKS or (key in keys and not has_numbers):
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
    if has_numbers and _REPEAT.fullmatch(words_in(key)):  # `warm-up`, a mean in another language, or no label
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
