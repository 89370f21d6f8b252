"""Verdicts on two runs: from their pairs where they have them, else allowing for the noise between processes."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from nightbench.base.errors import BadInput
from nightbench.base.words import figure, listed
from nightbench.judge.baseline import OF_THE_BUILD
from nightbench.judge.circumstances import OF_OUTPUTS, is_same_build, must_agree, unlike
from nightbench.judge.cold_pairs import entries_for, with_cold_pairs, without_cold_pairs
from nightbench.judge.outputs.sides import beside_work, judge_in_pairs, judge_stored, without_gains
from nightbench.judge.pairs import Judged, Noise, Pairs, Process
from nightbench.model import units
from nightbench.model.digest import LARGEST_VALUE
from nightbench.model.metrics import COMPILE_TIME, OF_COMPILING, OUTPUT, comes_and_goes, is_chosen
from nightbench.model.run import NO_OUTPUT, CaseRecord, Metric, Output, Run, Status
from nightbench.model.series import SeriesKey, Setting
from nightbench.model.verdict import Doubt, Finding, Outcome, Verdict, any_matches, differing_packages, percent
from nightbench.stats.comparison import ERROR_RATE, MUCH_WORSE, error_shares, judge_exact, judge_runs

# A case's key and a metric give the series' noise between runs, and from how many runs it is known.
NoiseOf = Callable[[str, str], tuple[float, int]]
# A case's key gives the outputs of the base's earlier runs, as far back as they count as the same.
EarlierOutputs = Callable[[str], list[Output]]
_NO_MEASUREMENT = "value is 0 or less, or absurdly large, and so no measurement"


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
        names = {name for entry in good for name, metric in entry.metrics.items() if metric.better}
        names |= {COMPILE_TIME for name in names if comes_and_goes(name)}
        names |= {OUTPUT for entry in good if entry.output and entry.output.digest != NO_OUTPUT}
        self._names = sorted(names)
        self._together = self.base.group == self.head.group
        self._must_agree = must_agree(self.base, self.head)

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
        if pairs.noise is Noise.OF_COMPILING and not (self.is_named(verdict) or pairs.suspicion >= MUCH_WORSE):
            return verdict
        verdict = _with_advice(verdict, finding, pairs.min_change, pairs.remedy)
        return replace(verdict, doubt=Doubt.LOOKS_MUCH_WORSE) if verdict.advice and pairs.looks_much_worse else verdict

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
            figures, outputs = self._figures(*(paired if all(paired) else good)), list(self._output(*good))
            of_work = (
                outputs[0].verdict if outputs and any(e.output and e.output.is_only_work for e in good[1]) else None
            )
            for judged in figures:
                verdict = beside_work(judged.verdict, of_work) if of_work else judged.verdict
                yield judged if verdict is judged.verdict else Judged(verdict)
            yield from outputs

    def _output(self, base: list[CaseRecord], head: list[CaseRecord]) -> Iterator[Judged]:
        """It is judged even where --metric leaves it out, as no gain counts beside a changed output."""
        old, new = ([entry.output for entry in side if entry.output] for side in (base, head))
        if not new or all(output.digest == NO_OUTPUT for output in (*old, *new)):
            return
        blank = self._verdict([base[-1], head[-1]], OUTPUT, Outcome.INCONCLUSIVE)
        differing = unlike(self.base, base[-1], self.head, head[-1])
        if all(output.digest == NO_OUTPUT for output in old):
            yield Judged(blank.held_back("the base has no output to compare", Doubt.NO_BASE))
        elif text := next(filter(None, map(differing.get, OF_OUTPUTS)), None):
            yield Judged(blank.held_back(f"not comparable: {text}", Doubt.NOT_COMPARABLE))
        elif self._together:
            yield judge_in_pairs(blank, old, new)
        else:
            bases = [*self.earlier_outputs(head[-1].key), *old]
            yield Judged(judge_stored(blank, bases, new[0], is_same_build(self.base, self.head)))

    def _figures(self, base: list[CaseRecord], head: list[CaseRecord]) -> list[Judged]:
        """Once one shows that two servers differ, the others can raise no false alarm, and need no further starts."""
        found = list(self._metrics(base, head))
        if head[-1].server_start is not None and any(each.verdict.verdict is Outcome.REGRESSED for each in found):
            return list(self._metrics(base, head, whole_rate=True))
        return found

    def _metrics(self, base: list[CaseRecord], head: list[CaseRecord], whole_rate: bool = False) -> Iterator[Judged]:
        metrics: dict[str, Metric] = {}
        for entry in (*head, *base):
            metrics |= {name: metric for name, metric in entry.metrics.items() if name not in metrics}
        chosen = [name for name, metric in metrics.items() if metric.better and is_chosen(name, self.metrics)]
        steady = [name for name in chosen if not comes_and_goes(name)]
        if steady != chosen and COMPILE_TIME not in metrics and is_chosen(COMPILE_TIME, self.metrics):
            chosen.insert(len(steady), COMPILE_TIME)
        # All times of compiling count from the start, so that no share of the error rate changes on the way.
        count = len(steady) if steady == chosen else len(steady) + len(OF_COMPILING)
        shares = [ERROR_RATE] * count if whole_rate else error_shares(self._cases, count or 1)
        for name, share in zip(chosen, shares, strict=False):
            old, new = _measured(base, head, name), _measured(head, base, name)
            on_base, on_head = (any(name in entry.metrics for entry in side) for side in (base, head))
            if old and new:
                yield self._metric(self._verdict([*base, *head], name, Outcome.INCONCLUSIVE), name, old, new, share)
            elif name == COMPILE_TIME:
                yield without_cold_pairs(self._verdict([base[-1], head[-1]], name, Outcome.INCONCLUSIVE), base, head)
            elif old and on_head:
                yield Judged(self._verdict(head, name, Outcome.MISSING, f"the head's {_NO_MEASUREMENT}"))
            elif old and not comes_and_goes(name):
                yield Judged(self._verdict(base, name, Outcome.MISSING, "the head lacks this metric"))
            elif on_base and on_head:
                verdict = self._verdict(base, name, Outcome.INCONCLUSIVE)
                yield Judged(verdict.held_back(f"not comparable: the base's {_NO_MEASUREMENT}", Doubt.NOT_COMPARABLE))

    def _metric(self, verdict: Verdict, name: str, old: list[CaseRecord], new: list[CaseRecord], rate: float) -> Judged:
        """`rate` is this metric's share of the error rate."""
        about, old_unit = new[-1].metrics[name], old[-1].metrics[name].unit
        better, min_change = str(about.better), about.min_change or self.min_change
        processes = [[Process.of(entry, name, about.unit) for entry in side] for side in (old, new)]
        base, head = (statistics.median(statistics.median(each.samples) for each in side) for side in processes)
        verdict = replace(verdict, unit=about.unit, better=better, base=base, head=head)
        circumstances = unlike(self.base, old[-1], self.head, new[-1])
        said = list(circumstances.values())
        if not (converts := units.factor(old_unit, about.unit)):
            verdict = replace(verdict, base=None)  # it would be read in the head's unit
            said.append(f"the unit is {old_unit or 'unknown'} against {about.unit or 'unknown'}, which do not convert")
        if is_other_basis := about.basis != old[-1].metrics[name].basis:
            said.append(f"{name} is measured in another way on each side")
        if self._must_agree.intersection(circumstances) or not converts or is_other_basis:
            return Judged(verdict.held_back(f"not comparable: {'; '.join(said)}", Doubt.NOT_COMPARABLE))
        is_paired = self._together and not about.is_exact
        pairs = Pairs.of(processes, better, rate, min_change, Noise.of(name, about.unit)) if is_paired else None
        if about.is_exact:
            verdict = replace(verdict, exact=True).found(
                judge_exact(base, head, better, min_change), min(base, head) > 0
            )
        elif pairs:
            finding = pairs.finding()
            verdict = verdict.found(finding, min(base, head) > 0)
            base, head = pairs.levels
            # The machine moves both levels from pair to pair. The ratio is free of that, so it gives the head's level.
            head = float(f"{base * verdict.ratio:.12g}") if verdict.ratio else head
            verdict = replace(verdict, base=base, head=head)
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
        judged = Judged(verdict, (pairs, finding) if pairs else None)
        is_dear = name == COMPILE_TIME and new[-1].is_cold and not self.is_named(verdict)
        return with_cold_pairs(judged) if is_dear else judged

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


def _with_advice(verdict: Verdict, finding: Finding, min_change: float, remedy: Callable[[], str]) -> Verdict:
    """An undecided verdict that looks worse must not pass in silence."""
    if finding.verdict is not Outcome.INCONCLUSIVE or (finding.change or 0.0) < math.log1p(min_change):
        return verdict
    size = f"{percent(verdict.ratio).lstrip('+-')} " if verdict.ratio else ""
    advice = f"looks {size}worse, and {remedy()} would settle it"
    return replace(verdict.held_back(f"{advice}: {verdict.reason}", Doubt.LOOKS_WORSE), advice=advice)
