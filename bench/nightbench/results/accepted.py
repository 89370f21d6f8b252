"""What `check --accept` has acknowledged. One file for each time, so that two people never overwrite each other."""

from pathlib import Path
from typing import Any

from nightbench import files
from nightbench.errors import BadInput, RunFailure, failing_as
from nightbench.results import store

FOLDER, _FORMAT = "accepted", 1

# By series, each with its `kind` (shift, drift or news) and the time of the `run` that it concerns.
Accepted = dict[str, list[dict[str, Any]]]


def load_accepted(results: Path) -> Accepted:
    accepted: Accepted = {}
    for path in sorted((results / FOLDER).glob("*.json")):
        content = files.read_json_object(path) or {}
        if content.get("format") != _FORMAT or not isinstance(content.get("series"), dict):
            raise BadInput(f"{path} is damaged, or from a newer nightbench. Without it, its shifts would alert again")
        for series, entry in content["series"].items():
            accepted.setdefault(series, []).append(entry)
    return accepted


def save_accepted(entries: dict[str, dict[str, Any]], results: Path) -> Path:
    path = results / FOLDER / f"{store.new_id('accepted')}.json"
    with failing_as(RunFailure, f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(path, {"format": _FORMAT, "series": entries})
    return path
