"""Verdicts on two runs: from their pairs where they have them, else allowing for the noise between processes."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from nightbench.base.errors import BadInput
from nightbench.base.words import figure, listed
from nightbench.judge.baseline import OF_THE_BUILD
from nightbench.judge.outputs.sides import judge_in_pairs, judge_stored, without_gains
from nightbench.judge.pairs import Need, Noise, Pairs, Process
from nightbench.model import units
from nightbench.model.digest import LARGEST_VALUE
from nightbench.model.metrics import COMPILE_TIME, OF_COMPILING, OUTPUT, comes_and_goes, is_chosen
from nightbench.model.run import NO_OUTPUT, CaseRecord, Metric, Output, Run, Status
from nightbench.model.series import SeriesKey, Setting
from nightbench.model.verdict import Doubt, Finding, Outcome, Verdict, any_matches, differing_packages
from nightbench.stats.comparison import MUCH_WORSE, error_shares, judge_runs

# A case's key and a metric give the series' noise between runs, and from how many runs it is known.
NoiseOf = Callable[[str, str], tuple[float, int]]
# A case's key gives the outputs of the base's earlier runs, as far back as they count as the same.
EarlierOutputs = Callable[[str], list[Output]]
_MOST_COLD_PAIRS = 6
_NO_MEASUREMENT = "value is 0 or less, or absurdly large, and so no measurement"


class Circumstance(StrEnum):
    """What may differ between two sides beside their code."""

    DEVICE = "the device"
    BUILD = "torch's build"
    HARDWARE = "the hardware"
    ACCELERATOR = "the accelerator"
    THREADS = "the number of threads"
    CPU_CAPABILITY = "the CPU's capability"
    PYTHON = "Python"
    CONDITIONS = "the choice of conditions"
    WORKLOAD = "the workload's version"


class Judged(NamedTuple):
    verdict: Verdict
    pairs: tuple[Pairs, Finding] | None = None  # where more of them could change the verdict
    need: Need | None = None


def entries_of(run: Run) -> list[CaseRecord]:
    """What a failed process wrote is no measurement, so its parts have failed with it."""

    def as_its_whole(entry: CaseRecord) -> CaseRecord:
        whole = run.cases[entry.part_of] if entry.part_of is not None else entry
        if entry.status is Status.OK and whole.status.has_failed:
            return entry.model_copy(update={"status": whole.status, "error": whole.error})
        return entry

    return list(map(as_its_whole, run.cases))


@dataclass
class Judge:
    base: Run
    head: Run
    min_change: float
    noise_of: NoiseOf | None = None
    metrics: Sequence[str] = ()  # globs of those to judge; none for all
    earlier_outputs: EarlierOutputs = lambda key: []

    def __post_init__(self) -> None:
        good = [entry for run in (self.base, self.head) for entry in entries_of(run) if entry.status is Status.OK]
        self._cases = len({entry.key for entry in good}) or 1  # they share the error rate
        self._names = sorted({name for entry in good for name, m in entry.metrics.items() if m.better})
        self._names += [OUTPUT] if any(entry.output and entry.output.digest != NO_OUTPUT for entry in good) else []
        self._names += (
            [COMPILE_TIME] if any(map(comes_and_goes, self._names)) and COMPILE_TIME not in self._names else []
        )
        self._together = self.base.group == self.head.group
        # Whoever measures two sides together has chosen how they differ, so only stored runs must agree in more.
        self._must_agree = {Circumstance.HARDWARE, Circumstance.WORKLOAD}
        if not self._together:
            self._must_agree |= {Circumstance.ACCELERATOR, Circumstance.THREADS, Circumstance.CONDITIONS}
            self._must_agree.add(Circumstance.CPU_CAPABILITY)
            old, new = ((run.environment.name, run.interpreter_places()) for run in (self.base, self.head))
            if old == new:  # between two environments, the Python is often the question
                self._must_agree.add(Circumstance.PYTHON)

    def require_metrics(self) -> None:
        for glob in self.metrics:
            if self._names and not any_matches(self._names, [glob]):
                raise BadInput(f"--metric {glob} matches none of the metrics that are judged: {', '.join(self._names)}")

    def verdicts(self, hides_gains: bool = True) -> list[Verdict]:
        """With advice. Foreseeing the pairs that are still needed takes too long to be done after each one."""
        self.require_metrics()
        found: list[Verdict] = []
        for case in self.entries(entries_of(self.base), entries_of(self.head)):
            own = [self._advised(verdict, *paired) if paired else verdict for verdict, paired, _ in case]
            found += filter(self._is_shown, without_gains(own) if hides_gains else own)
        return found

    def is_named(self, verdict: Verdict) -> bool:
        """By --metric."""
        return any_matches([verdict.metric or ""], self.metrics)

    def _is_shown(self, verdict: Verdict) -> bool:
        """A relative of a metric that is named shows only with bad news."""
        if not (self.metrics and verdict.metric) or self.is_named(verdict):
            return True
        return not verdict.is_of_output and (verdict.verdict.is_bad or verdict.doubt is Doubt.LOOKS_MUCH_WORSE)

    def _advised(self, verdict: Verdict, pairs: Pairs, finding: Finding) -> Verdict:
        if pairs.noise is Noise.OF_COMPILING and not (self.is_named(verdict) or pairs.may_have_changed(finding)):
            return verdict
        verdict = _with_advice(verdict, finding, pairs.min_change, pairs.remedy)
        is_large = pairs.suspicion >= MUCH_WORSE
        return replace(verdict, doubt=Doubt.LOOKS_MUCH_WORSE) if verdict.advice and is_large else verdict

    def entries(self, base: list[CaseRecord], head: list[CaseRecord]) -> Iterator[list[Judged]]:
        """Each case's metrics, the main one first."""
        by_case: dict[str, tuple[list[CaseRecord], list[CaseRecord]]] = {}
        for side, entries in enumerate((base, head)):
            for entry in entries:
                by_case.setdefault(entry.key, ([], []))[side].append(entry)
        return (list(self._case(*sides)) for sides in by_case.values())

    def _verdict(self, entries: list[CaseRecord], metric: str | None, word: Outcome, reason: str = "") -> Verdict:
        case, key = entries[-1], SeriesKey.of(Setting.of(self.head, entries[-1]), entries[-1])
        series = key.name(str(key.setting), metric)
        packages = differing_packages(self.base.environment.packages, self.head.environment.packages)
        flags = {name: text for entry in entries for name, text in entry.flags.items()}
        return Verdict(series, case.suite, case.name, metric, word, reason, packages=packages, flags=flags)

    def _case(self, base: list[CaseRecord], head: list[CaseRecord]) -> Iterator[Judged]:
        good = [[entry for entry in side if entry.status is Status.OK] for side in (base, head)]
        broken = [next((entry for entry in side if entry.status.has_failed), None) for side in (base, head)]
        if broken[1]:
            error = (broken[1].error or "")[:200].partition("\n")[0]
            how, doubt = ("both sides fail", Doubt.NO_BASE) if broken[0] else (broken[1].status, None)
            yield Judged(
                replace(self._verdict(head, None, Outcome.FAILED, f"{how}: {error}"), doubt=doubt, error=error)
            )
        elif good[0] and not good[1]:
            reason = f"on the head it is {head[0].status}" if head else "the head lacks this case"
            if head and head[0].error:
                reason += f": {head[0].error}"
            yield Judged(self._verdict(base, None, Outcome.MISSING, reason))
        elif good[1] and not good[0]:
            reason, said = f"on the base it is {base[0].status if base else 'absent'}", base[0].error if base else None
            verdict = self._verdict(head, None, Outcome.INCONCLUSIVE)
            if said:
                reason += f": {said[:300].splitlines()[0]}"
            yield Judged(replace(verdict, error=said if broken[0] else None).held_back(reason, Doubt.NO_BASE))
        elif good[1]:
            paired = [[entry for entry in side if entry.pair is not None] for side in good]
            yield from self._metrics(*(paired if all(paired) else good))
            yield from self._output(*good)

    def _output(self, base: list[CaseRecord], head: list[CaseRecord]) -> Iterator[Judged]:
        """It is judged even where --metric leaves it out, as no gain counts beside a changed output."""
        old, new = ([entry.output for entry in side if entry.output] for side in (base, head))
        if not new or all(output.digest == NO_OUTPUT for output in (*old, *new)):
            return
        blank = self._verdict([base[-1], head[-1]], OUTPUT, Outcome.INCONCLUSIVE)
        before, after = _circumstances(self.base, base[-1]), _circumstances(self.head, head[-1])
        # Each kind of device draws other numbers from one seed, and so do two models of GPU.
        keys = [Circumstance.DEVICE, Circumstance.ACCELERATOR, Circumstance.WORKLOAD]
        if all(output.digest == NO_OUTPUT for output in old):
            yield Judged(blank.held_back("the base has no output to compare", Doubt.NO_BASE))
        elif key := next((key for key in keys if before[key] and after[key] and before[key] != after[key]), None):
            yield Judged(
                blank.held_back(f"not comparable: {key} is {before[key]} against {after[key]}", Doubt.NOT_COMPARABLE)
            )
        elif self._together:
            verdict, need = judge_in_pairs(blank, old, new)
            yield Judged(verdict, need=need)
        else:
            bases = [*self.earlier_outputs(head[-1].key), *old]
            yield Judged(judge_stored(blank, bases, new[0], _is_same_build(self.base, self.head)))

    def _metrics(self, base: list[CaseRecord], head: list[CaseRecord]) -> Iterator[Judged]:
        metrics: dict[str, Metric] = {}
        for entry in (*head, *base):
            metrics |= {name: metric for name, metric in entry.metrics.items() if name not in metrics}
        chosen = [name for name, metric in metrics.items() if metric.better and is_chosen(name, self.metrics)]
        steady = [name for name in chosen if not comes_and_goes(name)]
        if steady != chosen and COMPILE_TIME not in metrics and is_chosen(COMPILE_TIME, self.metrics):
            chosen.insert(len(steady), COMPILE_TIME)
        # All times of compiling count from the start, so that no share of the error rate changes on the way.
        count = len(steady) if steady == chosen else len(steady) + len(OF_COMPILING)
        for name, share in zip(chosen, error_shares(self._cases, count or 1), strict=False):
            old, new = _measured(base, head, name), _measured(head, base, name)
            on_base, on_head = (any(name in entry.metrics for entry in side) for side in (base, head))
            if old and new:
                yield self._metric(self._verdict([*base, *head], name, Outcome.INCONCLUSIVE), name, old, new, share)
            elif name == COMPILE_TIME:
                yield self._without_cold_pairs(base, head)
            elif old and on_head:
                yield Judged(self._verdict(head, name, Outcome.MISSING, f"the head's {_NO_MEASUREMENT}"))
            elif old and not comes_and_goes(name):
                yield Judged(self._verdict(base, name, Outcome.MISSING, "the head lacks this metric"))
            elif on_base and on_head:
                verdict = self._verdict(base, name, Outcome.INCONCLUSIVE)
                yield Judged(verdict.held_back(f"not comparable: the base's {_NO_MEASUREMENT}", Doubt.NOT_COMPARABLE))

    def _without_cold_pairs(self, base: list[CaseRecord], head: list[CaseRecord]) -> Judged:
        blank, sides = (
            self._verdict([base[-1], head[-1]], COMPILE_TIME, Outcome.INCONCLUSIVE),
            {"base": base, "head": head},
        )
        compiling = [name for name, side in sides.items() if any(any(map(comes_and_goes, e.metrics)) for e in side)]
        values = [
            next((e.metrics[COMPILE_TIME].median for e in side if COMPILE_TIME in e.metrics), None)
            for side in (base, head)
        ]
        blank = replace(blank, unit="s", better="lower", base=values[0], head=values[1])
        if len(compiling) < 2:
            return Judged(blank.held_back(f"only the {compiling[0]} compiles", Doubt.NO_BASE))
        verdict = blank.held_back("the two were not both compiled with empty caches", Doubt.NO_BASE)
        return Judged(verdict, need=None if any("cold" in entry.details for entry in head) else Need.COLD_PAIR)

    def _metric(self, verdict: Verdict, name: str, old: list[CaseRecord], new: list[CaseRecord], rate: float) -> Judged:
        """`rate` is this metric's share of the error rate."""
        about, old_unit = new[-1].metrics[name], old[-1].metrics[name].unit
        better, min_change = str(about.better), about.min_change or self.min_change
        processes = [[Process.of(entry, name, about.unit) for entry in side] for side in (old, new)]
        base, head = (statistics.median(statistics.median(each.samples) for each in side) for side in processes)
        verdict = replace(verdict, unit=about.unit, better=better, base=base, head=head)
        before, after = _circumstances(self.base, old[-1]), _circumstances(self.head, new[-1])
        unlike = [key for key in before if before[key] and after[key] and before[key] != after[key]]
        said = [f"{key} is {before[key]} against {after[key]}" for key in unlike]
        if not (converts := units.factor(old_unit, about.unit)):
            said.append(f"the unit is {old_unit or 'unknown'} against {about.unit or 'unknown'}, which do not convert")
        if is_other_basis := about.basis != old[-1].metrics[name].basis:
            said.append(f"{name} is measured in another way on each side")
        if self._must_agree.intersection(unlike) or not converts or is_other_basis:
            return Judged(verdict.held_back(f"not comparable: {'; '.join(said)}", Doubt.NOT_COMPARABLE))
        if (
            pairs := Pairs.of(processes, better, rate, min_change, Noise.of(name, about.unit))
            if self._together
            else None
        ):
            finding = pairs.finding()
            verdict = replace(verdict, base=pairs.levels[0], head=pairs.levels[1]).found(finding, min(base, head) > 0)
        else:
            noise = self.noise_of(new[-1].key, name) if self.noise_of else (0.0, 0)
            finding = judge_runs(
                [[each.samples for each in side] for side in processes], better, noise, rate, min_change
            )
            verdict = self._doubted(verdict.found(finding, min(base, head) > 0), old, new)
            if not self._together:
                verdict = _with_advice(verdict, finding, min_change, lambda: "measuring both in pairs (--suite)")
        if name == "time" and (remark := _on_first_calls(old, new)):
            said.append(remark)
        if differing := _differing_benchmark(old[-1], new[-1]):
            said.append(f"the benchmark itself differs: {listed(differing, 3)}")
        verdict = replace(verdict, reason="; ".join([verdict.reason, *said]), benchmark_differs=differing)
        if (lacking := verdict.flags.get("first-call")) and verdict.verdict is not Outcome.REGRESSED:
            return Judged(verdict.held_back(lacking, Doubt.NO_WORK))
        if pairs and name == COMPILE_TIME and "cold" in new[-1].details and not self.is_named(verdict):
            is_open = verdict.verdict is Outcome.INCONCLUSIVE and len(pairs.differences) < _MOST_COLD_PAIRS
            verdict = replace(verdict, reason=f"{verdict.reason}, with empty caches")
            return Judged(
                verdict, (pairs, finding), Need.COLD_PAIR if is_open and pairs.may_have_changed(finding) else None
            )
        return Judged(verdict, (pairs, finding) if pairs else None)

    def _doubted(self, verdict: Verdict, old: list[CaseRecord], new: list[CaseRecord]) -> Verdict:
        """Without pairs, the noise did not meet both sides alike."""
        if self._together and self.base.variant != self.head.variant:
            reason = "no pairs were measured, and the first pass ran on cold caches"
            return replace(verdict, interval=None).held_back(reason)
        slower = {Outcome.REGRESSED: new, Outcome.IMPROVED: old}.get(verdict.verdict)
        if slower and all(entry.flags.keys() - OF_THE_BUILD for entry in slower):
            reason = f"it looks {verdict.verdict}, but the slower side was flagged ({', '.join(verdict.flags)})"
            return verdict.held_back(reason, Doubt.FLAGGED)
        return verdict


def _on_first_calls(*sides: list[CaseRecord]) -> str | None:
    """A result that the project caches leaves the later calls nothing to do, and only the first shows a change."""
    base, head = (min(entry.long_first_call or 0.0 for entry in side) for side in sides)
    if head > 2 * base:
        return f"the first call, which its time leaves out, takes {figure(head)} ms on the head" + (
            f" and {figure(base)} ms on the base" if base else ""
        )
    return None


def _is_same_build(*runs: Run) -> bool:
    """Whether nothing that is known tells their code, packages and variables apart."""
    base, head = (
        (
            run.source.sha,
            run.source.untracked,
            run.environment.packages,
            run.request.variables,
            run.request.python,
            run.request.definitions,
        )
        for run in runs
    )
    return base == head and all(run.source.sha and not run.source.dirty for run in runs)


def entries_for(name: str, side: Sequence[CaseRecord]) -> list[CaseRecord]:
    """A cold pair serves only the compile time. In any other, what the caches held decides that."""
    cold, warm = ([entry for entry in side if ("cold" in entry.details) is wanted] for wanted in (True, False))
    if name != COMPILE_TIME:
        return warm or cold
    return cold or [e for e in warm if e.pair is None or not e.details.get("compile_phases", {}).get("inductor")]


def _differing_benchmark(base: CaseRecord, head: CaseRecord) -> list[str]:
    if not (base.code and head.code):
        return []
    return sorted({name for name, _ in base.code.benchmark.items() ^ head.code.benchmark.items()})


def _measured(side: list[CaseRecord], other: list[CaseRecord], name: str) -> list[CaseRecord]:
    """The entries with a real value. Nothing takes no time, and a script writes 0 or -1 where it has failed."""
    theirs = [sample for entry in other if name in entry.metrics for sample in entry.metrics[name].samples]

    def is_measured(metric: Metric) -> bool:
        if not all(abs(sample) < LARGEST_VALUE for sample in metric.samples):
            return False
        value = metric.median
        is_code = value < 0 and (units.is_size(metric.unit) or (value % 1 == 0 and min(theirs, default=0) > 0))
        return value > 0 or not (is_code or units.measures_time(name, metric.unit) or units.is_rate(metric.unit))

    return [
        e for e in entries_for(name, side) if (metric := e.metrics.get(name)) and metric.samples and is_measured(metric)
    ]


def _circumstances(run: Run, case: CaseRecord) -> dict[Circumstance, object]:
    """None where it is unknown, or does not bear on the case."""
    build = None
    if torch := run.environment.torch:
        local = torch.version.partition("+")[2]
        build = local if local.startswith(("rocm", "xpu")) else "CPU"
    return {
        Circumstance.DEVICE: case.device and case.device.upper(),
        Circumstance.BUILD: f"CUDA {torch.cuda}" if torch and torch.cuda else build,
        Circumstance.HARDWARE: run.hardware(case) or "unknown",
        Circumstance.ACCELERATOR: run.accelerator if case.device != "cpu" else None,
        Circumstance.THREADS: run.threads(case) if case.device == "cpu" else None,
        Circumstance.CPU_CAPABILITY: run.cpu_capability if case.device == "cpu" else None,
        Circumstance.PYTHON: run.environment.minor_python,
        Circumstance.CONDITIONS: run.conditions_label(case) or "the default",
        Circumstance.WORKLOAD: case.workload_version,
    }


def _with_advice(verdict: Verdict, finding: Finding, min_change: float, remedy: Callable[[], str]) -> Verdict:
    """An undecided verdict that looks worse must not pass in silence."""
    if finding.verdict is not Outcome.INCONCLUSIVE or (finding.change or 0.0) < math.log1p(min_change):
        return verdict
    size = f"{math.expm1(verdict.severity):.0%} " if verdict.ratio else ""
    advice = f"looks {size}worse, and {remedy()} would settle it"
    return replace(verdict.held_back(f"{advice}: {verdict.reason}", Doubt.LOOKS_WORSE), advice=advice)
