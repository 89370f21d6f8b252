"""What one side is asked to measure, and the way back to that from a stored run."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Self

from nightbench.base.errors import BadInput
from nightbench.envs.swap import BASE, SWAPPED
from nightbench.guard.runtime import Runtime
from nightbench.history.store import read_run
from nightbench.model.conditions import Conditions, given_again
from nightbench.model.driver import APP_CLOCKS, LOCKED_CLOCK, POWER_LIMIT
from nightbench.model.run import PackageAt, Run
from nightbench.specs.settings import Settings, load_settings

DEFAULT_ENV = "pinned"
_USED_GPUS = "used gpus"  # among the flags of a stored run: the value for --gpus, if nothing else chooses


@dataclass(frozen=True)
class Stored:
    folder: Path
    run: Run


@dataclass(frozen=True)
class Request:
    """A run stores the fields above `KW_ONLY` as they were asked for."""

    env: str | None = None
    python: str | None = None
    suites: Sequence[str] = ()
    assignments: Sequence[str] = ()
    only: Sequence[str] = ()
    date: str | None = None
    skip_finished: bool = False
    shard: str | None = None
    machine: str | None = None

    _: KW_ONLY
    label: str = ""  # of one side among several
    commit: str | None = None  # none for the working tree
    package: PackageAt | None = None  # to lay over the environment
    variant: str | None = None  # of a spec that has a swap; none for both
    cwd: Path | None = None  # where its relative paths start, if not here
    flags: Mapping[str, object] = field(default_factory=dict)  # settings; the task's own flags win over them
    revisions: Mapping[str, str] = field(default_factory=dict)  # by model
    is_resumed: bool = False  # then it goes on in its own project, wherever the task was started
    repeats: Stored | None = None  # the run whose packages and code are to be measured again

    @property
    def stored_run(self) -> Run:
        assert self.repeats
        return self.repeats.run

    def as_asked(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ASKED}

    def overridden_by(self, given: "Request") -> Self:
        changes = {name: value for name, value in given.as_asked().items() if value}
        if given.env or given.python:
            changes = {"env": None, "python": None, "date": None} | changes
        return dataclasses.replace(self, **changes)

    def settings(self, runtime: Runtime) -> Settings:
        """The task's settings, with this request's own project and conditions."""
        flags = {**self.flags, **runtime.settings.flags}
        # The variable is how a scheduler says which cards are ours today.
        is_chosen = "gpus" in flags or "CUDA_VISIBLE_DEVICES" in os.environ or ":" in str(flags.get("device"))
        used = str(flags.get(_USED_GPUS)).split(",")
        if not is_chosen and {gpu.uuid for gpu in runtime.driver.inventory().gpus}.issuperset(used):
            flags["gpus"] = flags[_USED_GPUS]
        own, names = load_settings(flags), ("root", "flags", "clocks", *Conditions.model_fields)
        return runtime.settings.model_copy(update={name: getattr(own, name) for name in names})


_ASKED = [each.name for each in dataclasses.fields(Request) if not each.kw_only]


def stored_request(folder: Path) -> Request:
    """Asks for the same again: the run's lock or interpreter, its code, suites, model revisions and conditions."""
    run = read_run(folder)
    asked, environment = run.request, run.environment
    if run.is_ingested:
        raise BadInput(f"{run.id} was read from another tool's output: there is nothing to resume or to measure again")
    if not environment.python:
        raise BadInput(f"the environment of the run {run.id} did not build, so it measured nothing. Run `bench` anew")
    models = [case.details["checkpoint"] for case in run.cases if "checkpoint" in case.details]
    revisions = {model["model"]: model["revision"] for model in models} | environment.checkpoints
    used = ",".join(gpu.uuid for gpu in run.machine.gpus)
    return Request(
        **{name: getattr(asked, name) for name in _ASKED if name != "skip_finished"},
        label=folder.name,
        package=asked.package,
        variant=SWAPPED if environment.swapped or run.variant == SWAPPED else BASE,
        cwd=Path(asked.cwd) if asked.cwd else None,
        flags=given_again(asked.conditions) | asked.flags | _same_clocks(run) | {_USED_GPUS: used},
        revisions={model: commit for model, commit in revisions.items() if commit},
        repeats=Stored(folder, run),
    )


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
