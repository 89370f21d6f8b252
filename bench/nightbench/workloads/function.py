"""The `function` workload: the user's function makes a callable, and the timing core measures it."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import field_validator

from nightbench.errors import BadInput
from nightbench.specs.documents import validate
from nightbench.workloads.base import Case, Measurement, Suite, SuiteFile, TimedParameters
from nightbench.workloads.placeholders import BUILT_IN, UsersWorkload, placeholders_in

if TYPE_CHECKING:
    from nightbench.runner.context import CaseContext


class FunctionFile(SuiteFile):
    entry: str

    @field_validator("entry")
    @classmethod
    def _names_a_function(cls, entry: str) -> str:
        if not re.fullmatch(r"(.+\.py|\w+(\.\w+)*):\w+", entry):
            raise ValueError(f"expected FILE.py:FUNCTION or MODULE:FUNCTION, not {entry!r}")
        return entry


def _entry(suite: Suite) -> tuple[str, str]:
    assert isinstance(suite.file, FunctionFile)
    source, _, name = suite.file.entry.rpartition(":")
    return (str(suite.folder / source) if source.endswith(".py") else source), name


def _timing(params: Mapping[str, Any], where: str) -> dict[str, Any]:
    ours = {key: value for key, value in params.items() if key in TimedParameters.model_fields}
    return validate(TimedParameters, ours, where, "parameter").model_dump()


class FunctionWorkload(UsersWorkload):
    version = 1
    suite_file = FunctionFile
    reserved_parameters = tuple(TimedParameters.model_fields)

    def placeholders(self, suite: Suite, params: Mapping[str, Any]) -> set[str]:
        return placeholders_in(value for value in params.values() if isinstance(value, str)).intersection(BUILT_IN)

    def check_params(self, params: Mapping[str, Any], suite: Suite, where: str) -> dict[str, Any]:
        source, _ = _entry(suite)
        if source.endswith(".py") and not (suite.folder / source).is_file():
            raise BadInput(f"{suite.path}: 'entry': there is no file {source}. The path starts at the suite's folder")
        _timing(params, where)
        return super().check_params(params, suite, where)

    def measure(self, case: Case, context: "CaseContext") -> Measurement:
        fill = self.filler(case, context, {})
        source, name = _entry(case.suite)
        return context.run_worker(
            "function",
            source=source,
            name=name,
            params={key: fill(value) if isinstance(value, str) else value for key, value in case.params.items()},
            options=_timing(case.params, case.title),
            device=context.device,
            folder=str(case.suite.folder),
            project=str(context.runtime.settings.root),
        )
