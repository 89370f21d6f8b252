"""What every step of a task is handed."""

from dataclasses import dataclass, replace

from nightbench.base.console import Console
from nightbench.guard.client import Guard
from nightbench.model.driver import Driver
from nightbench.specs.settings import Settings


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    console: Console
    guard: Guard
    driver: Driver

    def with_settings(self, **changes: object) -> "Runtime":
        return replace(self, settings=self.settings.model_copy(update=changes))
