"""What surrounds every task: settings and a guard before it, the cleanup after it."""

import importlib
import os
from dataclasses import dataclass
from typing import Any

from nightbench.console import Console
from nightbench.errors import EnvironmentFailure, Failure, failing_as
from nightbench.guard import signals
from nightbench.guard.client import Guard
from nightbench.masking import declare_secrets_in
from nightbench.runtime import Runtime
from nightbench.specs.settings import load_settings


@dataclass(frozen=True)
class Call:
    """A task's flags, and the runtime that was made from them."""

    flags: dict[str, Any]
    runtime: Runtime

    @property
    def only_plans(self) -> bool:
        return bool(self.flags["plan"])

    def show_plan(self, steps: dict[str, list[str]]) -> None:
        console = self.runtime.console
        for title, lines in steps.items():
            if lines:
                console.step(f"Plan: {title}")
                console.say("\n".join(lines))
        console.line("Nothing was changed.")
        console.document({"plan": steps})


def perform(action: str, flags: dict[str, Any]) -> None:
    declare_secrets_in(os.environ)
    console = Console(flags["json"])
    module_name, _, function = action.partition(".")
    module = importlib.import_module(f"nightbench.cli.actions.{module_name}")
    if complete_flags := getattr(module, "complete_flags", None):
        flags = complete_flags(flags)
    settings = load_settings(flags)
    guard = None
    ending: BaseException | None = None
    try:
        with signals.deferred(), failing_as(EnvironmentFailure, f"write the undo journal in {settings.state_dir}"):
            guard = Guard(None if flags["plan"] else settings.state_dir)
        getattr(module, function)(Call(flags, Runtime(settings, console, guard)))
    except BaseException as error:
        ending = error
        raise
    finally:
        if guard:
            with signals.deferred():
                outcome = guard.close()
                console.end_group()
                if outcome.failed and isinstance(ending, Failure):
                    console.error(str(ending))
                outcome.raise_if_incomplete()
