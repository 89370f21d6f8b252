"""JSON Schemas, made from the very models that read the files."""

from typing import Any

from nightbench.model.run import Run
from nightbench.specs.envspec import SpecFile
from nightbench.workloads import WORKLOADS
from nightbench.workloads.base import Workload


def schema_of(kind: str) -> dict[str, Any]:
    if kind == "suite":
        schema = _any_suite()
    else:
        schema = SpecFile.model_json_schema() if kind == "env" else Run.model_json_schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": f"nightbench {kind}"}


def _any_suite() -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    branches = []
    for name, workload in WORKLOADS.items():
        schema = _suite(workload)
        definitions |= schema.pop("$defs", {})
        branches.append({"if": {"properties": {"workload": {"const": name}}}, "then": schema})
    top = {"type": "object", "required": ["workload"], "properties": {"workload": {"enum": list(WORKLOADS)}}}
    return top | {"allOf": branches, "$defs": definitions}


def _suite(workload: Workload) -> dict[str, Any]:
    schema = workload.suite_file.model_json_schema()
    if workload.parameters:
        params = workload.parameters.model_json_schema()
        axes = {name: {"type": "array", "items": field} for name, field in params["properties"].items()}
        axes["exclude"] = {"type": "array", "items": params}
        schema["properties"] |= {"params": params, "matrix": params | {"properties": axes}}
    return schema
