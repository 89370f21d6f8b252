"""Turns leads into causes, each with its share of the difference."""

from dataclasses import replace

from nightbench.base.words import counted
from nightbench.judge.causes.parts import Lead, Ledger
from nightbench.model.verdict import Cause, CauseKind

_LEAST_SHARE, MOST_CAUSES = 0.1, 6


def ranked(leads: list[Lead], measured: float, ledger: Ledger) -> list[Cause]:
    # The profiler swells short operators, so what is traced may exceed what was measured.
    traced = sum(max(lead.seconds or 0, 0) for lead in leads)
    total, causes = max(measured, traced), []
    small = [lead for lead in leads if lead.kind is CauseKind.OPERATOR and not lead.is_fact]
    small = [lead for lead in small if 0 < (lead.seconds or 0) < _LEAST_SHARE * total]
    if len(small) > 1:
        text = f"{small[0].name} and {counted(len(small) - 1, 'more operator')} are new or do other work, each a little"
        text += f"; for one, {small[0].text}" if ledger.graphs.functions else ""
        together = replace(small[0], text=text, seconds=sum(lead.seconds or 0 for lead in small))
        leads = [*(lead for lead in leads if lead not in small), together]
    for lead in leads:
        seconds = total - traced if lead.seconds is None else lead.seconds
        if total and (share := round(seconds / total, 2)) >= _LEAST_SHARE:
            text = f"{lead.text}: {share:.0%} of the {'slowdown' if ledger.is_slowdown else 'speedup'}"
            causes.append(Cause(lead.kind, lead.name, text, share))
        elif lead.is_fact:
            causes.append(lead.without_share())
    return sorted(causes, key=lambda cause: -(cause.share or 0))[:MOST_CAUSES]
