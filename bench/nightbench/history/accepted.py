"""What `check --accept` has acknowledged. One file for each time, so that two people never overwrite each other."""

from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.errors import BadInput, RunFailure, failing_as
from nightbench.history import store
from nightbench.model.series import CaseHistory

FOLDER, _FORMAT = "accepted", 1

# By series, each with its `kind` (shift, drift, news or retired) and the time of the `run` that it concerns.
# Newer entries also say `what` was accepted.
Accepted = dict[str, list[dict[str, Any]]]


def files_in(results: Path) -> list[Path]:
    return sorted((results / FOLDER).glob("[!.]*.json"))


def load_accepted(results: Path) -> Accepted:
    accepted: Accepted = {}
    for path in files_in(results):
        content = files.read_json_object(path) or {}
        series = content.get("series")
        if content.get("format") != _FORMAT or not isinstance(series, dict) or not all(map(_is_entry, series.values())):
            raise BadInput(f"{path} is damaged, or from a newer nightbench. Without it, its shifts would alert again")
        for name, entry in series.items():
            accepted.setdefault(name, []).append(entry)
    return accepted


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("kind", "run"))


def entries_for(accepted: Accepted, history: CaseHistory, metric: str | None, suffix: str = "") -> list[dict[str, Any]]:
    """Also those that were stored under the series' former names."""
    found: list[dict[str, Any]] = []
    for setting in {history.setting, *history.former} if accepted else ():
        found += accepted.get(history.series(metric, setting) + suffix, [])
        if setting.apart:  # the older entries did not tell such series apart
            shared = accepted.get(history.series(metric, setting._replace(apart="")) + suffix, [])
            found += [entry for entry in shared if "what" not in entry]
    return found


def save_accepted(entries: dict[str, dict[str, Any]], results: Path) -> Path:
    path = results / FOLDER / f"{store.new_id('accepted')}.json"
    with failing_as(RunFailure, f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(path, {"format": _FORMAT, "series": entries})
    return path
