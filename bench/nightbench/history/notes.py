"""What `triage` has learnt and told, kept beside the runs.

Each note is a file that is written once, so runners that share a history never overwrite each other. Of the notes on
one subject, the one with the highest number counts.
"""

import json
from typing import Any

from nightbench.base import files, signals
from nightbench.base.errors import BadInput, RunFailure, failing_as
from nightbench.base.masking import mask_document
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.access import share

TRIAGE, NOTIFIED = "triage", "notified"
_FORMAT = 1


class Notes:
    def __init__(self, folder: str, runtime: Runtime) -> None:
        """Reads what is here. Opening the history brings the other runners' notes."""
        self._folder, self._runtime = runtime.settings.results / folder, runtime
        self._numbers: dict[str, int] = {}
        self.newest: dict[str, dict[str, Any]] = {}  # by subject
        for path in sorted(self._folder.glob("[!.]*.json")):
            note = files.read_json_object(path) or {}
            if note.get("format") != _FORMAT or not {"subject", "number", "content"} <= note.keys():
                raise BadInput(f"{path} is damaged, or from a newer nightbench. Without it, its work would be repeated")
            if note["number"] >= self._numbers.get(note["subject"], 0):
                self._numbers[note["subject"]], self.newest[note["subject"]] = note["number"], note["content"]

    def write(self, subject: str, content: dict[str, Any]) -> None:
        self._numbers[subject], self.newest[subject] = self._numbers.get(subject, 0) + 1, content
        note = {"format": _FORMAT, "subject": subject, "number": self._numbers[subject], "content": content}
        path = self._folder / f"{store.new_id('note')}.json"
        with signals.deferred(), failing_as(RunFailure, f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._runtime.guard.temporary(files.partial_name(path)) as partial:
                partial.write_text(json.dumps(mask_document(note), indent=1), "utf-8")
                partial.replace(path)
        share([path], self._runtime)
