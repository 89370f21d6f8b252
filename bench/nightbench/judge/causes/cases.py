"""Explains one case. Its verdict says whether it changed, and the evidence and the runs of its two sides say why."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nightbench.base.words import counted, listed
from nightbench.judge.causes import calls, compiler, gpu, kernels, operators, slower
from nightbench.judge.causes.graph import Graphs, file_of, name_of
from nightbench.judge.causes.memory import memory_causes
from nightbench.judge.causes.outputs import output_causes
from nightbench.judge.causes.parts import Lead, Ledger, differing, same_code
from nightbench.judge.cold_pairs import entries_for
from nightbench.model import units
from nightbench.model.bisection import BlamedFunction, ExplainedCase
from nightbench.model.evidence import PROFILE, Evidence, Origin, Trail
from nightbench.model.metrics import MEMORY_GROWTH, OF_MEMORY, TRACING_TIME, comes_and_goes
from nightbench.model.run import CaseRecord, Run
from nightbench.model.verdict import Cause, CauseKind, Doubt, Outcome, Verdict

CHANGED = (Outcome.REGRESSED, Outcome.IMPROVED)
# Each claims the parts that follow from it, so one that brings others about stands before them.
_FINDERS = (
    compiler.graph_breaks,
    compiler.recompiles,
    compiler.cuda_graphs,
    operators.attention,
    operators.inputs,
    compiler.process_settings,
    compiler.generated_code,
    calls.in_libraries,
    operators.replacements,
    calls.by_line,
    operators.single_operators,
    slower.interpreter,
    compiler.compiler_config,
)
# An undecided verdict is explained too, from this ratio on, since a new operator is no noise whatever the timing is.
_LEAST_UNDECIDED, _LEAST_BY_PROFILE = 1.05, 1.15
_MOST_FUNCTIONS, _MOST_PACKAGES = 5, 4
_LARGE = 0.15  # of the call
_SPEEDUP = "speedup"  # it also moves with its baseline, of which there is no evidence
# In the names of the operators, kernels and native code that belong to each library.
_SIGNS = {"Math Kernel Library": r"mkl_", "MKL-DNN": r"dnnl|mkldnn|onednn", "CuDNN": "cudnn", "OpenMP": r"^lib[gi]?omp"}
_SIGNS |= {"numpy": r"^_multiarray|openblas"}


class Witness(NamedTuple):
    """One side of a case."""

    run: Run
    evidence: Sequence[Evidence]  # of each process that gave some
    entries: Sequence[CaseRecord] = ()
    trail: Trail | None = None

    @property
    def first(self) -> Evidence:
        return self.evidence[0] if self.evidence else Evidence()


def is_of_speed(verdict: Verdict) -> bool:
    """Whether the metric times the call that the evidence is about."""
    if not verdict.metric or comes_and_goes(verdict.metric) or verdict.metric in ("eager time", "baseline time"):
        return False
    return verdict.metric == _SPEEDUP or units.is_time(verdict.unit) or units.is_rate(verdict.unit)


def has_causes(verdict: Verdict) -> bool:
    is_of_memory_or_compiling = verdict.metric in OF_MEMORY or comes_and_goes(verdict.metric or "")
    return is_of_speed(verdict) or verdict.exact or verdict.is_of_output or is_of_memory_or_compiling


def main_verdict(verdicts: Sequence[Verdict]) -> Verdict:
    """Of one case's verdicts, the one to explain: changed values or a leak, then a slowdown, then other bad news.

    Changed values make all else moot. An output of another shape is only more work, so the slowdown comes first.
    """

    def urgency(verdict: Verdict) -> tuple[float, ...]:
        is_bad, is_timed = verdict.verdict.is_bad and has_causes(verdict), is_of_speed(verdict)
        looks_slower = verdict.verdict is Outcome.INCONCLUSIVE and verdict.worsening >= math.log(_LEAST_BY_PROFILE)
        is_root = verdict.difference is not None or verdict.metric == MEMORY_GROWTH
        size = verdict.severity if verdict.exact and verdict.verdict.is_news else 0.0
        is_slower = is_timed and (is_bad or looks_slower)
        return is_bad and is_root, is_slower, is_bad, is_timed, verdict.metric != _SPEEDUP, size

    return max(verdicts, key=urgency)


def ratio_of(verdict: Verdict) -> float | None:
    """Head over base, also where the two are not comparable."""
    ratio = verdict.ratio or (verdict.head or 0) / (verdict.base or math.inf)
    return ratio if 1e-300 < ratio < 1e300 else None


def as_slowdown(ratio: float, verdict: Verdict) -> float:
    return 1 / ratio if verdict.better == "higher" else ratio


def explain_case(verdict: Verdict, base: Witness, head: Witness) -> ExplainedCase:
    causes, functions, ratio = list[Cause](), list[BlamedFunction](), ratio_of(verdict)
    if verdict.verdict is Outcome.SAME:
        note = "It did not change."
    elif verdict.verdict is Outcome.CHANGED:
        causes, note = _of_output(verdict, base, head)
    elif verdict.exact and verdict.verdict in CHANGED:
        causes, note, functions = kernels.explain_kernel(verdict, base.first, head.first)
        causes += _packages(verdict, Evidence(), Evidence())  # nothing ran, so all that differ are named
    elif verdict.exact:
        note = f"{verdict.reason}."
    elif has_causes(verdict) and not is_of_speed(verdict) and None not in (verdict.base, verdict.head):
        causes, note = _of_memory_or_compiling(verdict, base, head)
    elif ratio and verdict.verdict in (*CHANGED, Outcome.INCONCLUSIVE):
        causes, note, functions = _of_speed(verdict, as_slowdown(ratio, verdict), base, head)
    else:
        note = f"{verdict.reason}."
    is_same = same_code(base.first, head.first)
    return ExplainedCase.of(verdict, ratio=ratio, causes=causes, same_code=is_same, note=note, functions=functions)


def _of_output(verdict: Verdict, base: Witness, head: Witness) -> tuple[list[Cause], str]:
    causes, note = [], "To find the first operator that differs, measure both sides again: give --suite."
    if any(entry.output and entry.output.is_only_work for entry in head.entries):
        note = ""
    elif base.trail and head.trail:
        is_compiled = any(entry.details.get("graphs") for entry in (*base.entries, *head.entries))
        causes = list(output_causes(base.trail, head.trail, is_compiled))
        note = "" if causes else "No operator of the first three calls gives another result."
    causes.append(Cause(CauseKind.OUTPUT, "output", verdict.reason))
    return [*causes, *_packages(verdict, base.first, head.first)], note


def _of_memory_or_compiling(verdict: Verdict, base: Witness, head: Witness) -> tuple[list[Cause], str]:
    metric, old, new = verdict.metric or "", verdict.base or 0, verdict.head or 0
    if verdict.verdict not in CHANGED and abs(new - old) <= (_LEAST_BY_PROFILE - 1) * min(old, new):
        return [], "The figures show no change."
    causes: list[Cause] = []
    if metric in OF_MEMORY:
        causes += memory_causes(verdict, base.first.memory, head.first.memory)
    else:
        if base.evidence and new > old:
            causes += compiler.more_graphs(base.first.compiler, head.first.compiler)
        sides = [[e for e in entries_for(metric, side.entries) if metric in e.metrics] for side in (base, head)]
        causes += compiler.phases(sides, new > old, "tracing" if metric == TRACING_TIME else "")
    note = "" if causes else f"The evidence does not show where the {metric} has changed."
    if causes and verdict.verdict not in CHANGED:
        note = f"This differs, but a change is not proved: {verdict.reason}."
    return [*causes, *_packages(verdict, base.first, head.first)], note


def _of_speed(
    verdict: Verdict, slowdown: float, base: Witness, head: Witness
) -> tuple[list[Cause], str, list[BlamedFunction]]:
    """Also for any other figure, which can only have causes in the packages and the machine."""
    is_together = base.run.group == head.run.group
    is_traceable = bool(base.evidence and head.evidence) and is_of_speed(verdict)
    if verdict.verdict not in CHANGED:
        if is_traceable and not is_together:
            slowdown = _slowdown_in_profile(verdict, Ledger(base.evidence, head.evidence)) or slowdown
        if abs(math.log(slowdown)) < math.log(_LEAST_UNDECIDED):
            return [], "The timing shows no change.", []
    causes, functions, is_noise = list[Cause](), list[BlamedFunction](), False
    if is_traceable:
        ledger = Ledger(base.evidence, head.evidence, slowdown > 1)
        is_paired = is_together and verdict.metric != _SPEEDUP  # then the machine met both sides alike
        causes, leads = _find_causes(ledger, verdict, slowdown, is_paired)
        functions = _blamed([lead for c in causes for lead in leads if c.text.startswith(lead.text)], ledger.graphs)
        is_noise = not (causes or is_paired) and math.log(ledger.yardstick) / math.log(slowdown) > 0.5
    if not is_noise:
        causes += _packages(verdict, base.first, head.first)
    machine = list(_machine(base.run, head.run))
    causes = [*machine, *causes] if verdict.doubt is Doubt.NOT_COMPARABLE else [*causes, *machine]
    return causes, _note(verdict, causes, {"base": base, "head": head}, is_noise), functions


def _slowdown_in_profile(verdict: Verdict, ledger: Ledger) -> float | None:
    """Where a busy machine blurred the timing, the profile's quickest calls may still show a clear change."""
    slowdown = 1 + ledger.extra(*ledger.parts) / (ledger.base_seconds or math.inf)
    low, high = sorted(as_slowdown(end, verdict) for end in verdict.interval) if verdict.interval else (0, math.inf)
    is_possible = min(slowdown, high) > _LEAST_BY_PROFILE or 0 < max(slowdown, low) < 1 / _LEAST_BY_PROFILE
    return slowdown if is_possible and slowdown > 0 else None


def leads_in_the_work(ledger: Ledger) -> list[Lead]:
    """What is done differently, as against what only takes another time."""
    return [lead for finder in _FINDERS for lead in finder(ledger)]


def _find_causes(ledger: Ledger, verdict: Verdict, slowdown: float, is_paired: bool) -> tuple[list[Cause], list[Lead]]:
    is_proved = is_paired and verdict.verdict in CHANGED
    # The less the timing proves, the further an operator and a Python function must stand out from the rest.
    if is_proved:
        factors = 1.2, 1.3
    elif verdict.verdict in CHANGED:
        factors = 1.4 if verdict.packages else 4.0, 1.5
    else:
        factors = 2.0 if verdict.packages else math.inf, 2.0
    unprofiled_seconds = (verdict.base or 0) * (units.factor(verdict.unit, "s") or 0)
    call_seconds = min(ledger.base_seconds, unprofiled_seconds or math.inf)
    changed_work = leads_in_the_work(ledger)
    on_the_gpu = [*gpu.slower_kernels(ledger, factors[0]), *gpu.idle_time(ledger, factors[1])]
    leads = [*changed_work, *on_the_gpu, *slower.slower_parts(ledger, *factors, call_seconds)]
    measured = call_seconds * abs(slowdown - 1)
    causes = ledger.ranked(leads, measured)
    if any(cause.share for cause in causes):
        return causes, leads
    # What adds much to the call is worth a word, even if something unseen added far more.
    leads = [replace(lead, is_fact=True) if (lead.seconds or 0) > _LARGE * call_seconds else lead for lead in leads]
    if not is_proved:
        return ledger.ranked(leads, measured), leads
    # On a crowded machine the profiler's times can say nothing. That other work is done is still a fact.
    causes = ledger.ranked([*leads, *slower.whole_call(ledger)], measured)
    return causes or [lead.without_share() for lead in changed_work[:1]], leads


def _blamed(leads: Sequence[Lead], graphs: Graphs) -> list[BlamedFunction]:
    found: dict[str, BlamedFunction] = {}
    of_packages = {key for key, function in graphs.functions.items() if function.origin is Origin.PACKAGE}
    for lead in leads:
        keys = [key for key in lead.functions if key in of_packages]
        for key in keys[:_MOST_FUNCTIONS]:
            found.setdefault(key, BlamedFunction(name=name_of(key), file=file_of(key), diff=graphs.diff(key, keys)))
    return list(found.values())


def _note(verdict: Verdict, causes: Sequence[Cause], sides: dict[str, Witness], is_noise: bool) -> str:
    if lacking := [name for name, side in sides.items() if not side.evidence]:
        return (
            f"There is no evidence from the {' or the '.join(lacking)}. Only `function` and the built-in workloads "
            "record it, unless the setting `evidence` is false."
        )
    if not is_of_speed(verdict):
        return f"The evidence is about the time of a call, and says nothing of {verdict.metric}."
    for name, side in sides.items():
        if all(PROFILE in evidence.lacks for evidence in side.evidence):
            return f"The {name} could not be profiled: {side.first.lacks[PROFILE]}."
    if verdict.verdict not in CHANGED:
        if causes:
            return f"The profile shows this, but the timing does not prove a change: {verdict.reason}."
        return "The timing does not prove a change, and nothing in the evidence would account for one."
    if is_noise:
        return "Nothing in the case explains it: a fixed piece of work moved too, so it is likely the machine's noise."
    if any(cause.share for cause in causes):
        return ""
    if any(cause.kind is not CauseKind.PACKAGE for cause in causes):
        return "This differs, but the profile does not show how much of the change it accounts for."
    return "Nothing in the evidence explains the change: no operator or function stands out from the rest."


def _machine(*runs: Run) -> Iterator[Cause]:
    machines = (run.machine for run in runs)
    facts = ({"GPU": m.gpu_models, "CPU": m.cpu, "driver": m.driver, "clock policy": m.clock_policy} for m in machines)
    for name, (then, now) in differing(*facts).items():
        if then and now:
            yield Cause(CauseKind.MACHINE, name, f"the {name} is {now} instead of {then}")


def _packages(verdict: Verdict, base: Evidence, head: Evidence) -> Iterator[Cause]:
    """For a proved change: the packages whose versions differ, with torch's libraries after the first.

    For a time, only those that the call runs are named, where the evidence knows that.
    """
    if not verdict.packages or verdict.verdict not in (*CHANGED, Outcome.CHANGED):
        return

    def rank(name: str) -> tuple[bool, bool]:
        return None in verdict.packages[name], verdict.exact and not name.endswith("triton")

    every = used = sorted(verdict.packages, key=rank)
    if is_of_speed(verdict) and base.packages is not None and head.packages is not None:
        used = [name for name in every if _runs(name, base, head)]
    libraries = differing(base.libraries, head.libraries)
    versions = {**libraries, **verdict.packages}
    names = dict.fromkeys([*used[:1], *(name for name in libraries if _runs(name, base, head)), *used])
    said = [f"{name} {' -> '.join(version or 'absent' for version in versions[name])}" for name in names]
    texts = [f"the versions differ: {listed(said, _MOST_PACKAGES)}"] if said else []
    if unused := len(every) - len(used):
        texts.append(f"{counted(unused, 'package')} that the call does not run {'differ' if unused > 1 else 'differs'}")
    yield Cause(CauseKind.PACKAGE, (used or every)[0], "; ".join(texts))


def _runs(name: str, *sides: Evidence) -> bool:
    """Whether the call runs a package, or a library that torch is built with."""
    if name == "torch" or any(name in (side.packages or ()) for side in sides):
        return True
    if name.endswith("triton") or name.startswith(("nvidia-", "CUDA")):
        return any(side.device != "cpu" for side in sides)
    ran = [f"{row.library} {row.name}" for side in sides for row in side.symbols]
    ran += [" ".join([row.name, *row.kernels]) for side in sides for row in side.operators or ()]
    return any(map(re.compile(_SIGNS.get(name) or rf"^{re.escape(name)} ").search, ran))
