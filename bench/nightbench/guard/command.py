"""A child process to start, and how it ended."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nightbench.base.masking import public_variables


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=public_variables)
    cwd: Path | None = None


@dataclass(frozen=True)
class Finished:
    code: int
    timed_out: bool
    seconds: float
    output: str  # the end of it, masked
    stdout: str  # whole and unmasked, where it was asked for

    @property
    def ok(self) -> bool:
        return self.code == 0 and not self.timed_out

    @property
    def ending(self) -> str:
        if self.timed_out:
            return "timed out"
        if self.code >= 0:
            return f"exited with code {self.code}"
        known = -self.code in signal.Signals.__members__.values()
        return f"was killed by {signal.Signals(-self.code).name if known else f'signal {-self.code}'}"

    def last_lines(self, count: int = 15) -> str:
        lines = [line[:500] for line in self.output.splitlines() if line.strip()]
        return "\n".join(lines[-count:])
