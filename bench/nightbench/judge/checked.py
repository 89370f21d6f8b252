"""A verdict of `check`, with the runs that it rests on."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nightbench.model.series import CaseHistory, RunInfo
from nightbench.model.verdict import Verdict

ALERTS = ("regressed", "failed", "missing")


@dataclass(frozen=True)
class Checked:
    verdict: Verdict
    history: CaseHistory
    newest: RunInfo
    before: RunInfo | None = None  # the last run before the change
    acceptance: dict[str, Any] | None = None  # what `--accept` would store
    first: RunInfo | None = None  # the first run after the change
    gradual: bool = False
    older: tuple["Checked", ...] = ()  # what began earlier and is not mended either, oldest first

    def decided(self, verdict: Verdict) -> "Checked":
        """With the verdict of a new measurement. If that clears the series' newest shift, an older one still stands."""
        if verdict.verdict in ALERTS:
            return dataclasses.replace(self, verdict=verdict)
        if self.older:
            return dataclasses.replace(self.older[-1], older=self.older[:-1])
        return dataclasses.replace(self, verdict=verdict, acceptance=None)

    def alerts(self) -> Iterator["Checked"]:
        """All that is wrong with the series, oldest first."""
        if self.verdict.verdict in ALERTS:
            yield from (*self.older, self)
