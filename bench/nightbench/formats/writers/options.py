"""What follows the `#` of a destination."""

from typing import Annotated

from pydantic import ConfigDict, Field

from nightbench.specs.documents import Model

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
