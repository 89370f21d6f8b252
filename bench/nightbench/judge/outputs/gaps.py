"""How far one output is from others, and whether their own scatter accounts for that."""

import array
import base64
import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from nightbench.base.words import figure
from nightbench.model.run import Output, OutputPart
from nightbench.model.work import tolerance_of

ENOUGH_SAMPLES, MOST_SAMPLES = 5, 8
# By their number: how many times the largest gap between some samples a further one must be away. Chance alone takes
# a single number that far about once in a thousand times.
_FACTORS = {2: 3000, 3: 20, 4: 7, ENOUGH_SAMPLES: 4}
# Likewise for a count of work, in typical steps from one sample to the next.
_STEPS_BEYOND, _STEPS_WITHIN, _MOST_COUNTS = {2: 3000, 3: 300, 4: 40, 6: 20, 8: 14, 12: 9, 20: 6}, 3, 30
_CALLS = {"first": "", "second": " of the second call", "third": " of the third call", "timed": " of a timed call"}
_BLOCK = 5  # numbers: its norm, and four sums
_IN_A_BLOCK = 3  # times the tolerance. Four sums give a block's error only roughly
_STANDS_OUT, _ROW, _LAST_BIT = 5, 256, 1 / 6  # times the other blocks' error; values; of the tolerance
_FINEST = {"f": 1e-6, "d": 1e-13}  # the sums' own rounding
_STILL, _BLIND = 0.01, 0.5  # of the tolerance; of the output's size
_INEXACT = 1e-30  # the error of exact values that differ by too little for the sums


class Fit(IntEnum):
    SAME = 0  # within the tolerance
    SCATTERED = 1  # beyond it, as the samples are among themselves
    UNSURE = 2  # the samples are too few to tell
    BEYOND = 3


class Gap(NamedTuple):
    """How far two versions of one part are apart. The errors are infinite where they differ in kind, as in shape."""

    errors: tuple[float, ...]  # as shares of its size: in all, of the size itself, of the worst block, of a lone block
    limits: tuple[float, ...]
    text: str
    values: int = 1  # how many it has

    @classmethod
    def in_kind(cls, text: str) -> "Gap":
        return cls((math.inf,) * 4, (0.0,) * 4, text)

    @property
    def excess(self) -> float:
        return max(error / (limit or _INEXACT / 2) for error, limit in zip(self.errors, self.limits, strict=True))


class Weighed(NamedTuple):
    fit: Fit
    text: str = ""  # what differs most
    error: float | None = None  # of that part, as a share of its size
    is_blind: bool = False  # the scatter would hide a wholly other output


def share(error: float) -> str:
    return f"{float(f'{100 * error:.2g}'):g}%" if 1e-4 <= error < 100 else f"{error:.2g} times its size"


@functools.lru_cache(maxsize=1024)
def _blocks(sums: str, scale: float) -> list[list[float]]:
    """Empty where the text is damaged."""
    try:
        numbers = [number * scale for number in array.array(sums[0], base64.b64decode(sums[1:], validate=True))]
    except (ValueError, IndexError, TypeError):
        return []
    return [numbers[start : start + _BLOCK] for start in range(0, len(numbers), _BLOCK)]


def _gap(old: OutputPart, new: OutputPart, name: str, rtol: float | None) -> Gap:
    if old.kind != new.kind:
        return Gap.in_kind(f"{name} is {new.kind} instead of {old.kind}")
    before, after = _blocks(old.sums, old.scale), _blocks(new.sums, new.scale)
    if old.sums != new.sums and len(before) != len(after):
        return Gap.in_kind(f"the fingerprint of {name} is damaged")
    is_exact, differs = not old.rtol, old.exact != new.exact
    if differs and not (is_exact and before):
        return Gap.in_kind(f"{name} has NaN or infinity in other places" if before else f"{name} is another text")
    if not before or (is_exact and not differs):
        return Gap((0.0,) * 4, (1.0,) * 4, "", old.count)
    sizes = [math.hypot(*(block[0] for block in side)) for side in (before, after)]
    size, apart = sizes[0] or sizes[1] or 1.0, [math.dist(a[1:], b[1:]) for a, b in zip(before, after, strict=True)]
    # A block of small values is judged on the scale of the whole, as sums that cancel are.
    errors = [gap / max(block[0], size / math.sqrt(len(before))) for gap, block in zip(apart, before, strict=True)]
    whole, worst = max(math.hypot(*apart) / size, _INEXACT if differs else 0.0), max(errors)
    is_lone = len(errors) > 8 and worst > _STANDS_OUT * sorted(errors)[len(errors) * 3 // 4]
    limit = 0.0 if is_exact else max(old.rtol if rtol is None else rtol, _FINEST[old.sums[0]])
    # One wrong row is lost in a large block's tolerance, but not beside blocks that agree far better.
    of_a_row = _IN_A_BLOCK * math.sqrt(min(1, _ROW * len(before) / (old.count or 1)))
    limits = (limit, limit, _IN_A_BLOCK * limit, limit * max(of_a_row, _LAST_BIT))
    about = "about " if old.count > 4 * len(before) else ""
    text = f"{name} differs by {about}{share(whole)}" if whole > _INEXACT else f"{name} has other values"
    if old.count == 1:
        text = f"{name} is {after[0][1]:.7g} instead of {before[0][1]:.7g}, off by {share(whole)}"
    elif is_lone:
        text += f", most of all{_place(old, errors.index(worst), len(errors))} by {share(worst)}"
    elif abs(sizes[1] - sizes[0]) < 1e-6 * size < 1e-3 * whole * size:
        text += ", and has the same size, as values in another order would"
    return Gap((whole, abs(sizes[1] - sizes[0]) / size, worst, worst if is_lone else 0.0), limits, text, old.count)


def _gap_in_work(name: str, old: float, head: Output) -> Gap:
    """The error is a share of the smaller count, so that a tenth is as far off as ten times as much."""
    if (new := head.work.get(name)) is None:
        return Gap.in_kind(f"the work may differ: {name} are no longer counted")
    error = abs(new - old) / max(min(old, new), 1)
    text = f"the work differs: {name} are {figure(new)} instead of {figure(old)}"
    return Gap((error, 0.0, 0.0, 0.0), (tolerance_of(name, head.rtol), 1.0, 1.0, 1.0), text)


def _weigh_count(name: str, bases: Sequence[Output], head: Output, samples: Sequence[Output]) -> Weighed:
    """Against the first bases, and with the noise from one sample to the next, so that a slow drift adds up.

    The rule for other outputs takes the nearest base and the widest gap between samples, and so would follow a drift.
    """
    counts = (base.work[name] for base in bases if name in base.work)
    gap = _gap_in_work(name, statistics.median_low(itertools.islice(counts, MOST_SAMPLES)), head)
    if (error := gap.errors[0]) == math.inf:
        return Weighed(Fit.BEYOND, gap.text)
    if gap.excess <= 1:
        return Weighed(Fit.SAME, error=error)
    logs = [math.log(max(each.work[name], 1)) for each in samples[-_MOST_COUNTS:] if name in each.work]
    if not (steps := [abs(after - before) for before, after in itertools.pairwise(logs)]):
        return Weighed(Fit.UNSURE, gap.text, error)
    step, factor = statistics.median_low(steps), min(f for count, f in _STEPS_BEYOND.items() if len(logs) >= count)
    fit = Fit.SCATTERED if math.log1p(error) <= _STEPS_WITHIN * step else Fit.UNSURE
    return Weighed(Fit.BEYOND if math.log1p(error) > factor * step else fit, gap.text, error)


def _place(part: OutputPart, block: int, blocks: int) -> str:
    if not (shape := part.shape):
        return f" in its part {block + 1} of {blocks},"
    length, row = -(-part.count // (4 * blocks)) * 4, part.count // shape[0]
    first, last = block * length // row, (min((block + 1) * length, part.count) - 1) // row
    return f" at [{first}]," if first == last else f" within [{first}:{last + 1}],"


def _other_layout(old: Sequence[str], new: Sequence[str]) -> str:
    """Given the names of the two outputs' parts."""
    gone, added = ([f"output{n}" for n in one if n not in other] for one, other in ((old, new), (new, old)))
    if not new:
        return "is nothing"
    if gone:
        return f"has {added[0]} in place of {gone[0]}" if added else f"lacks {gone[0]}"
    return f"has gained {added[0]}" if added else "is ordered in another way"


def _gaps(base: Output, head: Output, calls: Sequence[str], rtol: float | None) -> dict[object, Gap]:
    """By the name of a count, by a call whose layout differs, or by a call and the name of a part."""
    # A probe counts no work.
    gaps: dict[object, Gap] = {n: _gap_in_work(n, count, head) for n, count in base.work.items() if n in head.work}
    for call in calls:
        before, after = base.of(call), head.of(call)
        if (old := [part.name for part in before]) != (new := [part.name for part in after]):
            gaps[call] = Gap.in_kind(f"the output{_CALLS[call]} {_other_layout(old, new)}")
            continue
        for one, other in zip(before, after, strict=True):
            gaps[call, one.name] = _gap(one, other, f"the output{one.name}{_CALLS[call]}", rtol)
    return gaps


def is_still(output: Output) -> bool:
    """Whether all its calls gave the same. Only then can a timed call of another process be held to it."""
    later = (Output(calls={"first": parts}) for name, parts in output.calls.items() if name != "first")
    return all(gap.excess <= _STILL for call in later for gap in _gaps(output, call, ["first"], None).values())


def distinct(outputs: Sequence[Output]) -> list[Output]:
    """The last few that differ in any way."""
    return list({output.digest: output for output in outputs}.values())[-MOST_SAMPLES:]


def weigh(bases: Sequence[Output], head: Output, samples: Sequence[Output]) -> Weighed:
    """The head against the nearest of the bases. The `samples` show how far the base moves by itself."""
    if head.is_only_work and bases[-1].is_only_work and all(base.work != head.work for base in bases[-MOST_SAMPLES:]):
        counts = (_weigh_count(name, bases, head, samples) for name in bases[-1].work)
        return max(counts, key=lambda found: (found.fit, found.error or 0))
    bases = distinct(bases)
    if any(base.digest == head.digest for base in bases):
        return Weighed(Fit.SAME, error=0.0)
    calls = list(_CALLS) if all(map(is_still, bases)) else list(_CALLS)[:-1]
    each = [_gaps(base, head, calls, head.rtol) for base in bases]
    nearest = min(each, key=lambda gaps: max((gap.excess for gap in gaps.values()), default=0))
    if not (over := {key: gap for key, gap in nearest.items() if gap.excess > 1}):
        return Weighed(Fit.SAME, error=max((gap.errors[0] for gap in nearest.values()), default=0.0))
    scatter: dict[object, Sequence[float]] = {}
    for one, other in itertools.combinations(distinct(samples), 2):
        for key, gap in _gaps(one, other, calls, head.rtol).items():
            scatter[key] = list(map(max, scatter.get(key, gap.errors), gap.errors))

    def spread(key: object) -> Sequence[float]:
        """A call whose layout varies has no parts to compare."""
        return scatter.get(key[0] if isinstance(key, tuple) and key[0] in scatter else key, (0.0,) * 4)

    def fit(key: object) -> Fit:
        errors = zip(over[key].errors, over[key].limits, spread(key), strict=True)
        beyond = [(error, usual) for error, limit, usual in errors if error > limit and usual < math.inf]
        times = max((error / usual if usual else math.inf for error, usual in beyond), default=0)
        if times <= _FACTORS[ENOUGH_SAMPLES]:
            return Fit.SCATTERED
        return Fit.BEYOND if times > _FACTORS.get(min(len(samples), ENOUGH_SAMPLES), math.inf) else Fit.UNSURE

    worst = max(over, key=fit)
    hidden = sum(gap.values for key, gap in nearest.items() if _FACTORS[ENOUGH_SAMPLES] * spread(key)[0] >= _BLIND)
    is_blind = 2 * hidden >= sum(gap.values for gap in nearest.values())
    error = over[worst].errors[0]
    return Weighed(fit(worst), over[worst].text, error if error < math.inf else None, is_blind)


def draws_differ(base: Output, head: Output) -> bool:
    """Whether both draw random numbers, but not the same ones: as eager and compiled dropout do."""
    return bool(base.draws and head.draws and base.draws != head.draws)
