"""What `exclude` keeps out of every baseline. Each decision is a new file, so that two people never collide."""

from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.errors import BadInput, RunFailure, failing_as
from nightbench.base.masking import mask
from nightbench.history import store

FOLDER, _FORMAT = "excluded", 1


def excluded_runs(results: Path) -> dict[str, str]:
    """By the run's id, why."""
    return {note["run"]: note["why"] for note in _in_force(results).values()}


def save_exclusion(run: str, why: str | None, results: Path) -> Path:
    """With no `why` the run counts again. The note names those that it replaces, so no clock decides their order."""
    names = [name for name, note in _in_force(results).items() if note["run"] == run]
    path = results / FOLDER / f"{store.new_id(FOLDER)}.json"
    with failing_as(RunFailure, f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(path, {"format": _FORMAT, "run": run, "why": mask(why or ""), "replaces": names})
    return path


def _in_force(results: Path) -> dict[str, dict[str, Any]]:
    notes = {path.name: _read(path) for path in sorted((results / FOLDER).glob("[!.]*.json"))}
    replaced = {str(name) for note in notes.values() for name in note["replaces"]}
    return {name: note for name, note in notes.items() if note["why"] and name not in replaced}


def _read(path: Path) -> dict[str, Any]:
    note, shapes = files.read_json_object(path) or {}, {"run": str, "why": str, "replaces": list}
    if note.get("format") != _FORMAT or not all(isinstance(note.get(key), kind) for key, kind in shapes.items()):
        raise BadInput(f"{path} is damaged, or from a newer nightbench. Without it, an excluded run might count again")
    return note
