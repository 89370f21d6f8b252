"""What a format is given, and the rule that all share: only finite numbers of finished cases go out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field

from nightbench.model.run import CaseRecord, Metric, Run, Status
from nightbench.specs.documents import Model
from nightbench.stores.base import Store
from nightbench.stores.items import Item

_Id = Annotated[int, Field(gt=0, lt=2**63)]


class Options(Model):
    model_config = ConfigDict(strict=False)

    format: str = "native"
    match: str = "*.csv"
    name: str | None = None
    repo: str | None = None
    branch: str | None = None
    sha: str | None = None
    workflow_id: _Id | None = None
    run_attempt: Annotated[int, Field(gt=0, lt=2**32)] | None = None
    job_id: _Id | None = None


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
