"""Two sides, judged from their pairs or, for stored runs, from their samples.

The two sides of a pair run in random order, so their difference is symmetric about the true change, whatever the
noise or drift. A gambler who bets that differences lie above some centre therefore cannot expect to gain if it is the
true one, and by Ville's inequality reaches 1/p times the stake with probability at most p. The interval holds the
centres against which neither direction has won that much.
Student's distribution is computed here, as importing SciPy takes a second.
"""

import functools
import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from nightbench.model.verdict import Finding, Outcome

ERROR_RATE = 0.02
MOST_PAIRS = 100  # of one case, in one task
MUCH_WORSE, FAR_WORSE = math.log(1.2), math.log(1.5)
EXACTLY_EQUAL = Finding(Outcome.SAME, "exactly equal", 0.0, 0.0, 0.0)
_MAIN_SHARE = 0.8
# Where nothing shows the noise between processes: this much, trusted as if measured on nine runs.
_ASSUMED_NOISE, _ASSUMED_FREEDOM = 0.05, 8
_ENOUGH_FREEDOM = 4
_MEDIAN_ERROR = 1.2533  # a median's standard error, over a mean's
_MAD_TO_SD = 1.4826
# The stake is spread over bets for quiet and noisy machines, bold and careful.
_SCALES = np.array([0.002, 0.01, 0.04, 0.15, 0.5])[:, None, None]
_BOLDNESS = np.array([0.99, 0.65])[None, :, None]
_STAKES = np.outer([0.33, 0.33, 0.18, 0.1, 0.06], [0.8, 0.2])
_FAR, _BISECTIONS = 10.0, 24
# From so many pairs on, a slowdown is large if every pair shows at least this much.
_LARGE = {3: FAR_WORSE, 5: MUCH_WORSE}
_LOOKS = {3: 0.4, 4: 0.2, **dict.fromkeys(range(5, 11), 0.4 / 6)}  # by the number of pairs, its share of the error
_MOST_SLACK = 0.2  # of the smallest change that matters
_EXTRA_ERROR = 0.25  # what the rule for large slowdowns may add, as a share of the error rate
_STEADY = 0.2  # of the smallest change that matters, or its square of a larger change
# Of each server. Luck that is only good or bad falls against one side in all of four starts once in 256 times.
_STARTS_FOR_SAME, _STARTS_FOR_A_CHANGE = range(3, 11), range(4, 11)
_FUTURES, _USUAL_SCATTER = 100, 0.01


def worsening(base: float, head: float, better: str) -> float:
    """The log of the ratio. Where there is none, as for a count that was zero, a bounded relative difference."""
    if base > 0 and head > 0:
        change = math.log(head) - math.log(base)
    else:
        change = 2 * (head - base) / (abs(head) + abs(base)) if head != base else 0.0
    return change if better == "lower" else -change


def from_interval(
    change: float, low: float, high: float, min_change: float, evidence: str, slack: float = 0
) -> Finding:
    """A change is called when the interval shows that there is one, and the estimate says that it matters.

    The estimate may fall short by `slack`: no number of pairs can tell on which side of the margin a change at it lies.
    """
    margin = math.log1p(min_change)
    if low > 0 and change + slack >= margin:
        return Finding(Outcome.REGRESSED, f"worse {evidence}", change, low, high)
    if high < 0 and change - slack <= -margin:
        return Finding(Outcome.IMPROVED, f"better {evidence}", change, low, high)
    if -margin <= low and high <= margin:
        return Finding(Outcome.SAME, f"within {100 * min_change:g}% {evidence}", change, low, high)
    reason = f"a change of {100 * min_change:g}% is neither shown nor ruled out {evidence}"
    return Finding(Outcome.INCONCLUSIVE, reason, change, low, high)


def judge_exact(base: float, head: float, better: str, min_change: float) -> Finding:
    """For a metric that has no noise."""
    if not (change := worsening(base, head, better)):
        return EXACTLY_EQUAL
    return from_interval(change, change, change, min_change, "by an exact count")


def error_shares(cases: int, metrics: int) -> list[float]:
    """Splits the error rate over all cases, then over one case's metrics. Its first metric gets most."""
    share = ERROR_RATE / cases
    return (
        [share] if metrics == 1 else [_MAIN_SHARE * share, *[(1 - _MAIN_SHARE) * share / (metrics - 1)] * (metrics - 1)]
    )


def _within_t(t: float, freedom: int) -> float:
    """The probability that Student's t lies between -t and t."""
    angle = math.atan(t / math.sqrt(freedom))
    total, term = 0.0, math.cos(angle) if freedom % 2 else 1.0
    for power in range(freedom % 2, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if freedom % 2 else math.sin(angle) * total


@functools.cache
def t_quantile(error_rate: float, freedom: int) -> float:
    low, high = 0.0, 1e6
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _within_t(middle, freedom) < 1 - error_rate else (low, middle)
    return high


def _error_within(samples: Sequence[float]) -> float:
    median = statistics.median(samples)
    deviation = statistics.median(abs(worsening(median, sample, "lower")) for sample in samples)
    return _MEDIAN_ERROR * _MAD_TO_SD * deviation / math.sqrt(len(samples))


def judge_runs(
    sides: Sequence[Sequence[Sequence[float]]],
    better: str,
    history: tuple[float, int],
    error_rate: float,
    min_change: float,
) -> Finding:
    """Each side has the samples of each of its processes. `history` is the series' noise, and from how many runs."""
    medians = [[statistics.median(samples) for samples in side] for side in sides]
    centres = [statistics.median(side) for side in medians]
    change = worsening(centres[0], centres[1], better)
    if len({sample for side in sides for samples in side for sample in samples}) == 1:
        return EXACTLY_EQUAL
    freedom = sum(len(side) - 1 for side in medians)
    if freedom >= _ENOUGH_FREEDOM:
        squares = (worsening(centres[side], value, better) ** 2 for side in (0, 1) for value in medians[side])
        noise, evidence = _MEDIAN_ERROR * math.sqrt(sum(squares) / freedom), "given the noise between their processes"
    elif history[1] > 2 * _ENOUGH_FREEDOM:
        # A median of changes is worth about half its number of runs.
        noise, freedom, evidence = history[0], history[1] // 2, f"given the noise of {history[1]} earlier runs"
    else:
        noise, freedom = _ASSUMED_NOISE, _ASSUMED_FREEDOM
        evidence = f"assuming {_ASSUMED_NOISE:.0%} of noise between processes"
    variance = sum(max(noise, statistics.fmean(map(_error_within, side))) ** 2 / len(side) for side in sides)
    reach = t_quantile(error_rate, min(freedom, 100)) * math.sqrt(variance)
    return from_interval(change, change - reach, change + reach, min_change, evidence)


def _gains(differences: np.ndarray, centre: float) -> np.ndarray:
    """By scale, boldness and pair."""
    return np.asarray(1 + _BOLDNESS * np.tanh((differences - centre) / _SCALES))


def _wealth(differences: np.ndarray, centre: float) -> float:
    return float((_gains(differences, centre).prod(axis=2) * _STAKES).sum())


def _lower_bound(differences: np.ndarray, error_rate: float) -> float:
    low, high = differences.min() - _FAR, differences.max()
    if _wealth(differences, low) < 1 / error_rate:
        return -math.inf
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if _wealth(differences, middle) >= 1 / error_rate else (low, middle)
    return float(low)


def interval(differences: Sequence[float], error_rate: float) -> tuple[float, float]:
    values = np.array(differences)
    return _lower_bound(values, error_rate / 2), -_lower_bound(-values, error_rate / 2)


def estimate(differences: Sequence[float]) -> float:
    """Hodges and Lehmann's: nearly as exact as the mean, and deaf to outliers."""
    values = np.array(differences)
    return float(np.median(((values[:, None] + values) / 2)[np.triu_indices(len(values))]))


def spread_of(differences: Sequence[float]) -> float:
    """A standard deviation from the middle values, which an outlier does not move."""
    values = np.array(differences)
    return float(_MAD_TO_SD * np.median(abs(values - np.median(values))))


def standard_error(differences: Sequence[float]) -> float:
    """Of the differences' centre."""
    return spread_of(differences) / math.sqrt(len(differences))


def _by_student(differences: Sequence[float], error_rate: float) -> tuple[float, float, float]:
    """The mean, and the ends of its interval for normal noise."""
    count, mean = len(differences), statistics.fmean(differences)
    reach = t_quantile(error_rate, count - 1) * statistics.stdev(differences) / math.sqrt(count)
    return mean, mean - reach, mean + reach


def _least_large(pairs: int) -> float:
    return min((size for count, size in _LARGE.items() if pairs >= count), default=math.inf)


def large_slowdown(differences: Sequence[float], error_rate: float) -> tuple[float, float] | None:
    """The interval of a slowdown that every pair shows, and that is large beside their scatter too.

    Symmetry alone can prove nothing in so few pairs. This is Student's test, which is exact for normal noise.
    """
    if min(differences) < _least_large(len(differences)):
        return None
    first = differences[: max(_LOOKS)]
    one_sided = _EXTRA_ERROR * error_rate * _LOOKS[len(first)]
    _, low, high = _by_student(first, 2 * one_sided)
    return (low, high) if low > 0 else None


def judge_pairs(differences: Sequence[float], error_rate: float, min_change: float, evidence: str = "") -> Finding:
    count, change = len(differences), estimate(differences)
    evidence = evidence or ("in 1 pair" if count == 1 else f"in {count} pairs")
    slack = min(standard_error(differences), _MOST_SLACK * math.log1p(min_change))
    finding = from_interval(change, *interval(differences, error_rate), min_change, evidence, slack)
    if finding.verdict is not Outcome.INCONCLUSIVE:
        return finding
    # A false `same` needs a case that did change, so more cases give it no more chances, and the rate is not split.
    if error_rate != ERROR_RATE:
        alone = from_interval(change, *interval(differences, ERROR_RATE), min_change, evidence)
        if alone.verdict is Outcome.SAME:
            return alone
    if min(differences) >= math.log1p(min_change) and (bounds := large_slowdown(differences, error_rate)):
        low, high = min(bounds[0], change), max(bounds[1], change)
        return Finding(Outcome.REGRESSED, f"much worse {evidence}", change, low, high)
    return finding


def judge_starts(differences: Sequence[float], error_rate: float, min_change: float) -> Finding:
    """For one difference from each start of two servers. Starts are dear, so Student's test shares the error rate."""
    count = len(differences)
    evidence = f"in {count} start{'' if count == 1 else 's'} of each server"
    finding = judge_pairs(differences, error_rate / 2, min_change, evidence)
    if finding.verdict is not Outcome.INCONCLUSIVE:
        return finding

    def look(rate: float, looks: range) -> Iterator[Finding]:
        if len(first := differences[: looks[-1]]) in looks:
            yield from_interval(*_by_student(first, rate / 2 / len(looks)), min_change, evidence)

    changes = (each for each in look(error_rate, _STARTS_FOR_A_CHANGE) if each.verdict.is_news)
    equal = (each for each in look(ERROR_RATE, _STARTS_FOR_SAME) if each.verdict is Outcome.SAME)
    return next(changes, None) or next(equal, finding)


def judge_steady(differences: Sequence[float], error_rate: float, min_change: float) -> Finding | None:
    """For a metric that is no time, such as memory. If its pairs hardly differ, Student's test on a few settles it."""
    count, least = len(differences), min(_LARGE)
    if count < least or statistics.stdev(differences) > max(_STEADY * min_change, _STEADY**2 * abs(differences[0])):
        return None
    finding = from_interval(*_by_student(differences, error_rate), min_change, f"in {count} pairs that hardly differ")
    return None if finding.verdict is Outcome.INCONCLUSIVE else finding


def judge_dear(differences: Sequence[float], min_change: float) -> Finding | None:
    """For compiling, whose pairs are few and rough. The interval is the range of the pairs."""
    low, high = min(differences), max(differences)
    if max(low, -high) < max(_least_large(len(differences)), math.log1p(min_change)):
        return None
    return from_interval(estimate(differences), low, high, min_change, f"in each of {len(differences)} pairs")


def pairs_to_settle(
    differences: Sequence[float], error_rate: float, min_change: float, least_scatter: float, confidence: float
) -> int | None:
    """How many more pairs give a verdict with this confidence. None if the limit of pairs may come first.

    It plays futures whose true change and scatter are as uncertain as the pairs so far leave them.
    """
    count, change, margin = len(differences), estimate(differences), math.log1p(min_change)
    chance, shape = np.random.default_rng(0), (_FUTURES, 1)
    # Two imagined pairs stand in where the real ones are too few to show their scatter.
    squares = standard_error(differences) ** 2 * count * (count - 1) + 2 * max(least_scatter, _USUAL_SCATTER) ** 2
    scatters = np.sqrt(squares / chance.chisquare(count + 1, shape))
    changes = change + scatters * chance.standard_normal(shape) / math.sqrt(count)
    more = changes + scatters * chance.standard_normal((_FUTURES, MOST_PAIRS))
    futures = np.hstack([np.tile(differences, shape), more])[:, None, None, :]

    def beats(sign: int, centre: float, rate: float) -> np.ndarray:
        wealth = (_gains(sign * futures, centre).cumprod(axis=-1) * _STAKES[..., None]).sum(axis=(1, 2))
        return np.asarray(wealth[:, count:] >= 2 / rate)

    means = (count * change + more.cumsum(axis=1)) / np.arange(count + 1, count + MOST_PAIRS + 1)
    is_settled = beats(1, -margin, ERROR_RATE) & beats(-1, -margin, ERROR_RATE)
    for sign in (1, -1):
        is_settled |= beats(sign, 0.0, error_rate) & (sign * means >= margin)
    enough = np.logical_or.accumulate(is_settled, axis=1).mean(axis=0) >= confidence
    return int(enough.argmax()) + 1 if enough.any() else None
