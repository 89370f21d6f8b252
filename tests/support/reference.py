"""Writes docs/reference.md from the code that reads the flags and keys: `nox -s reference`."""

import inspect
import json
from pathlib import Path

from nightbench.specs.envspec import SpecFile
from nightbench.specs.settings import Layer
from nightbench.tasks.catalogue import TASKS
from nightbench.tasks.options import Options
from nightbench.workloads import WORKLOADS
from nightbench.workloads.base import SuiteFile

PAGE = Path(__file__).parents[2] / "docs/reference.md"
_TYPES = {"string": "text", "integer": "whole number", "boolean": "true or false", "object": "table"}


def _table(header, rows):
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _flags(flags):
    rows = [[f"`{flag.usage}`", flag.help] for flag in flags]
    return [_table(["flag", "meaning"], rows)] if rows else []


def _takes(schema):
    if "anyOf" in schema:
        return " or ".join(_takes(choice) for choice in schema["anyOf"] if choice.get("type") != "null")
    if choices := schema.get("enum"):
        return ", ".join(f"`{choice}`" for choice in choices)
    if schema.get("type") == "array":
        return "list"
    return _TYPES.get(kind := schema.get("type", "object"), kind)


def _default(field):
    if "default" not in field:
        return "required"
    return "" if field["default"] in (None, [], {}, "") else f"`{json.dumps(field['default'])}`"


def _keys(model, without=()):
    schema = model.model_json_schema()

    def rows(fields, prefix):
        for name, field in fields.items():
            choices = field.get("anyOf", [field])
            if nested := next((choice["$ref"] for choice in choices if "$ref" in choice), None):
                yield from rows(schema["$defs"][nested.rpartition("/")[2]]["properties"], f"{prefix}{name}.")
            else:
                yield [f"`{prefix}{name}`", _takes(field), _default(field)]

    found = list(rows({name: field for name, field in schema["properties"].items() if name not in without}, ""))
    return [_table(["key", "takes", "default"], found)] if found else []


def reference():
    parts = [
        "# Reference",
        "`nox -s reference` writes this page from the code.",
        "## Tasks",
        "Every task takes these flags:",
    ]
    parts += _flags(Options.flags())
    for name, task in TASKS.items():
        summary, _, example = inspect.getdoc(task.options).partition("\n\nExample: ")
        parts += [f"### {name}", summary, f"```text\nnightbench {example}\n```"]
        parts += _flags(flag for flag in task.options.flags() if flag not in Options.flags())
    settings = Layer.model_json_schema()["properties"]
    parts += ["## Settings", "[Settings](ci.md#settings) says where to put them."]
    parts += [
        _table(
            ["key", "default", "meaning"],
            [[f"`{k}`", _default(f), f["description"]] for k, f in sorted(settings.items())],
        )
    ]
    parts += ["## Env specs", "[Environments](environments.md) explains these keys.", *_keys(SpecFile, ["lock"])]
    parts += ["## Suites", "[Suites](suites.md) explains these keys. Every suite takes:", *_keys(SuiteFile)]
    for name, workload in WORKLOADS.items():
        parts += [f"### The {name} workload", *_keys(workload.suite_file, SuiteFile.model_fields)]
        if workload.parameters:
            parts += ["Its parameters, which [Workloads](workloads.md) explains:", *_keys(workload.parameters)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
