"""Tunes the GPUs in use. Every change is in the journal before it is made."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from nightbench.errors import GpuFailure, failing_as
from nightbench.gpu import controls, locks, nvml
from nightbench.gpu.controls import LOCKED_CLOCK, PERSISTENCE, STANDING_NOTE
from nightbench.gpu.nvml import Gpu
from nightbench.gpu.selection import Selection
from nightbench.gpu.targets import Targets, choose_targets, describe
from nightbench.guard import signals
from nightbench.guard.journal import Entry, boot_id
from nightbench.guard.leftovers import finish_leftovers
from nightbench.runtime import Runtime
from nightbench.specs.settings import Clocks

UNTUNED = "untuned"


@dataclass
class Tuning:
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by UUID

    @property
    def policy(self) -> str:
        """Part of a series' identity: runs under different policies are not compared."""
        return "; ".join(sorted({describe(settings) for settings in self.settings.values()})) or UNTUNED


@contextmanager
def exclusive(selection: Selection, runtime: Runtime) -> Iterator[None]:
    """Hold the GPUs' locks, and first undo what a dead run left on them."""
    gpus = [] if selection.has_mig else selection.gpus
    with locks.holding(gpus, runtime):
        if uuids := {gpu.uuid for gpu in gpus}:
            outcome = finish_leftovers(
                runtime.guard, runtime.settings.state_dir, wanted=lambda e: e.data.get("uuid") in uuids, held_gpus=uuids
            )
            # A later replay of those entries would undo this run's own tuning, or restore the wrong values.
            outcome.raise_if_incomplete()
        yield


@contextmanager
def tuned(selection: Selection, runtime: Runtime) -> Iterator[Tuning]:
    """The chain's use of the GPUs: locked and tuned inside the block, as before after it."""
    with exclusive(selection, runtime):
        try:
            yield _tune_for_chain(selection, runtime)
        finally:
            with signals.deferred():
                _restore(runtime)


def _tune_for_chain(selection: Selection, runtime: Runtime) -> Tuning:
    settings, console = runtime.settings, runtime.console
    tuning = Tuning()
    for gpu in selection.gpus:
        if note := locks.standing_tuning(settings.lock_dir, gpu.uuid):
            tuning.settings[gpu.uuid] = note["settings"]
            _accept_standing(gpu, note, runtime)
    if settings.tune == "off" or (selection.gpus and len(tuning.settings) == len(selection.gpus)):
        return tuning
    if settings.device == "cpu" and settings.tune == "auto":
        return tuning
    try:
        untouched = [gpu for gpu in selection.gpus if gpu.uuid not in tuning.settings]
        tuning.settings |= _apply(plan_tuning(selection, runtime, untouched), runtime)
    except GpuFailure as failure:
        _restore(runtime)
        if settings.tune == "require":
            raise
        console.warn(f"going on untuned: {failure}")
    return tuning


def _is_explicit(clocks: Clocks) -> bool:
    return bool(clocks.clock or clocks.app_clocks or clocks.power_limit)


def _accept_standing(gpu: Gpu, note: dict[str, Any], runtime: Runtime) -> None:
    found = f"{gpu} was tuned by {note.get('user')} with tune-gpu ({describe(note['settings'])})"
    asked = runtime.settings.clocks_for(gpu.name)
    if (
        runtime.settings.tune == "off"
        or not _is_explicit(asked)
        or choose_targets(gpu, asked).settings == note["settings"]
    ):
        runtime.console.say(f"{found}, and is left so")
    elif runtime.settings.tune == "require":
        raise GpuFailure(f"{found}, not as this run asks. Run `reset-gpu` first")
    else:
        runtime.console.warn(f"{found}, and is left so: this run's clock settings were not applied")


def plan_tuning(selection: Selection, runtime: Runtime, gpus: list[Gpu] | None = None) -> dict[Gpu, Targets]:
    if not selection.gpus:
        raise GpuFailure(f"there is no GPU to tune: {selection.why_none}")
    if selection.has_mig or any(nvml.is_in_mig_mode(gpu.uuid) for gpu in selection.gpus):
        raise GpuFailure("a card in MIG mode has one clock for all its users, so it is not tuned")
    return {gpu: choose_targets(gpu, runtime.settings.clocks_for(gpu.name)) for gpu in gpus or selection.gpus}


def tune_until_reset(selection: Selection, runtime: Runtime) -> Tuning:
    """Until the journal is marked as standing, any ending undoes all of it."""
    plan = plan_tuning(selection, runtime)
    lock_dir = runtime.settings.lock_dir
    with exclusive(selection, runtime):
        try:
            tuning = Tuning(_apply(plan, runtime))
            with failing_as(GpuFailure, "record the tuning"):
                for gpu in plan:
                    earlier = locks.standing_tuning(lock_dir, gpu.uuid)
                    _journal(gpu, STANDING_NOTE, earlier, runtime)
                    settings = (earlier["settings"] if earlier else {}) | tuning.settings[gpu.uuid]
                    note = {"boot_id": boot_id(), "user": locks.user_name(), "settings": settings}
                    locks.note_standing_tuning(lock_dir, gpu.uuid, note)
                assert runtime.guard.journal
                runtime.guard.journal.make_standing()
        finally:
            with signals.deferred():
                _restore(runtime)
    return tuning


def _apply(plan: dict[Gpu, Targets], runtime: Runtime) -> dict[str, dict[str, Any]]:
    for gpu, targets in plan.items():
        # Set even where it is already on: that proves our permission before the locked clock, which cannot
        # be read back, enters the journal.
        with suppress(controls.NotAvailable):
            _change(gpu, PERSISTENCE, 1, runtime)
        for setting, value in targets.settings.items():
            _change(gpu, setting, value, runtime)
        runtime.console.say("\n  ".join([f"{gpu}: {describe(targets.settings)}", *targets.reasons]))
    return {gpu.uuid: targets.settings for gpu, targets in plan.items()}


def _change(gpu: Gpu, setting: str, value: Any, runtime: Runtime) -> None:
    entry = None
    try:
        if setting == LOCKED_CLOCK:
            standing = locks.standing_tuning(runtime.settings.lock_dir, gpu.uuid)
            previous = standing["settings"].get(LOCKED_CLOCK) if standing else None
        else:
            previous = controls.read(gpu.uuid, setting)
        with failing_as(GpuFailure, "write the undo journal"):
            entry = _journal(gpu, setting, previous, runtime)
        controls.change(gpu.uuid, setting, value, runtime.guard.run_briefly)
        if setting != LOCKED_CLOCK and (now := controls.read(gpu.uuid, setting)) != value:
            raise GpuFailure(f"the driver took {value}, but reports {now}")
    except GpuFailure as failure:
        if entry and isinstance(failure, controls.Refused):
            entry.finish()
        raise type(failure)(f"cannot set the {setting} of {gpu}: {failure}") from failure


def _journal(gpu: Gpu, setting: str, previous: Any, runtime: Runtime) -> Entry:
    lock_dir = str(runtime.settings.lock_dir)
    return runtime.guard.record(
        "gpu", uuid=gpu.uuid, setting=setting, previous=previous, boot_id=boot_id(), lock_dir=lock_dir
    )


def _restore(runtime: Runtime) -> None:
    """What fails here stays in the journal, and is tried once more and reported when the task ends."""
    assert runtime.guard.journal
    entries = [entry for entry in runtime.guard.journal.due() if entry.kind == "gpu"]
    if entries and not runtime.guard.undo(entries).failed:
        runtime.console.say("GPU settings restored")
