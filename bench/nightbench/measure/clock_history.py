"""What the stored runs say of a GPU: the clocks that they were locked at, and those that they reached unlocked."""

import itertools
import statistics
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from nightbench.base.errors import BadInput, Failure
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.access import fetch_newest
from nightbench.machine.default_clock import EarlierRuns
from nightbench.machine.drivers import driver
from nightbench.model.run import Run, Status

_FETCHED, _MOST_READ = 3, 200
_USUAL_OF, _FEWEST_FOR_USUAL = 9, 2


def earlier_runs(runtime: Runtime) -> EarlierRuns:
    """Of a remote history, only the newest runs on this machine's models are fetched. A plan fetches none."""

    @cache
    def fetch() -> None:
        models = {gpu.name for gpu in driver.inventory().gpus}
        try:
            fetch_newest(_FETCHED, lambda run: any(model in run["hardware"] for model in models), runtime)
        except Failure as failure:
            runtime.console.warn(f"the history cannot be read, so the clocks of its runs are unknown: {failure}")

    def runs() -> Iterator[Run]:
        if runtime.guard.journal and not runtime.settings.offline:
            fetch()
        for folder in reversed(store.run_folders(runtime.settings.results)):
            with suppress(BadInput):
                yield store.read_run(folder)

    return runs


def _models(run: Run) -> list[str]:
    return [gpu.name for gpu in run.machine.gpus or ()]


def usual_clocks(run: Run, policy: str, earlier: EarlierRuns) -> dict[str, float]:
    """By the case's title: the SM clock at which it ran lately on such cards, where no clock holds them."""
    titles = {case.key: case.title for case in run.cases}
    clocks: dict[str, list[float]] = {title: [] for title in titles.values()}
    for other in itertools.islice(earlier(), _MOST_READ):
        is_alike = _models(other) == _models(run) and other.machine.clock_policy == policy
        for case in other.cases if is_alike else ():
            clock = case.clock_mhz
            if clock and case.status is Status.OK and not case.pair and (title := titles.get(case.key)):
                clocks[title].append(clock)
        if all(len(seen) >= _USUAL_OF for seen in clocks.values()):
            break
    return {
        title: statistics.median(seen[:_USUAL_OF]) for title, seen in clocks.items() if len(seen) >= _FEWEST_FOR_USUAL
    }
