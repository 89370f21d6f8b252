"""Verdicts on two runs: from their pairs where they have them, else allowing for the noise between processes."""

import dataclasses
import fnmatch
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nightbench.base.errors import BadInput
from nightbench.judge.comparability import Sides
from nightbench.judge.pairs import Pairs, Process
from nightbench.judge.undecided import as_undecided, looks_worse
from nightbench.model import units
from nightbench.model.run import CaseRecord, Metric, Run, Status, comes_and_goes
from nightbench.model.series import series_name, setting_of
from nightbench.model.verdict import Doubt, Finding, Outcome, Verdict, differing_packages
from nightbench.stats.finding import error_shares
from nightbench.stats.unpaired import judge_runs

# A case's key and a metric give the series' noise between runs, and from how many runs it is known.
NoiseOf = Callable[[str, str], tuple[float, int]]
_OF_THE_BUILD = {"no-cuda-graphs"}  # a flag that may be the regression itself, where others doubt the machine


class Judged(NamedTuple):
    verdict: Verdict
    pairs: tuple[Pairs, Finding] | None = None  # where more of them could change the verdict


def entries_by_case(cases: list[CaseRecord]) -> dict[str, list[CaseRecord]]:
    found: dict[str, list[CaseRecord]] = {}
    for case in cases:
        found.setdefault(case.key, []).append(case)
    return found


def entries_of(run: Run) -> list[CaseRecord]:
    """What a failed process wrote is no measurement, so its parts have failed with it."""

    def as_its_whole(entry: CaseRecord) -> CaseRecord:
        whole = run.cases[entry.part_of] if entry.part_of is not None else entry
        if entry.status is Status.OK and whole.status.has_failed:
            return entry.model_copy(update={"status": whole.status, "error": whole.error})
        return entry

    return list(map(as_its_whole, run.cases))


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatch.fnmatchcase(name, glob)


def _measured(side: list[CaseRecord], other: list[CaseRecord], name: str) -> list[CaseRecord]:
    """Nothing takes no time. A script writes 0 or -1 where it has failed."""
    theirs = [sample for entry in other if name in entry.metrics for sample in entry.metrics[name].samples]

    def is_measured(metric: Metric) -> bool:
        if (value := statistics.median(metric.samples)) > 0:
            return True
        is_code = value < 0 and (units.is_size(metric.unit) or (value % 1 == 0 and min(theirs, default=0) > 0))
        return not (is_code or units.measures_time(name, metric.unit) or units.is_rate(metric.unit))

    return [e for e in side if (metric := e.metrics.get(name)) and metric.samples and is_measured(metric)]


@dataclass
class Judge:
    base: Run
    head: Run
    min_change: float
    noise_of: NoiseOf | None = None
    metrics: Sequence[str] = ()  # globs of those to judge; none for all

    def __post_init__(self) -> None:
        self._sides = Sides(self.base, self.head)
        good = [entry for run in (self.base, self.head) for entry in entries_of(run) if entry.status is Status.OK]
        self._cases = len(entries_by_case(good)) or 1  # they share the error rate
        self._names = sorted({name for entry in good for name, m in entry.metrics.items() if m.better})

    def require_metrics(self) -> None:
        for glob in self.metrics if self._names else ():
            if not any(_matches(name, glob) for name in self._names):
                raise BadInput(f"--metric {glob} matches none of the metrics that are judged: {', '.join(self._names)}")

    def verdicts(self) -> list[Verdict]:
        self.require_metrics()
        return [
            self._told(judged) for case in self.entries(*map(entries_of, (self.base, self.head))) for judged in case
        ]

    @staticmethod
    def _told(judged: Judged) -> Verdict:
        """Foreseeing the pairs that are still needed takes too long to be done after each one."""
        verdict, paired = judged
        if paired and looks_worse(paired[1], paired[0].min_change):
            return as_undecided(verdict, paired[0].remedy())
        return verdict

    def entries(self, base: list[CaseRecord], head: list[CaseRecord]) -> Iterator[list[Judged]]:
        """Each case's metrics, the main one first."""
        sides = entries_by_case(base), entries_by_case(head)
        for key in sides[0] | sides[1]:
            yield list(self._case(key, sides[0].get(key, []), sides[1].get(key, [])))

    def _blank(
        self,
        key: str,
        entries: list[CaseRecord],
        metric: str | None,
        word: Outcome = Outcome.INCONCLUSIVE,
        reason: str = "",
    ) -> Verdict:
        case = entries[-1]
        series = series_name(setting_of(self.head, case), case.title, key, case.workload_version, metric)
        packages = differing_packages(self.base.environment.packages, self.head.environment.packages)
        flags = {name: text for entry in entries for name, text in entry.flags.items()}
        return Verdict(series, case.suite, case.name, metric, word, reason, packages=packages, flags=flags)

    def _case(self, key: str, base: list[CaseRecord], head: list[CaseRecord]) -> Iterator[Judged]:
        good = [[entry for entry in side if entry.status is Status.OK] for side in (base, head)]
        broken = [next((entry for entry in side if entry.status.has_failed), None) for side in (base, head)]
        if broken[1]:
            reason = f"{'both sides fail' if broken[0] else broken[1].status}: {(broken[1].error or '')[:200]}"
            verdict = self._blank(key, head, None, Outcome.FAILED, reason.partition("\n")[0])
            doubt = Doubt.NO_BASE if broken[0] else None
            yield Judged(dataclasses.replace(verdict, doubt=doubt, error=verdict.reason.partition(": ")[2]))
        elif good[0] and not good[1]:
            reason = f"on the head it is {head[0].status}: {head[0].error}" if head else "the head lacks this case"
            yield Judged(self._blank(key, base, None, Outcome.MISSING, reason.removesuffix(": None")))
        elif good[1] and not good[0]:
            reason = f"on the base it is {base[0].status if base else 'absent'}"
            yield Judged(self._blank(key, head, None).held_back(reason, Doubt.NO_BASE))
        elif good[1]:
            if all(any(entry.pair is not None for entry in side) for side in good):
                good = [[entry for entry in side if entry.pair is not None] for side in good]
            yield from self._metrics(key, *good)

    def _metrics(self, key: str, base: list[CaseRecord], head: list[CaseRecord]) -> Iterator[Judged]:
        metrics: dict[str, Metric] = {}
        for entry in (*head, *base):
            metrics |= {name: metric for name, metric in entry.metrics.items() if name not in metrics}
        directed = [name for name, metric in metrics.items() if metric.better]
        chosen = [name for name in directed if not self.metrics or any(_matches(name, glob) for glob in self.metrics)]
        steady = [name for name in chosen if not comes_and_goes(name)]
        # Both compile times count from the start, so that no share of the error rate changes on the way.
        shares = error_shares(self._cases, len(steady) + 2 * (len(steady) < len(chosen))) if chosen else []
        for name, share in zip(chosen, shares, strict=False):
            sides = [_measured(base, head, name), _measured(head, base, name)]
            on_base, on_head = (any(name in entry.metrics for entry in side) for side in (base, head))
            if all(sides):
                yield self._metric(self._blank(key, [*base, *head], name), key, name, sides, share)
            elif sides[0] and on_head:
                yield Judged(
                    self._blank(key, head, name, Outcome.MISSING, "the head's value of 0 or less is no measurement")
                )
            elif sides[0] and not comes_and_goes(name):
                yield Judged(self._blank(key, base, name, Outcome.MISSING, "the head lacks this metric"))
            elif on_base and on_head:
                reason = "not comparable: the base's value of 0 or less is no measurement"
                yield Judged(self._blank(key, base, name).held_back(reason, Doubt.NOT_COMPARABLE))

    def _metric(
        self, verdict: Verdict, key: str, name: str, sides: list[list[CaseRecord]], error_rate: float
    ) -> Judged:
        about, last = sides[1][-1].metrics[name], (sides[0][-1], sides[1][-1])
        better, min_change = str(about.better), about.min_change or self.min_change
        processes = [[in_unit(entry, name, about.unit) for entry in side] for side in sides]
        base, head = (statistics.median(statistics.median(each.samples) for each in side) for side in processes)
        verdict = dataclasses.replace(verdict, unit=about.unit, better=better, base=base, head=head)
        if obstacle := self._sides.obstacle(*last, name):
            return Judged(verdict.held_back(f"not comparable: {obstacle}", Doubt.NOT_COMPARABLE))
        together = self._sides.were_measured_together
        pairs = Pairs.of(processes, better, error_rate, min_change) if together else None
        if pairs:
            finding, verdict = pairs.finding(), dataclasses.replace(verdict, base=pairs.levels[0], head=pairs.levels[1])
        else:
            samples = [[each.samples for each in side] for side in processes]
            noise = self.noise_of(key, name) if self.noise_of else (0.0, 0)
            finding = judge_runs(samples, better, noise, error_rate, min_change)
        verdict = verdict.found(finding, min(base, head) > 0)
        if not together and looks_worse(finding, min_change):
            verdict = as_undecided(verdict, "measuring both in pairs (--suite)")
        verdict = verdict if pairs else self._doubted(verdict, sides)
        verdict = dataclasses.replace(verdict, reason="; ".join([verdict.reason, *self._sides.differences(*last)]))
        return Judged(verdict, (pairs, finding) if pairs else None)

    def _doubted(self, verdict: Verdict, sides: list[list[CaseRecord]]) -> Verdict:
        """Without pairs, the noise did not meet both sides alike."""
        if self._sides.were_measured_together and self.base.variant != self.head.variant:
            return dataclasses.replace(verdict, interval=None).held_back(
                "no pairs were measured, and the first pass ran on cold caches"
            )
        slower = {Outcome.REGRESSED: sides[1], Outcome.IMPROVED: sides[0]}.get(verdict.verdict)
        if slower and all(entry.flags.keys() - _OF_THE_BUILD for entry in slower):
            return verdict.held_back(
                f"it looks {verdict.verdict}, but the slower side was flagged ({', '.join(verdict.flags)})",
                Doubt.FLAGGED,
            )
        return verdict


def in_unit(entry: CaseRecord, name: str, unit: str) -> Process:
    metric = entry.metrics[name]
    scale = units.factor(metric.unit, unit) or 1.0  # units that do not convert make the sides incomparable
    power = 1 if name == "time" else -1 if "time" in entry.metrics and units.is_rate(unit) else 0
    return Process(entry, [sample * scale for sample in metric.samples], power)
