"""Pools of runners, such as `ubuntu-latest`, whose CPU models take turns. Each model has series of its own."""

import itertools
import math
from collections.abc import Sequence

from nightbench.model.dates import DAY
from nightbench.model.series import CaseHistory, Point, RunInfo
from nightbench.stats.sudden import NOISE_RUNS

_ONE_NIGHT, _NIGHTS_TO_TELL = DAY / 4, 3


def find_pools(histories: Sequence[CaseHistory]) -> dict[CaseHistory, list[CaseHistory]]:
    """For a case on one CPU model, the same case on the pool's other models."""
    namesakes: dict[object, list[CaseHistory]] = {}
    for history in (h for h in histories if h.points and h.is_on_cpu and not h.points[-1].run.ingested):
        key, machine = history.key, history.points[-1].run.machine
        namesakes.setdefault((key.setting.repo, key.setting.env, machine, key.fingerprint), []).append(history)
    pools: dict[CaseHistory, list[CaseHistory]] = {}
    for alike in namesakes.values():
        shared = [history for history in alike if alike[1:] and not _is_dedicated(history, alike)]
        for one, other in itertools.combinations(shared, 2):
            if _differ_only_in_cpu(one, other):
                pools.setdefault(one, []).append(other)
                pools.setdefault(other, []).append(one)
    return pools


def _differ_only_in_cpu(one: CaseHistory, other: CaseHistory) -> bool:
    mine, theirs = one.key.setting, other.key.setting
    is_other_cpu = one.points[-1].run.cpu != other.points[-1].run.cpu or "cpu_capability" in mine.differs_in(theirs)
    return is_other_cpu and not mine.on_any_cpu().differs_in(theirs.on_any_cpu())


def _is_dedicated(history: CaseHistory, alike: Sequence[CaseHistory]) -> bool:
    """A dedicated host measures each night's build beside the others, where a pool measures it once."""
    own = [point.run for point in history.points[-_NIGHTS_TO_TELL:]]
    theirs = [point.run for other in alike for point in other.points if point.run.cpu != own[0].cpu]

    def has_twin(run: RunInfo) -> bool:
        return any(twin.build == run.build and abs(twin.time - run.time) < _ONE_NIGHT for twin in theirs)

    has_own_host = {run.host for run in own} == {own[0].host} and all(run.host != own[0].host for run in theirs)
    return len(own) == _NIGHTS_TO_TELL and has_own_host and all(map(has_twin, own))


def largest_move(points: Sequence[Point], metric: str) -> float:
    """From one run to the next, as a logarithm. It shows what load and other models can do to a value."""
    values = [value for point in points[-NOISE_RUNS:] if (value := point.values.get(metric, 0)) > 0]
    return max((abs(math.log(after / before)) for before, after in itertools.pairwise(values)), default=0.0)


def is_other_machine(run: RunInfo, cpu: str, runs: Sequence[RunInfo]) -> bool:
    """Whether this CPU is known only under other names of the matrix than the run's."""
    names = {other.machine for other in runs if other.cpu == cpu} - {""}
    return bool(run.machine and names) and run.machine not in names
