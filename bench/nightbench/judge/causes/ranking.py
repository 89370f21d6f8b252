"""Ranks the causes of one difference in time. The timing says whether there is one, and the evidence says why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nightbench.history.evidence import Evidence
from nightbench.judge.causes import compiler, operators, settings
from nightbench.judge.causes.cause import Lead, counted
from nightbench.judge.causes.parts import Ledger
from nightbench.judge.causes.slower_parts import Bar, outstanding, whole_call
from nightbench.model.verdict import Cause

# Each claims the parts that follow from it, so one that brings others about stands before them.
_FINDERS = (
    compiler.graph_breaks,
    compiler.recompiles,
    compiler.cuda_graphs,
    operators.attention,
    operators.inputs,
    settings.process_settings,
    compiler.generated_code,
    operators.replacements,
    operators.single_operators,
    settings.compiler_config,
)
_LEAST_SHARE, _MOST_CAUSES = 0.1, 6
_LARGE = 0.15  # of the call


@dataclass(frozen=True)
class Difference:
    slowdown: float  # the head's time over the base's
    is_shown: bool  # the verdict is `regressed` or `improved`
    is_paired: bool = False  # so that the machine's ups and downs cannot have made it
    has_other_packages: bool = False
    base_seconds: float = math.inf  # of one call without the profiler, where that is known

    @property
    def bar(self) -> Bar:
        """The less the timing proves, the further a part must stand out."""
        if not self.is_shown:
            return Bar(2.0 if self.has_other_packages else math.inf, 2.0)
        return Bar(1.2, 1.3) if self.is_paired else Bar(1.4 if self.has_other_packages else 4.0, 1.5)


def find_causes(bases: Sequence[Evidence], heads: Sequence[Evidence], difference: Difference) -> list[Cause]:
    """Each side has the evidence of one process or more."""
    ledger = Ledger(bases, heads, 1 if difference.slowdown > 1 else -1)
    changed_work = [lead for finder in _FINDERS for lead in finder(ledger)]
    call_seconds = min(ledger.base_seconds, difference.base_seconds)
    leads = [*changed_work, *outstanding(ledger, difference.bar, call_seconds)]
    measured = call_seconds * abs(difference.slowdown - 1)
    causes = _ranked(leads, measured, ledger.sign)
    if any(cause.share for cause in causes):
        return causes
    # What adds much to the call is worth a word, even if something unseen added far more.
    large = [replace(lead, is_fact=True) if (lead.seconds or 0) > _LARGE * call_seconds else lead for lead in leads]
    is_proved = difference.is_shown and difference.is_paired
    causes = _ranked([*large, *(whole_call(ledger) if is_proved else ())], measured, ledger.sign)
    if causes or not is_proved:
        return causes
    # On a crowded machine the profiler's times can say nothing. That other work is done is still a fact.
    return [Cause(lead.kind, lead.name, lead.text) for lead in changed_work[:1]]


def _ranked(leads: Sequence[Lead], measured: float, sign: int) -> list[Cause]:
    # The profiler swells short operators, so what is traced may exceed what was measured.
    traced = sum(max(lead.seconds or 0, 0) for lead in leads)
    total, causes = max(measured, traced), []
    for lead in _with_small_ones_together(leads, _LEAST_SHARE * total):
        seconds = total - traced if lead.seconds is None else lead.seconds
        if total and (share := round(seconds / total, 2)) >= _LEAST_SHARE:
            text = f"{lead.text}: {share:.0%} of the {'slowdown' if sign > 0 else 'speedup'}"
            causes.append(Cause(lead.kind, lead.name, text, share))
        elif lead.is_fact:
            causes.append(Cause(lead.kind, lead.name, lead.text))
    return sorted(causes, key=lambda cause: -(cause.share or 0))[:_MOST_CAUSES]


def _with_small_ones_together(leads: Sequence[Lead], least: float) -> list[Lead]:
    small = [lead for lead in leads if lead.kind == "operator" and not lead.is_fact and 0 < (lead.seconds or 0) < least]
    if len(small) < 2:
        return list(leads)
    text = f"{small[0].name} and {counted(len(small) - 1, 'more operator')} are new or do other work, each a little"
    together = Lead("operator", small[0].name, text, sum(lead.seconds or 0 for lead in small))
    return [*(lead for lead in leads if lead not in small), together]
