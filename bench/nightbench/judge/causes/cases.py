"""One case's explanation: its verdict says whether it changed, and its evidence and its runs say why."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nightbench.history.evidence import Evidence
from nightbench.judge.causes import compiler, operators, settings
from nightbench.judge.causes.operators import Bar, outstanding, whole_call
from nightbench.judge.causes.parts import Lead, Ledger, counted, differing, same_code
from nightbench.model import units
from nightbench.model.run import Run, comes_and_goes
from nightbench.model.verdict import Cause, Doubt, Outcome, Verdict

CHANGED = ("regressed", "improved")
# An undecided verdict is explained too, from this ratio on, since a new operator is no noise whatever the timing is.
_LEAST_UNDECIDED, _LEAST_BY_PROFILE = 1.05, 1.15
_OF_OTHER_CALLS = ("eager time", "baseline time")
_SPEEDUP = "speedup"  # it also moves with its baseline, of which there is no evidence
_MOST_PACKAGES = 4


@dataclass(frozen=True)
class Witness:
    """One side of a case."""

    run: Run
    evidence: Sequence[Evidence]  # of each process that gave some


@dataclass(frozen=True)
class Explanation:
    verdict: Verdict
    ratio: float | None
    causes: Sequence[Cause] = ()
    note: str = ""
    same_code: bool | None = None  # none unless both sides generated code

    def as_json(self) -> dict[str, Any]:
        own = ("suite", "case", "metric", "verdict", "base", "head", "unit", "interval")
        return {name: getattr(self.verdict, name) for name in own} | {
            "ratio": self.ratio,
            "causes": [dataclasses.asdict(cause) for cause in self.causes],
            "same_code": self.same_code,
            "note": self.note,
        }


def is_of_speed(verdict: Verdict) -> bool:
    """Whether the metric times the call that the evidence is about."""
    if not verdict.metric or comes_and_goes(verdict.metric) or verdict.metric in _OF_OTHER_CALLS:
        return False
    return verdict.metric == _SPEEDUP or units.is_time(verdict.unit) or units.is_rate(verdict.unit)


def main_verdict(verdicts: Sequence[Verdict]) -> Verdict:
    """Of one case's verdicts, the one to explain."""
    candidates = sorted(filter(is_of_speed, verdicts), key=lambda verdict: verdict.metric == _SPEEDUP) or verdicts
    return next((verdict for verdict in candidates if verdict.verdict is Outcome.REGRESSED), candidates[0])


def explain_case(verdict: Verdict, base: Witness, head: Witness) -> Explanation:
    ratio = verdict.ratio or (verdict.head / verdict.base if verdict.base and verdict.head else None)
    has_evidence = bool(base.evidence and head.evidence)
    found = Explanation(
        verdict, ratio, same_code=same_code(base.evidence[0], head.evidence[0]) if has_evidence else None
    )
    if not ratio or ratio < 0 or verdict.verdict not in (*CHANGED, "inconclusive"):
        return dataclasses.replace(
            found, note="It did not change." if verdict.verdict is Outcome.SAME else f"{verdict.reason}."
        )
    is_shown, machine = verdict.verdict in CHANGED, list(_machine(base.run, head.run))
    is_traceable = has_evidence and is_of_speed(verdict)
    slowdown = _as_slowdown(ratio, verdict)
    is_paired = base.run.group == head.run.group
    if is_traceable and not (is_shown or is_paired):
        slowdown = _by_profile(verdict, base, head) or slowdown
    if not is_shown and abs(math.log(slowdown)) < math.log(_LEAST_UNDECIDED):
        return dataclasses.replace(found, note="The timing shows no change.")
    difference = Difference(
        slowdown=slowdown,
        is_shown=is_shown,
        is_paired=is_paired and verdict.metric != _SPEEDUP,
        has_other_packages=bool(verdict.packages),
        base_seconds=(verdict.base or 0) * (units.factor(verdict.unit, "s") or 0) or math.inf,
    )
    causes = find_causes(base.evidence, head.evidence, difference) if is_traceable else []
    is_machine = is_traceable and not causes and _is_all_slower(base, head, difference)
    if is_shown and not is_machine:
        causes += _packages(verdict, base, head)
    causes = [*machine, *causes] if verdict.doubt is Doubt.NOT_COMPARABLE else [*causes, *machine]
    return dataclasses.replace(found, causes=causes, note=_note(verdict, causes, base, head, is_machine))


def _as_slowdown(ratio: float, verdict: Verdict) -> float:
    return 1 / ratio if verdict.better == "higher" else ratio


def _by_profile(verdict: Verdict, base: Witness, head: Witness) -> float | None:
    """Where a busy machine blurred the timing, the profile's quickest calls may still show a clear change."""
    ledger = Ledger(base.evidence, head.evidence, 1)
    if not ledger.base_seconds:
        return None
    slowdown = 1 + ledger.seconds_of(ledger.parts) / ledger.base_seconds
    low, high = sorted(_as_slowdown(end, verdict) for end in verdict.interval) if verdict.interval else (0, math.inf)
    is_possible = min(slowdown, high) > _LEAST_BY_PROFILE or 0 < max(slowdown, low) < 1 / _LEAST_BY_PROFILE
    return slowdown if is_possible and slowdown > 0 else None


def _is_all_slower(base: Witness, head: Witness, difference: "Difference") -> bool:
    """Or faster. In pairs, the machine meets both sides alike."""
    yardstick = Ledger(base.evidence, head.evidence, 1).yardstick
    return not difference.is_paired and math.log(yardstick) / math.log(difference.slowdown) > 0.5


def _note(verdict: Verdict, causes: Sequence[Cause], base: Witness, head: Witness, is_machine: bool) -> str:
    if lacking := [name for name, side in (("base", base), ("head", head)) if not side.evidence]:
        return (
            f"There is no evidence from the {' or the '.join(lacking)}. Only `function` and the built-in workloads "
            "record it, unless the setting `evidence` is false."
        )
    if not is_of_speed(verdict):
        return f"The evidence is about the time of a call, and says nothing of {verdict.metric}."
    for name, side in (("base", base), ("head", head)):
        if all(why := [evidence.get("lacks", {}).get("the profile") for evidence in side.evidence]):
            return f"The {name} could not be profiled: {why[0]}."
    if verdict.verdict not in CHANGED:
        if causes:
            return f"The profile shows this, but the timing does not prove a change: {verdict.reason}."
        return "The timing does not prove a change, and nothing in the evidence would account for one."
    if is_machine:
        return "Nothing in the case explains it: a fixed piece of work moved too, so it is likely the machine's noise."
    if not any(cause.share for cause in causes):
        if any(cause.kind != "package" for cause in causes):
            return "This differs, but the profile does not show how much of the change it accounts for."
        return "Nothing in the evidence explains the change: no operator or function stands out from the rest."
    return ""


def _machine(base: Run, head: Run) -> Iterator[Cause]:
    def facts(run: Run) -> dict[str, Any]:
        machine = run.machine
        gpus = ", ".join(gpu.name for gpu in machine.gpus or ())
        found = {"GPU": gpus, "CPU": machine.cpu, "driver": machine.driver}
        return {name: value for name, value in (found | {"clock policy": machine.clock_policy}).items() if value}

    for name, (then, now) in differing(facts(base), facts(head)).items():
        yield Cause("machine", name, f"the {name} is {now} instead of {then}")


def _packages(verdict: Verdict, base: Witness, head: Witness) -> list[Cause]:
    if not verdict.packages:
        return []
    changed = dict(sorted(verdict.packages.items(), key=lambda item: None in item[1]))
    if base.evidence and head.evidence:
        libraries = differing(*(side.evidence[0].get("libraries", {}) for side in (base, head)))
        changed = dict([*changed.items()][:1]) | {name: list(both) for name, both in libraries.items()} | changed
    said = [f"{name} {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in changed.items()]
    more = f", and {len(said) - _MOST_PACKAGES} more" * (len(said) > _MOST_PACKAGES)
    return [Cause("package", next(iter(changed)), f"the versions differ: {', '.join(said[:_MOST_PACKAGES])}{more}")]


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
