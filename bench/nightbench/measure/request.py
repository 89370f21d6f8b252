"""What one side is asked to measure, and the way back to that from a stored run."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from nightbench.base.errors import BadInput
from nightbench.base.masking import MASK
from nightbench.envs.swap import BASE, SWAPPED
from nightbench.history.store import read_run
from nightbench.machine.drivers import driver
from nightbench.model.driver import APP_CLOCKS, LOCKED_CLOCK, POWER_LIMIT
from nightbench.model.run import Run

DEFAULT_ENV = "pinned"
# A run stores these fields of its request, and these of its settings, which bear on the numbers.
_ASKED = ("env", "python", "suites", "assignments", "only", "date", "skip_finished", "shard", "machine")
REMEMBERED_FLAGS = ("device", "installer", "tune", "gpus", "clock", "app_clocks", "power_limit")


@dataclass(frozen=True)
class Stored:
    folder: Path
    run: Run


@dataclass(frozen=True)
class Request:
    env: str | None = None
    python: str | None = None
    suites: Sequence[str] = ()
    assignments: Sequence[str] = ()
    only: Sequence[str] = ()
    date: str | None = None
    skip_finished: bool = False
    shard: str | None = None
    machine: str | None = None

    label: str = ""  # of one side among several
    commit: str | None = None  # none for the working tree
    variant: str | None = None  # of a spec that has a swap; none for both
    cwd: Path | None = None  # where its relative paths start, if not here
    flags: Mapping[str, object] = field(default_factory=dict)  # settings; the task's own flags win over them
    revisions: Mapping[str, str] = field(default_factory=dict)  # by model
    is_resumed: bool = False  # then it goes on in its own project, wherever the task was started
    repeats: Stored | None = None  # the run whose packages and code are to be measured again

    def as_asked(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ASKED}

    def overridden_by(self, given: "Request") -> Self:
        changes = {name: value for name, value in given.as_asked().items() if value}
        if given.env or given.python:
            changes = {"env": None, "python": None, "date": None} | changes
        return dataclasses.replace(self, **changes)

    def require_no_secret_was_lost(self) -> None:
        if any(MASK in assignment for assignment in self.assignments):
            raise BadInput("a --set of that run held a secret, which was not stored. Give its --set flags again")


def stored_request(folder: Path) -> Request:
    """Asks for the same again: the run's lock or interpreter, its code, suites, model revisions, GPUs and clocks."""
    run = read_run(folder)
    asked = run.request
    if run.is_ingested:
        raise BadInput(
            f"{folder.name} was read from another tool's output: there is nothing to resume or to measure again"
        )
    environment = run.environment
    if not environment.python:
        raise BadInput(
            f"the environment of the run {folder.name} did not build, so it measured nothing. Run `bench` anew"
        )
    models = [case.details["checkpoint"] for case in run.cases if "checkpoint" in case.details]
    revisions = {model["model"]: model["revision"] for model in models} | environment.checkpoints
    return Request(
        **{name: getattr(asked, name) for name in _ASKED},
        label=folder.name,
        variant=SWAPPED if environment.swapped or run.variant == SWAPPED else BASE,
        cwd=Path(asked.cwd) if asked.cwd else None,
        flags=_same_gpus(run) | _same_clocks(run),
        revisions={model: commit for model, commit in revisions.items() if commit},
        repeats=Stored(folder, run),
    )


def _same_gpus(run: Run) -> dict[str, object]:
    flags = dict(run.request.flags)
    used = [gpu.uuid for gpu in run.machine.gpus]
    # The variable is how a scheduler says which cards are ours today.
    may_choose = (
        "gpus" not in flags and "CUDA_VISIBLE_DEVICES" not in os.environ and ":" not in str(flags.get("device"))
    )
    if used and may_choose and {gpu.uuid for gpu in driver.inventory().gpus}.issuperset(used):
        flags["gpus"] = ",".join(used)
    return flags


def _same_clocks(run: Run) -> dict[str, object]:
    """What was set counts, whoever set it: a flag, a setting, the default or `tune-gpu`."""
    tunings = [gpu.tuning for gpu in run.machine.gpus]
    if not tunings or tunings[0] is None or any(tuning != tunings[0] for tuning in tunings):
        return {}
    if not (tuning := tunings[0]):
        return {"tune": "off"} if any(not case.status.is_unfinished for case in run.cases) else {}
    watts = limit // 1000 if isinstance(limit := tuning.get(POWER_LIMIT), int) else None
    found = {"clock": tuning.get(LOCKED_CLOCK), "app_clocks": tuning.get(APP_CLOCKS), "power_limit": watts}
    return {name: value for name, value in found.items() if value}
