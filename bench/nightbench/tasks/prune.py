"""The `prune` task."""

from __future__ import annotations

import re
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput
from nightbench.tasks.options import Value
from nightbench.tasks.shared import Results

if TYPE_CHECKING:
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call

# No `m` and no bare number: whoever meant months or days would lose every log.
_SECONDS = {"s": 1, "h": 3600, "d": 86400, "w": 7 * 86400}


class Prune(Results):
    """Remove the logs, traces and telemetry of old runs. Numbers stay.

    Example: prune --older-than 180d
    """

    older_than: Value = Value("Prune the runs that started longer ago than this, such as 180d or 26w.")

    @property
    def before(self) -> datetime:
        found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([shdw])", (self.older_than or "").strip().lower())
        if not found:
            given = f", not {self.older_than!r}" if self.older_than else ""
            raise BadInput(f"prune needs --older-than with an age in hours, days or weeks, such as 180d{given}")
        return datetime.fromtimestamp(max(0, time.time() - float(found[1]) * _SECONDS[found[2]]), UTC)

    def check(self, settings: Settings) -> None:
        assert self.before


def prune(options: Prune, call: Call) -> object:
    from nightbench.history.pruning import find_bulk, remove_bulk

    runtime = call.runtime
    bulk, where = find_bulk(options.before, runtime), runtime.settings.remote_results or runtime.settings.results
    what = f"{len(bulk.files)} logs and traces, and the telemetry of {len(bulk.telemetry)} runs"
    if options.plan:
        return call.show_plan({f"prune {where}": [f"remove {what}", *bulk.runs]})
    remove_bulk(bulk, runtime)
    runtime.console.line(f"Removed from {where}: {what}")
    return {"runs": bulk.runs, "files_removed": len(bulk.files)}
