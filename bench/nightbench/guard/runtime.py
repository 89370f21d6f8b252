"""What every step of a task is handed."""

from dataclasses import dataclass

from nightbench.base.console import Console
from nightbench.guard.client import Guard
from nightbench.specs.settings import Settings


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    console: Console
    guard: Guard

    def with_settings(self, **changes: object) -> "Runtime":
        return Runtime(self.settings.model_copy(update=changes), self.console, self.guard)
