"""The verdict on the outputs of two sides, and what must still be measured to settle it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nightbench.base.words import counted, figure
from nightbench.judge.outputs.gaps import ENOUGH_SAMPLES, Fit, Weighed, distinct, draws_differ, is_still, share, weigh
from nightbench.judge.pairs import Judged, Need
from nightbench.model.run import Output
from nightbench.model.verdict import Doubt, Outcome, Verdict
from nightbench.model.work import TOLERANCE

_FEWEST_PROCESSES, _MOST_PAIRS = 3, 10
_GAIN_OVER_GAP = 3  # times the difference in work, from which on that cannot account for a gain
OTHER_DRAWS = "it draws other random numbers"


def concluded(blank: Verdict, found: Weighed, outputs: Sequence[Output], what_varies: str, evidence: str) -> Verdict:
    """For an output that is not blamed."""
    if found.fit is Fit.SAME:
        text = f"within the tolerance, by {share(found.error)}, {evidence}" if found.error else f"equal {evidence}"
    else:
        text = f"{found.text}, which is no more than {what_varies}"
    if work := next((output.work for output in reversed(outputs) if output.work), None):
        text += f" ({', '.join(f'{name}: {figure(count)}' for name, count in work.items())})"
    if not all(map(is_still, outputs)):
        text += "; its calls differ, so only the first three are compared"
    if unread := list(dict.fromkeys(name for output in outputs for name in output.unread)):
        text += f"; not compared: {unread[0]}"
        text += f" and {counted(len(unread) - 1, 'more value')}" if unread[1:] else ""
    verdict = replace(blank, verdict=Outcome.SAME, reason=text, difference=found.error)
    return verdict.held_back(f"{text}. That would hide nearly any change") if found.is_blind else verdict


def suspected(blank: Verdict, found: Weighed, doubt: str) -> Verdict:
    verdict = blank.held_back(f"{found.text}, but {doubt}", Doubt.LOOKS_WORSE)
    return replace(verdict, difference=found.error, advice=f"looks changed: {verdict.reason}")


def changed(blank: Verdict, found: Weighed, *remarks: str) -> Verdict:
    return replace(blank, verdict=Outcome.CHANGED, reason=found.text, difference=found.error).noting(*remarks)


def judge_in_pairs(blank: Verdict, bases: Sequence[Output], heads: Sequence[Output]) -> Judged:
    """A head is blamed where three of its processes stray, and no scatter of the base or its probes covers it."""
    weighed = {head.digest: weigh(bases, head, bases) for head in distinct(heads)}
    head = max(distinct(heads), key=lambda head: (weighed[head.digest].fit, weighed[head.digest].error or 0))
    found, count = weighed[head.digest], min(len(bases), len(heads))
    evidence, outputs = f"in {counted(count, 'process')} a side", [bases[0], head]
    if found.fit <= Fit.SCATTERED:
        return Judged(concluded(blank, found, outputs, "the base varies from process to process", evidence))
    strays = sum(each.digest in weighed and weighed[each.digest].fit is Fit.BEYOND for each in heads)
    if min(strays, len(bases)) < _FEWEST_PROCESSES:
        doubt = f"only in {strays} of {len(heads)} processes" if 0 < strays < len(heads) else "the base may vary too"
        return Judged(suspected(blank, found, doubt), need=Need.PAIR if count < _MOST_PAIRS else None)
    probed = next((base for base in bases if base.variants or base.probe_error), bases[0])
    is_random = draws_differ(bases[0], head)
    if not is_random and (head.rtol is not None or found.error is None or head.is_only_work):
        return Judged(changed(blank, found))
    if probed.probe_error:
        why = f"{OTHER_DRAWS}, and a probe failed: {probed.probe_error}"
        return Judged(suspected(blank, found, why) if is_random else changed(blank, found))
    found = weigh(bases, head, probed.variants)
    if found.fit is Fit.BEYOND and len(probed.variants) >= _FEWEST_PROCESSES:  # one may round alike by chance
        return Judged(changed(blank, found))
    if found.fit >= Fit.UNSURE and len(probed.variants) < ENOUGH_SAMPLES:
        return Judged(suspected(blank, found, "rounding may account for that"), need=Need.PROBE)
    what_varies = "other random numbers change it" if is_random else "rounding changes it"
    return Judged(concluded(blank, found, outputs, what_varies, evidence))


def judge_stored(blank: Verdict, bases: Sequence[Output], head: Output, is_same_build: bool) -> Verdict:
    """`bases` include the base's earlier runs. With only one, nothing shows whether it varies by itself."""
    found = weigh(bases, head, bases)
    if found.fit <= Fit.SCATTERED:
        return concluded(blank, found, [bases[-1], head], "the base varies from run to run", "in the two runs")
    if found.error is not None and draws_differ(bases[-1], head):
        return suspected(blank, found, f"{OTHER_DRAWS}. Measuring both in pairs (--suite) would settle it")
    if found.fit is Fit.BEYOND:
        return changed(blank, found)
    if len(bases) > 1 or is_same_build:
        return suspected(blank, found, "it varies by itself. Measuring both in pairs (--suite) would settle it")
    return changed(blank, found, "one run of the base cannot show whether it varies by itself")


def beside_work(verdict: Verdict, of_work: Verdict) -> Verdict:
    """The verdict on a figure, given that on the work. Even work that varies by itself may account for a gain."""
    if of_work.verdict is Outcome.CHANGED:
        unknown = replace(verdict, ratio=None, interval=None, since=None)
        return unknown.held_back(f"not comparable: {of_work.reason}", Doubt.NOT_COMPARABLE)
    gap = of_work.difference or 0
    if verdict.verdict is Outcome.IMPROVED and gap > TOLERANCE and verdict.severity < _GAIN_OVER_GAP * math.log1p(gap):
        return verdict.held_back(f"it looks better, but {of_work.reason}", Doubt.OTHER_OUTPUT)
    return verdict


def without_gains(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Of one case. Other work that is done more quickly is no improvement."""
    output = next((verdict for verdict in verdicts if verdict.is_of_output), None)
    if not output or not (output.verdict is Outcome.CHANGED or output.doubt is Doubt.LOOKS_WORSE):
        return list(verdicts)
    reason = f"it looks better, but the output {'has' if output.verdict is Outcome.CHANGED else 'may have'} changed"
    return [v.held_back(reason, Doubt.OTHER_OUTPUT) if v.verdict is Outcome.IMPROVED else v for v in verdicts]
