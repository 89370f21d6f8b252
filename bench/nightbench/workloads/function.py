"""The `function` workload: the user's function makes a callable, and the timing core measures it."""

import dataclasses
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import PositiveInt, field_validator, model_validator

from nightbench.base.errors import BadInput, suggest
from nightbench.model.run import Reading, Status
from nightbench.specs.documents import as_text, validate
from nightbench.workloads.base import Case, Measurement, Suite, SuiteFile, TimedParameters
from nightbench.workloads.placeholders import BUILT_IN, UsersWorkload, placeholders_in

if TYPE_CHECKING:
    from nightbench.workloads.context import CaseContext


class FunctionFile(SuiteFile):
    entry: str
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

    @field_validator("entry")
    @classmethod
    def _names_a_function(cls, entry: str) -> str:
        if not re.fullmatch(r"(.+\.py|\w+(\.\w+)*):\w+", entry):
            raise ValueError(f"expected FILE.py:FUNCTION or MODULE:FUNCTION, not {entry!r}")
        return entry


def _file(suite: Suite) -> FunctionFile:
    assert isinstance(suite.file, FunctionFile)
    return suite.file


def _entry(suite: Suite) -> tuple[str, str]:
    source, _, name = _file(suite).entry.rpartition(":")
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
        if processes := _file(suite).processes:
            # As a parameter, it is part of the series, and can be swept or set.
            params = {"processes": processes, **params}
            if type(params["processes"]) is not int or params["processes"] < 1:
                raise BadInput(f"{where}: 'processes' should be a number of 1 or more, not {params['processes']!r}")
        return super().check_params(params, suite, where)

    def fit(self, case: Case, device: str, torch: Mapping[str, Any]) -> Case:
        return dataclasses.replace(case, own_version=2) if device == "cuda" else case

    def gpu_count(self, case: Case) -> int:
        return int(case.params["processes"]) if _file(case.suite).processes else 1

    def measure(self, case: Case, context: "CaseContext") -> Measurement:
        file, fill = _file(case.suite), self.filler(case, context, {})
        source, name = _entry(case.suite)

        def filled(params: Mapping[str, Any]) -> dict[str, Any]:
            return {key: fill(value) if isinstance(value, str) else value for key, value in params.items()}

        is_baseline = all(as_text(case.params[key]) == as_text(value) for key, value in file.baseline.items())
        folders = {"folder": str(case.suite.folder), "project": str(context.runtime.settings.root)}
        measurement = context.run_worker(
            "function",
            entry={"source": source, "name": name, **folders},
            params=filled(case.params),
            options=_timing(case.params, case.title),
            device=context.device,
            baseline=None if is_baseline else filled(case.params | file.baseline),
            processes=file.processes and case.params["processes"],
        )
        if file.baseline:
            measurement.details["baseline"] = file.baseline
        return _with_own_metrics(measurement)


def _with_own_metrics(measurement: Measurement) -> Measurement:
    """Their names say their units and directions, as in a result file."""
    if not (own := measurement.details.pop("own_metrics", None)):
        return measurement
    from nightbench.formats.readers.report import add

    if taken := sorted(own.keys() & measurement.metrics.keys()):
        return Measurement(Status.FAILED, f"'metrics' gave '{taken[0]}', which nightbench measures itself. Rename it")
    reading = Reading()
    for name, value in own.items():
        add(reading, name, [value])
    return dataclasses.replace(measurement, metrics=measurement.metrics | reading.metrics)
