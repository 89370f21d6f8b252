"""The `function` workload: the user's function makes a callable, and the timing core measures it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import PositiveInt, field_validator, model_validator

from nightbench.base.errors import BadInput, suggest
from nightbench.formats.readers.report import add
from nightbench.model.metrics import OUTPUT
from nightbench.model.run import Reading, Status
from nightbench.specs.documents import as_text
from nightbench.workloads.base import Case, CaseContext, Measurement, Suite, TimedParameters, parameters_among
from nightbench.workloads.placeholders import (
    BUILT_IN,
    UsersFile,
    UsersWorkload,
    filled_variables,
    placeholders_in,
    placeholders_of_server,
)


class EntryFile(UsersFile):
    entry: str

    @field_validator("entry")
    @classmethod
    def _names_a_function(cls, entry: str) -> str:
        if not re.fullmatch(r"(.+\.py|\w+(\.\w+)*):\w+", entry):
            raise ValueError(f"expected FILE.py:FUNCTION or MODULE:FUNCTION, not {entry!r}")
        return entry


class FunctionFile(EntryFile):
    baseline: dict[str, str | int | float | bool] = {}
    processes: PositiveInt | None = None

    @model_validator(mode="after")
    def _baseline_is_a_case(self) -> Self:
        if self.baseline and self.processes:
            raise ValueError("a suite takes 'baseline' or 'processes', not both")
        for key, value in self.baseline.items():
            if key not in self.matrix:
                raise ValueError(f"'baseline' names '{key}', which is no axis of [matrix]. {suggest(key, self.matrix)}")
            if as_text(value) not in (known := list(map(as_text, self.matrix[key]))):
                raise ValueError(f"'baseline': {key} is never {value!r}. {suggest(as_text(value), known)}")
        return self

    @model_validator(mode="after")
    def _output_has_no_size(self) -> Self:
        options = self.metrics.get(OUTPUT)
        if options and (options.unit or options.min_change or options.better not in (None, "none")):
            raise ValueError('[metrics.output] takes rtol, finite, or better = "none"')
        return self


def _entry(case: Case) -> tuple[str, str]:
    """The file or module, and the function."""
    source, name = case.suite.file_as(EntryFile).entry.rsplit(":", 1)
    return str(case.path_to(source)) if source.endswith(".py") else source, name


class EntryWorkload(UsersWorkload):
    """Its suite names a function of the user's, which sets a case up and returns a callable."""

    suite_file: ClassVar[type[EntryFile]] = EntryFile

    def placeholders(self, suite: Suite, params: Mapping[str, Any]) -> set[str]:
        return placeholders_in(value for value in params.values() if isinstance(value, str)).intersection(BUILT_IN)

    def check_params(self, params: Mapping[str, Any], suite: Suite, where: str) -> dict[str, Any]:
        source = suite.folder / suite.file_as(EntryFile).entry.rpartition(":")[0]
        if source.name.endswith(".py") and not source.is_file():
            raise BadInput(f"{suite.path}: 'entry': there is no file {source}. The path starts at the suite's folder")
        return super().check_params(params, suite, where)

    def named_paths(self, case: Case, context: CaseContext) -> list[Path]:
        source, _ = _entry(case)
        return [Path(source).resolve() if source.endswith(".py") else Path(f"{source.replace('.', '/')}.py")]

    def entry(self, case: Case, context: CaseContext) -> dict[str, str]:
        (source, name), project = _entry(case), context.runtime.settings.root
        return {"source": source, "name": name, "folder": str(case.suite.folder), "project": str(project)}


class FunctionWorkload(EntryWorkload):
    version_on_gpu = 2  # the time leaves out the host's launch, and the peak memory cuBLAS's workspaces
    suite_file = FunctionFile
    reserved_parameters = tuple(TimedParameters.model_fields)

    def check_params(self, params: Mapping[str, Any], suite: Suite, where: str) -> dict[str, Any]:
        file = suite.file_as(FunctionFile)
        parameters_among(TimedParameters, params, where)
        if shared := placeholders_of_server(suite).intersection(file.baseline):
            raise BadInput(
                f"{suite.path}: a case and its baseline share one server, so it cannot use {{{min(shared)}}}"
            )
        if file.processes:
            params = {"processes": file.processes, **params}  # so it is part of the series, and can be swept or set
            if type(params["processes"]) is not int or params["processes"] < 1:
                raise BadInput(f"{where}: 'processes' should be a number of 1 or more, not {params['processes']!r}")
        return super().check_params(params, suite, where)

    def gpu_count(self, case: Case) -> int:
        return int(case.params["processes"]) if case.suite.file_as(FunctionFile).processes else 1

    def measure(self, case: Case, context: CaseContext) -> Measurement:
        file = case.suite.file_as(FunctionFile)
        if context.server:
            fill = self.filler(case, context, case.params)
            context = context.with_variables(filled_variables(case, fill, context.runtime.driver))
        params, baseline = (self.filled(case, context, values) for values in (case.params, file.baseline))
        is_baseline = all(as_text(case.params[key]) == as_text(value) for key, value in file.baseline.items())
        options = parameters_among(TimedParameters, case.params, case.title)
        measurement = replace(context, minds_stops=is_baseline).run_worker(
            "function",
            entry=self.entry(case, context),
            params=params,
            options=options.model_dump() | {"tries_first_call": not context.is_repeat},
            device=context.device,
            baseline=None if is_baseline else params | baseline,
            processes=file.processes and case.params["processes"],
        )
        if file.baseline:
            measurement.details["baseline"] = file.baseline
        if own := measurement.details.pop("own_metrics", {}):
            measurement.details["own_metrics"] = list(own)
        for name, value in own.items():
            if name in measurement.metrics or name == OUTPUT:
                return Measurement(Status.FAILED, f"'metrics' gave '{name}', a metric of nightbench's own. Rename it")
            add(reading := Reading(), name, [value])  # its name says its unit, as in a result file
            measurement.metrics.update(reading.metrics)
        return measurement
