"""What every step of a task is handed."""

from dataclasses import dataclass

from nightbench.console import Console
from nightbench.guard.client import Guard
from nightbench.specs.settings import Settings


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    console: Console
    guard: Guard
