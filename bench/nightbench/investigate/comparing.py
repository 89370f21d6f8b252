"""Two sides, measured in pairs or taken from the store, and judged."""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nightbench.guard.runtime import Runtime
from nightbench.history.access import open_history
from nightbench.history.outputs import StoredOutputs
from nightbench.history.store import read_run
from nightbench.investigate.explaining import with_cause
from nightbench.investigate.sides import require_one_torch
from nightbench.judge.histories import build_histories
from nightbench.judge.judging import EarlierOutputs, Judge, NoiseOf
from nightbench.judge.outputs.nights import level_of
from nightbench.measure.measure import measure
from nightbench.measure.request import Request
from nightbench.measure.runs import Runs
from nightbench.measure.sides import Rivals, Side
from nightbench.model.digest import describe
from nightbench.model.run import Output, Run
from nightbench.model.verdict import IsClear, Verdict
from nightbench.stats.history import costs_of
from nightbench.stats.sudden import noise

_NOISE_RUNS = 30


@dataclass(frozen=True)
class Comparison:
    base: Run
    head: Run
    verdicts: list[Verdict]
    folders: Sequence[Path]  # of the base and the head

    def with_cause(self, verdict: Verdict, runtime: Runtime) -> Verdict:
        return with_cause(verdict, self.folders[0], self.folders[1], runtime)


def compare_sides(
    sides: Sequence[Side], purpose: str, is_clear: IsClear | None, adding_to: Sequence[Path] = ()
) -> Comparison:
    runs = Runs(sides[1].runtime, purpose, adding_pairs=adding_to)
    verdicts = measure(sides, runs, is_clear)
    return Comparison(runs.opened[0].record, runs.opened[1].record, verdicts, runs.folders)


def compare_requests(
    base: Request, head: Request, runtime: Runtime, is_clear: IsClear | None = None, adding_to: Sequence[Path] = ()
) -> Comparison:
    """`adding_to` are the two runs of a stored comparison that gets more pairs."""
    sides = Rivals(head, runtime).prepare(base, head)
    if base.as_asked() == head.as_asked() and base.commit != head.commit and not (base.repeats or head.repeats):
        require_one_torch(*sides)
    return compare_sides(sides, "compare", is_clear, adding_to)


def compare_cases(
    sides: Sequence[Request], run: Run, verdicts: Iterable[Verdict], runtime: Runtime, is_clear: IsClear | None = None
) -> Comparison:
    """Measures only the cases of these verdicts, which are about the stored `run`."""
    only = sorted(set(map(glob.escape, measuring_cases(run, verdicts))))
    base, head = (replace(request, only=only, shard=None) for request in sides)
    return compare_requests(base, head, runtime, is_clear)


def measuring_cases(run: Run, verdicts: Iterable[Verdict]) -> list[str]:
    """The titles of the cases whose processes measure those of the verdicts, which may be parts of them."""
    cases, names = run.cases, {(verdict.suite, verdict.case) for verdict in verdicts}
    return [cases[case.whole_index(i)].title for i, case in enumerate(cases) if (case.suite, case.name) in names]


def _from_history(base: Run, head: Run, runtime: Runtime) -> tuple[NoiseOf, EarlierOutputs]:
    about, read = describe(base), StoredOutputs(runtime)
    with open_history(runtime) as index:
        earlier = [run.id for run in index.heads() if run.lane == about.lane and run.id not in index.excluded]
        stored = build_histories(index.digests(earlier[-2 * _NOISE_RUNS :])).cases
    # Where threads or clocks have changed, a case has several series. The base's comes last, and wins.
    histories = {h.measures: h for h in sorted(stored, key=lambda h: any(p.run.id == base.id for p in h.points))}

    def earlier_outputs(key: str) -> list[Output]:
        points = histories[key].points if key in histories else []
        points = [p for p in points if p.output and p.run.time <= about.time and p.run.id != head.id]
        # A changed tree, as in another branch, is no scatter of the base.
        points = [p for p in points if p.run.branch == about.branch and (p.run.id == base.id or not p.run.dirty)]
        found = level_of(points, read) if points and points[-1].run.id == base.id else None
        return found[0].outputs[:-1] if found else []

    def noise_of(key: str, metric: str) -> tuple[float, int]:
        points = histories[key].points if key in histories else []
        values = [p.values[metric] for p in points if metric in p.values and not p.flags and p.run.id != head.id]
        return (noise(costs_of(values[-_NOISE_RUNS:], None)) if values else 0.0), min(len(values), _NOISE_RUNS)

    return noise_of, earlier_outputs


def compare_stored(folders: Sequence[Path], runtime: Runtime) -> Comparison:
    settings, (base, head) = runtime.settings, map(read_run, folders)
    noise_of, earlier_outputs = _from_history(base, head, runtime)
    judge = Judge(base, head, settings.min_change, noise_of, settings.judged_metrics, earlier_outputs)
    return Comparison(base, head, judge.verdicts(), folders)
