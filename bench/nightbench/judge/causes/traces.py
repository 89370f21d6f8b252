"""Explains two traces of torch's profiler, step by step."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from nightbench.base.errors import BadInput
from nightbench.base.words import counted, listed
from nightbench.judge.causes import gpu, slower
from nightbench.judge.causes.cases import CHANGED, leads_in_the_work
from nightbench.judge.causes.parts import MOST_CAUSES, MOST_NAMED, Ledger, duration
from nightbench.model.bisection import ExplainedCase
from nightbench.model.evidence import Steps, Trace
from nightbench.model.verdict import Cause, CauseKind, Doubt, Outcome, Verdict
from nightbench.stats.trace_steps import differences, judge_steps

TIME, GPU_TIME = "time", "GPU time"
_KERNEL_FACTOR, _IDLE_FACTOR, _OPERATOR_FACTOR = 1.2, 1.02, 1.4
_NEARLY_ALL = 0.8
# Between two runs of a job, which its steps cannot show. These are assumed.
_NOISE_OF_KERNELS, _NOISE_OF_A_HOST, _NOISE_OF_A_CPU = 0.005, 0.03, 0.08


def explain_traces(base: Trace, head: Trace, min_change: float) -> tuple[Verdict, ExplainedCase]:
    """By their usual steps. Only if those show nothing, by all."""
    if base.every.evidence.device != head.every.evidence.device:
        without, other = sorted((base, head), key=lambda trace: trace.every.evidence.device != "cpu")
        fault = f"{without.totals.file} has no work on a GPU, and {other.totals.file} has"
        raise BadInput(f"{fault}. Profile both with the same activities")
    old, new = base.usual, head.usual
    verdict, causes = _compare(old, new, min_change)
    if not causes and (old, new) != (base.every, head.every):
        old, new = base.every, head.every
        verdict, causes = _compare(old, new, min_change)
    notes = list(_notes(verdict, causes, old, new))
    for name, trace, used in (("base", base, old), ("head", head, new)):
        if left_out := listed((step for step in trace.every.names if step not in used.names), MOST_NAMED):
            notes.append(f"The {name}'s {left_out} is left out, as it takes over twice as long as most.")
        if lossy := trace.totals.steps_with_lost_kernels:
            notes.append(f"The {name} has launches without their kernels in {listed(lossy, MOST_NAMED)}.")
            if set(lossy).isdisjoint(used.names):
                notes.append("Those steps are left out. The profiler's buffer may have been full.")
            else:
                verdict = verdict.held_back(f"not comparable: the {name} has lost kernels", Doubt.NOT_COMPARABLE)
    cards = [" + ".join(trace.totals.cards) for trace in (base, head)]
    if all(cards) and cards[0] != cards[1]:
        verdict = verdict.held_back("not comparable: the cards differ", Doubt.NOT_COMPARABLE)
        causes.insert(0, Cause(CauseKind.MACHINE, "GPU", f"the GPU is {cards[1]} instead of {cards[0]}"))
        notes.append("The cards differ, so the times say little of the code.")
    if bool(base.totals.steps) != bool(head.totals.steps):
        verdict = verdict.held_back("not comparable: only one trace has steps", Doubt.NOT_COMPARABLE)
        notes.append(f"The {'head' if base.totals.steps else 'base'} marks no steps, so all of it counts as one.")
    return verdict, ExplainedCase.of(verdict, causes=causes, note=" ".join(notes))


def _verdict(metric: str, base: list[float], head: list[float], least_noise: float, min_change: float) -> Verdict:
    blank = Verdict(metric, "step", "step", metric, Outcome.INCONCLUSIVE, "", unit="ms", better="lower")
    finding = judge_steps(base, head, least_noise, min_change)
    return replace(blank, base=fmean(base) * 1e3, head=fmean(head) * 1e3).found(finding)


def _compare(base: Steps, head: Steps, min_change: float) -> tuple[Verdict, list[Cause]]:
    """Where the host sets the pace, slower kernels leave the step as long as it was, and show in the GPU's time."""
    if base.evidence.device == "cpu":
        verdicts = [_verdict(TIME, base.seconds, head.seconds, _NOISE_OF_A_CPU, min_change)]
    else:
        noise = _NOISE_OF_KERNELS + _NOISE_OF_A_HOST * (1 - sum(base.busy) / sum(base.seconds))
        verdicts = [_verdict(TIME, base.seconds, head.seconds, noise, min_change)]
        verdicts.append(_verdict(GPU_TIME, base.busy, head.busy, _NOISE_OF_KERNELS, min_change))
    moved = [verdict for verdict in verdicts if abs(verdict.worsening) >= math.log1p(min_change)]
    verdict = max(moved, key=lambda verdict: verdict.verdict in CHANGED, default=verdicts[0])
    if moved:
        return verdict, _causes(Ledger([base.evidence], [head.evidence], verdict.worsening > 0), verdict)
    either_way = (_causes(Ledger([base.evidence], [head.evidence], is_slowdown), None) for is_slowdown in (True, False))
    return verdict, next(filter(None, either_way), [])


def _causes(ledger: Ledger, moved: Verdict | None) -> list[Cause]:
    in_the_work, base, head = leads_in_the_work(ledger), ledger.base, ledger.head
    leads = [*gpu.slower_kernels(ledger, _KERNEL_FACTOR), *gpu.idle_time(ledger, _IDLE_FACTOR)]
    on_the_cpu = slower.slower_parts(ledger, _OPERATOR_FACTOR, math.inf, ledger.base_seconds)
    leads += [lead for lead in on_the_cpu if gpu.is_beyond_noise(base.by_step, head.by_step, lead.name)]
    if moved and moved.metric == GPU_TIME:
        leads = [replace(lead, seconds=0) if lead.kind in (CauseKind.IDLE, CauseKind.WAIT) else lead for lead in leads]
    difference = abs((moved.head or 0) - (moved.base or 0)) / 1e3 if moved else 0.0
    causes = ledger.ranked([*in_the_work, *leads], difference)
    if moved and any(cause.share for cause in causes):
        return causes
    matter = [lead for lead in in_the_work if lead.seconds or lead.is_fact or lead.kind is CauseKind.KERNEL]
    largest = sorted([*matter, *leads], key=lambda lead: -(lead.seconds or 0))[:MOST_CAUSES]
    return [lead.without_share() for lead in largest]


def _notes(verdict: Verdict, causes: list[Cause], base: Steps, head: Steps) -> Iterator[str]:
    if not causes:
        is_changed = verdict.verdict in CHANGED
        yield "Nothing in the traces stands out to explain it." if is_changed else "The traces show no change."
    elif verdict.metric == GPU_TIME:
        yield f"A step takes {duration(fmean(head.seconds))}, and took {duration(fmean(base.seconds))}."
    elif verdict.verdict is Outcome.SAME:
        yield "This differs, but a step takes as long as before."
    if causes and verdict.verdict is Outcome.INCONCLUSIVE:
        yield f"The traces show this, but do not prove a change: {verdict.reason}."
    changes = differences(*((steps.seconds if verdict.metric == TIME else steps.busy) for steps in (base, head)))
    if causes and len(base.names) == len(head.names) > 1 and sum(changes):
        largest, name = max(zip(changes, head.names, strict=True))
        if largest / sum(map(abs, changes)) >= _NEARLY_ALL:
            yield f"Nearly all of the change is in {name}, one of {counted(len(changes), 'step')}."
