"""The `schema` task."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, suggest
from nightbench.tasks.options import Options, Value

if TYPE_CHECKING:
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


_KINDS = ("env", "suite", "run")


class Schema(Options):
    """Print a JSON Schema, for editors and tools.

    Example: schema --kind suite
    """

    changes_nothing = True

    kind: Value = Value("env, suite or run.")

    def check(self, settings: Settings) -> None:
        if self.kind not in _KINDS:
            raise BadInput(f"schema needs --kind. {suggest(self.kind or '', _KINDS)}")


def schema(options: Schema, call: Call) -> object:
    from nightbench.workloads.schemas import schema_of

    document = schema_of(str(options.kind))
    if not options.json:
        call.runtime.console.line(json.dumps(document, indent=1))
    return document
