"""The history of a metric that has no noise, so that each run shows its level."""

from collections.abc import Sequence

from nightbench.model.verdict import Finding, Outcome
from nightbench.stats.comparison import judge_exact, worsening
from nightbench.stats.history import STAYED_WORSE, Judgement
from nightbench.stats.steps import Shift


def _outcome(before: float, after: float, min_change: float) -> Outcome:
    return judge_exact(before, after, "lower", min_change).verdict


def exact_shifts(costs: Sequence[float], min_change: float, floor: int = 0) -> list[Shift]:
    """Both ways. Small steps count once they add up, from the best run since the last shift."""
    found, level = [], costs[floor]
    for index in range(floor + 1, len(costs)):
        if _outcome(level, costs[index], min_change) is not Outcome.SAME:
            found.append(Shift(index, level, costs[index]))
            level = costs[index]
        level = min(level, costs[index])
    return found


def judge_exact_history(
    costs: Sequence[float], last: int, min_change: float, persistent: bool, floor: int
) -> Judgement:
    """As `judge_history` does, of costs that are no logarithms."""
    if len(costs) == 1:
        return Judgement(Finding(Outcome.INCONCLUSIVE, "it has no earlier run"), None, costs[0])
    first_new, now, unmended = max(len(costs) - last, 1), costs[-1], list[Shift]()
    shifts = exact_shifts(costs, min_change, floor)
    for shift in shifts:
        if shift.change > 0 and (persistent or shift.start >= first_new):
            unmended.append(shift)
        unmended = [s for s in unmended if _outcome(s.before, shift.after, min_change) is Outcome.REGRESSED]
    if unmended:
        newest = unmended[-1]._replace(after=now)
        reason = "worse by an exact count" if newest.start >= first_new else STAYED_WORSE
        finding = Finding(Outcome.REGRESSED, reason, *[worsening(newest.before, now, "lower")] * 3)
        return Judgement(finding, newest.before, now, newest.start, False, [*unmended[:-1], newest])
    before = costs[max(first_new - 1, floor)]
    finding = judge_exact(before, now, "lower", min_change)
    start = shifts[-1].start if shifts and finding.verdict is Outcome.IMPROVED else None
    return Judgement(finding, before, now, start)
