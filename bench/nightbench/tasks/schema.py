"""The `schema` task."""

import json

from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Schema
from nightbench.workloads.schemas import schema_of


def schema(options: Schema, call: Call) -> object:
    document = schema_of(str(options.kind))
    if not options.json:
        call.runtime.console.line(json.dumps(document, indent=1))
    return document
