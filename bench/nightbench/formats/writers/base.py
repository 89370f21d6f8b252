"""What a format is given, and the rule that all share: only finite numbers of finished cases go out."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field

from nightbench.history.ci_job import describe_ci
from nightbench.model.run import CaseRecord, CiRecord, Run, Status
from nightbench.specs.documents import Model
from nightbench.stores.base import Store


class Options(Model):
    """What follows the `#` of a destination."""

    model_config = ConfigDict(strict=False)

    format: str = "native"
    match: str = "*.csv"
    name: str | None = None
    repo: str | None = None
    branch: str | None = None
    sha: str | None = None
    workflow_id: Annotated[int, Field(gt=0, lt=2**63)] | None = None
    run_attempt: Annotated[int, Field(gt=0, lt=2**32)] | None = None
    job_id: Annotated[int, Field(gt=0, lt=2**63)] | None = None


@dataclass(frozen=True)
class Job:
    run: Run
    folder: Path
    options: Options
    store: Store

    @property
    def ci(self) -> CiRecord:
        """What the run recorded wins over today's variables, so that a repeated upload has the same keys."""
        layers = (self.run.source, self.run.ci if self.run.ci.model_fields_set else describe_ci(), self.options)
        return CiRecord.model_validate({key: value for layer in layers for key, value in layer if value})

    def device_of(self, case: CaseRecord) -> str:
        return case.device or ("cuda" if self.run.machine.gpus else "cpu")


def good_samples(case: CaseRecord) -> dict[str, list[float]]:
    """By the metric's name."""
    finite = {name: list(filter(math.isfinite, metric.samples)) for name, metric in case.metrics.items()}
    return {name: samples for name, samples in finite.items() if samples and case.status is Status.OK}
