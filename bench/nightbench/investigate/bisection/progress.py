"""What a bisection has found so far. It is plain JSON, so that it can go on after a stop, also on another machine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from nightbench.base import files
from nightbench.base.errors import RunFailure, failing_as
from nightbench.base.masking import mask_document
from nightbench.history import store
from nightbench.model.run import Run

_FORMAT = 1


@dataclass(frozen=True)
class Marked:
    mark: str  # good, bad or skipped
    reason: str
    run: Run | None = None
    against: str | None = None  # the run of the good end that was measured beside it


@dataclass
class Progress:
    target: dict[str, Any] | None = None  # the verdict between the two ends that is being traced
    only: str = ""
    marks: dict[str, str] = field(default_factory=dict)
    steps: dict[str, dict[str, Any]] = field(default_factory=dict)
    trials: dict[str, dict[str, str]] = field(default_factory=dict)  # of packages and defaults: the mark and reason

    @classmethod
    def of(cls, state: dict[str, Any] | None) -> Self:
        progress = cls(**state["progress"]) if state and state.get("format") == _FORMAT else cls()
        # What did not install is tried again: the cause may have been this machine's.
        progress.marks = {
            name: mark for name, mark in progress.marks.items() if mark != "skipped" or progress.steps[name]["run"]
        }
        return progress

    def state(self) -> dict[str, Any]:
        return {"format": _FORMAT, "progress": mask_document(vars(self))}

    def note(self, name: str, outcome: Marked) -> None:
        run = outcome.run
        self.marks[name] = outcome.mark
        self.steps[name] = {
            "reason": outcome.reason,
            "run": run and run.id,
            "against": outcome.against,
            "packages": run.environment.packages if run else {},
            "torch_commit": run and run.environment.torch_commit,
            "commit": run and run.source.sha,
        }


def state_file(identity: object, results: Path) -> Path:
    return results / ".bisections" / f"{files.short_digest(identity)}.json"


def save_state(path: Path, state: dict[str, Any]) -> None:
    with failing_as(RunFailure, f"write {path}"):
        store.make_results_folder(path.parents[1])
        path.parent.mkdir(exist_ok=True)
        files.write_json(path, state)
