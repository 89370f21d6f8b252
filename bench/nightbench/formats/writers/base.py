"""What a format is given, and the rule that all share: only finite numbers of finished cases go out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nightbench.formats.writers.options import Options
from nightbench.model.run import CaseRecord, Metric, Run, Status
from nightbench.stores.base import Store
from nightbench.stores.items import Item


@dataclass(frozen=True)
class Job:
    run: Run
    folder: Path
    options: Options
    store: Store


@dataclass(frozen=True)
class Format:
    items: Callable[[Job], list[Item]]
    needs: str  # completes "the run has no ..."
    workloads: tuple[str, ...] = ()  # the only ones that it takes
    root: Callable[[str, Store], str] = lambda repo, store: ""


def good_metrics(case: CaseRecord) -> Iterator[tuple[str, Metric]]:
    for name, metric in case.metrics.items() if case.status is Status.OK else ():
        if samples := list(filter(math.isfinite, metric.samples)):
            yield name, metric.model_copy(update={"samples": samples})


def flags_of(case: CaseRecord) -> str:
    """Why its numbers are in doubt, such as `throttled`. Every format marks them with this."""
    return ",".join(case.flags)


def device_of(case: CaseRecord, run: Run) -> str:
    return case.device or ("cuda" if run.machine.gpus else "cpu")
