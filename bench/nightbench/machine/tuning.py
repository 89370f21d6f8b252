"""Tunes the GPUs in use. Every change is in the journal before it is made."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from nightbench.base import signals
from nightbench.base.errors import GpuFailure, failing_as
from nightbench.guard.journal import Entry, boot_id
from nightbench.guard.runtime import Runtime
from nightbench.machine import locks
from nightbench.machine.default_clock import EarlierRuns, Targets, choose_targets, describe
from nightbench.machine.drivers import driver
from nightbench.machine.leftovers import STANDING_NOTE
from nightbench.machine.selection import Selection, exclusive
from nightbench.model.driver import APP_CLOCKS, LOCKED_CLOCK, PERSISTENCE, Gpu, NotAvailable, Refused
from nightbench.specs.settings import Clocks

UNTUNED = "untuned"


@dataclass
class Tuning:
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by UUID
    by_default: set[str] = field(default_factory=set)  # the UUIDs whose clock no one asked for

    def add(self, applied: dict[Gpu, Targets]) -> None:
        self.settings |= {gpu.uuid: targets.settings for gpu, targets in applied.items()}
        self.by_default |= {gpu.uuid for gpu, targets in applied.items() if targets.clock_is_default}

    @property
    def holds_a_clock(self) -> bool:
        return any(LOCKED_CLOCK in settings or APP_CLOCKS in settings for settings in self.settings.values())

    @property
    def policy(self) -> str:
        """Part of a series' identity: runs under different policies are not compared."""
        return "; ".join(sorted({describe(settings) for settings in self.settings.values()})) or UNTUNED


@contextmanager
def tuned(selection: Selection, runtime: Runtime, earlier: EarlierRuns) -> Iterator[tuple[Selection, Tuning]]:
    """A run's use of the GPUs: taken and tuned inside the block, as before after it."""
    with exclusive(selection, runtime) as taken:
        try:
            yield taken, _tune_for_run(taken, runtime, earlier)
        finally:
            with signals.deferred():
                _restore(runtime)


def _tune_for_run(selection: Selection, runtime: Runtime, earlier: EarlierRuns) -> Tuning:
    settings, console = runtime.settings, runtime.console
    tuning = Tuning()
    for gpu in selection.gpus:
        if note := locks.standing_tuning(settings.lock_dir, gpu.uuid):
            tuning.settings[gpu.uuid] = note["settings"]
            tuning.by_default |= {gpu.uuid} if note.get("clock_is_default") else set()
            _accept_standing(gpu, note, runtime, earlier)
    if settings.tune == "off" or (selection.gpus and len(tuning.settings) == len(selection.gpus)):
        return tuning
    if settings.device == "cpu" and settings.tune == "auto":
        return tuning
    try:
        untouched = [gpu for gpu in selection.gpus if gpu.uuid not in tuning.settings]
        tuning.add(_apply(plan_tuning(selection, runtime, earlier, untouched), runtime))
    except GpuFailure as failure:
        _restore(runtime)
        if settings.tune == "require":
            raise
        console.warn(f"going on untuned: {failure}")
    return tuning


def _is_explicit(clocks: Clocks) -> bool:
    return bool(clocks.clock or clocks.app_clocks or clocks.power_limit)


def _accept_standing(gpu: Gpu, note: dict[str, Any], runtime: Runtime, earlier: EarlierRuns) -> None:
    found = f"{gpu} was tuned by {note.get('user')} with tune-gpu ({describe(note['settings'])})"
    asked = runtime.settings.clocks_for(gpu.name)
    if (
        runtime.settings.tune == "off"
        or not _is_explicit(asked)
        or choose_targets(gpu, asked, earlier).settings == note["settings"]
    ):
        runtime.console.say(f"{found}, and is left so")
    elif runtime.settings.tune == "require":
        raise GpuFailure(f"{found}, not as this run asks. Run `reset-gpu` first")
    else:
        runtime.console.warn(f"{found}, and is left so: this run's clock settings were not applied")


def plan_tuning(
    selection: Selection, runtime: Runtime, earlier: EarlierRuns, gpus: list[Gpu] | None = None
) -> dict[Gpu, Targets]:
    if not selection.gpus:
        raise GpuFailure(f"there is no GPU to tune: {selection.why_none}")
    if selection.has_mig or any(driver.is_partitioned(gpu.uuid) for gpu in selection.gpus):
        raise GpuFailure("a card in MIG mode has one clock for all its users, so it is not tuned")
    return {gpu: choose_targets(gpu, runtime.settings.clocks_for(gpu.name), earlier) for gpu in gpus or selection.gpus}


def tune_and_hold(selection: Selection, runtime: Runtime, earlier: EarlierRuns, ends_with_chain: bool) -> Tuning:
    """Locked and tuned until the guard closes. Later runs find the note, and leave the GPUs so.

    Unless it `ends_with_chain`, the tuning outlasts the guard. Until the journal says so, any ending undoes all of it.
    """
    plan, tuning = plan_tuning(selection, runtime, earlier), Tuning()
    with ExitStack() as held:
        held.enter_context(exclusive(selection, runtime, wait_for_work=False))
        try:
            tuning.add(_apply(plan, runtime))
            with failing_as(GpuFailure, "record the tuning"):
                for gpu, targets in plan.items():
                    _leave_note(gpu, targets, ends_with_chain, runtime)
        except BaseException:
            with signals.deferred():
                _restore(runtime)
            raise
        runtime.guard.until_closed.push(held.pop_all())
    runtime.guard.keep()
    if not ends_with_chain:
        assert runtime.guard.journal
        with failing_as(GpuFailure, "record the tuning"):
            runtime.guard.journal.make_standing()
    return tuning


def _leave_note(gpu: Gpu, targets: Targets, ends_with_chain: bool, runtime: Runtime) -> None:
    before = locks.standing_tuning(runtime.settings.lock_dir, gpu.uuid)
    _journal(gpu, STANDING_NOTE, before, runtime)
    note = {
        "boot_id": boot_id(),
        "user": locks.user_name(),
        "settings": (before["settings"] if before else {}) | targets.settings,
        "clock_is_default": targets.clock_is_default,
        "ends_with_chain": ends_with_chain,
    }
    locks.note_standing_tuning(runtime.settings.lock_dir, gpu.uuid, note)


def _apply(plan: dict[Gpu, Targets], runtime: Runtime) -> dict[Gpu, Targets]:
    for gpu, targets in plan.items():
        # Set even where it is already on: that proves our permission before the locked clock, which cannot
        # be read back, enters the journal.
        with suppress(NotAvailable):
            _change(gpu, PERSISTENCE, 1, runtime)
        if APP_CLOCKS in targets.settings:
            try:
                _change(gpu, APP_CLOCKS, targets.settings[APP_CLOCKS], runtime)
            except NotAvailable:  # a driver may still report them, and refuse to set them
                targets.lock_instead_of_app_clocks()
        for setting, value in targets.settings.items():
            if setting != APP_CLOCKS:
                _change(gpu, setting, value, runtime)
        runtime.console.say("\n  ".join([f"{gpu}: {describe(targets.settings)}", *targets.reasons]))
    return plan


def _change(gpu: Gpu, setting: str, value: Any, runtime: Runtime) -> None:
    entry = None
    try:
        if setting == LOCKED_CLOCK:
            standing = locks.standing_tuning(runtime.settings.lock_dir, gpu.uuid)
            previous = standing["settings"].get(LOCKED_CLOCK) if standing else None
        else:
            previous = driver.read(gpu.uuid, setting)
        with failing_as(GpuFailure, "write the undo journal"):
            entry = _journal(gpu, setting, previous, runtime)
        driver.change(gpu.uuid, setting, value, runtime.guard.run_briefly)
        if setting != LOCKED_CLOCK and (now := driver.read(gpu.uuid, setting)) != value:
            raise GpuFailure(f"the driver took {value}, but reports {now}")
    except GpuFailure as failure:
        if entry and isinstance(failure, Refused):
            entry.finish()
        raise type(failure)(f"cannot set the {setting} of {gpu}: {failure}") from failure


def _journal(gpu: Gpu, setting: str, previous: Any, runtime: Runtime) -> Entry:
    lock_dir = str(runtime.settings.lock_dir)
    return runtime.guard.record(
        "gpu", uuid=gpu.uuid, setting=setting, previous=previous, boot_id=boot_id(), lock_dir=lock_dir
    )


def _restore(runtime: Runtime) -> None:
    """What fails here stays in the journal, and is tried once more and reported when the task ends."""
    entries = [entry for entry in runtime.guard.entries_of_task() if entry.kind == "gpu"]
    if entries and not runtime.guard.undo(entries).failed:
        runtime.console.say("GPU settings restored")
