"""JSON Schemas, made from the very models that read the files."""

from nightbench.model.run import Run
from nightbench.specs.envspec import SpecFile
from nightbench.workloads import WORKLOADS


def schema_of(kind: str) -> dict[str, object]:
    model = SpecFile if kind == "env" else Run
    schema = _any_suite() if kind == "suite" else model.model_json_schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": f"nightbench {kind}"}


def _any_suite() -> dict[str, object]:
    definitions, branches = {}, []
    for name, workload in WORKLOADS.items():
        schema = workload.suite_file.model_json_schema()
        definitions.update(schema.pop("$defs", {}))
        if workload.parameters:
            params = workload.parameters.model_json_schema()
            axes = {key: {"type": "array", "items": field} for key, field in params["properties"].items()}
            axes["exclude"] = {"type": "array", "items": params}
            schema["properties"] |= {"params": params, "matrix": params | {"properties": axes}}
        branches.append({"if": {"properties": {"workload": {"const": name}}}, "then": schema})
    top = {"type": "object", "required": ["workload"], "properties": {"workload": {"enum": list(WORKLOADS)}}}
    return {**top, "allOf": branches, "$defs": definitions}
