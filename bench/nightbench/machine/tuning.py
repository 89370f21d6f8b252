"""Tunes the GPUs in use. Every change is in the journal before it is made."""

import itertools
import math
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from nightbench.base import signals
from nightbench.base.errors import GpuFailure, failing_as
from nightbench.guard.journal import Entry, boot_id
from nightbench.guard.runtime import Runtime
from nightbench.machine import locks
from nightbench.machine.leftovers import STANDING_NOTE
from nightbench.machine.selection import Selection, exclusive
from nightbench.model.conditions import Clocks
from nightbench.model.driver import (
    APP_CLOCKS,
    LOCKED_CLOCK,
    PERSISTENCE,
    POWER_LIMIT,
    UNTUNED,
    Driver,
    Gpu,
    Limits,
    NotAvailable,
    Refused,
    Tuning,
    Value,
)
from nightbench.model.run import GpuRecord, Run

# The stored runs, newest first. They are read only when they are needed.
EarlierRuns = Callable[[], Iterable[Run]]

# Default application clocks, which new drivers no longer report. The first match wins.
_BY_MODEL = {r"\bA100\b(?!.*PCIe).*80GB": 1275, r"\bA100\b(?!.*PCIe)": 1095, r"\bV100-SXM2\b": 1312, r"\bT4\b": 585}
_SUSTAINABLE_SHARE = 0.75
_SEARCHED_FOR_THIS_HOST = 50


def choose_tuning(gpu: Gpu, asked: Clocks, driver: Driver, earlier: EarlierRuns) -> Tuning:
    tuning, limits = Tuning(), driver.limits(gpu.uuid)

    def snapped(what: str, wanted: int, steps: list[int]) -> int:
        step = nearest_step(wanted, steps)
        if not steps:
            tuning.reasons.append(f"the card lists no steps, so the {what} of {wanted} MHz is passed on as it is")
        elif step != wanted:
            problem = f"{wanted} MHz is not one of the card's {what} steps"
            tuning.reasons.append(f"{problem}: snapped to the nearest, {step} MHz")
        return step

    if watts := asked.power_limit:
        low, high = limits.milliwatts or (0, math.inf)
        if not low <= watts * 1000 <= high:
            raise GpuFailure(f"{gpu} takes a power limit of {low / 1000:g} to {high / 1000:g} W, not {watts}")
        tuning.settings[POWER_LIMIT] = watts * 1000
    if asked.clock:
        tuning.settings[LOCKED_CLOCK] = snapped("clock", asked.clock, _top_steps(limits))
    if asked.app_clocks:
        memory = snapped("memory clock", asked.app_clocks[0], list(limits.steps))
        sm = snapped("application clock", asked.app_clocks[1], limits.steps.get(memory, []))
        tuning.settings[APP_CLOCKS] = [memory, sm]
        try:
            driver.read(gpu.uuid, APP_CLOCKS)
        except NotAvailable:
            lock_instead_of_app_clocks(tuning)
    if not tuning.sm_mhz:
        clock, reason = _default_clock(gpu, limits, driver.inventory().driver, earlier)
        tuning.settings[LOCKED_CLOCK], tuning.clock_is_default = clock, True
        tuning.reasons.append(f"chose {clock} MHz: {reason}")
    return tuning


def lock_instead_of_app_clocks(tuning: Tuning) -> None:
    assert tuning.sm_mhz
    tuning.settings[LOCKED_CLOCK] = tuning.sm_mhz
    del tuning.settings[APP_CLOCKS]
    tuning.reasons.append(
        f"this card or driver has no application clocks, so the SM clock is locked at {tuning.sm_mhz} MHz instead, and "
        "the memory clock is left alone"
    )


def nearest_step(wanted: float, steps: list[int]) -> int:
    """The step nearest to `wanted`. Of two equally near, the lower: it is the easier to hold."""
    return min(steps, key=lambda step: (abs(step - wanted), step), default=int(wanted))


def _top_steps(limits: Limits) -> list[int]:
    return limits.steps[max(limits.steps)] if limits.steps else []


def _default_clock(gpu: Gpu, limits: Limits, version: str | None, earlier: EarlierRuns) -> tuple[int, str]:
    """For when the user names none: the clock, and why. Another clock is another series, so a history keeps its own."""
    steps = _top_steps(limits)
    if not (boost := max(steps, default=limits.boost_mhz)):
        raise GpuFailure(f"{gpu} reports no clocks to choose from. Give one with --clock")
    known = next((mhz for model, mhz in _BY_MODEL.items() if re.search(model, gpu.name, re.IGNORECASE)), None)
    usual = [nearest_step(mhz, steps) for mhz in (known, limits.default_mhz) if mhz and mhz < boost]
    best, *others = *usual, nearest_step(boost * _SUSTAINABLE_SHARE, steps)

    def got_by_default(run: Run, card: GpuRecord, clock: int) -> bool:
        if card.clock_is_default is not None:
            return card.clock_is_default
        # The run does not say. Any clock may have been the default of another driver, if ours reports none.
        may_be_any = not (usual or limits.default_mhz) and run.machine.driver != version
        return "clock" not in run.request.flags and (may_be_any or clock in (best, *others))

    found = (
        (clock, run.id, card.uuid == gpu.uuid or run.machine.host == socket.gethostname())
        for run in earlier()
        for card in [card for card in run.machine.gpus if card.name == gpu.name][:1]
        if isinstance(clock := (card.tuning or {}).get(LOCKED_CLOCK), int) and got_by_default(run, card, clock)
    )
    # Two runners with the same model may have begun at different clocks, so the newest run of this host comes first.
    kept = max(itertools.islice(found, _SEARCHED_FOR_THIS_HOST), key=lambda entry: entry[2], default=None)
    if kept and kept[0] != best:
        return kept[0], f"as in the run {kept[1]}, so that its series go on"
    if usual:
        return best, f"the card's default application clock, below its {boost} MHz boost"
    return best, f"{_SUSTAINABLE_SHARE:.0%} of the {boost} MHz boost, as a boost clock drops under load"


Tunings = dict[Gpu, Tuning]


def clock_policy(tunings: Mapping[Gpu, Tuning]) -> str:
    """The tunings in words. It is part of a series' key: runs under different policies are not compared."""
    return "; ".join(sorted(set(map(str, tunings.values())))) or UNTUNED


def plan_tuning(selection: Selection, runtime: Runtime, earlier: EarlierRuns) -> Tunings:
    if not selection.gpus:
        raise GpuFailure(f"there is no GPU to tune: {selection.why_none}")
    if any(gpu.is_partitioned for gpu in selection.gpus):
        raise GpuFailure("a card in MIG mode has one clock for all its users, so it is not tuned")
    settings, driver = runtime.settings, runtime.driver
    return {gpu: choose_tuning(gpu, settings.clocks_for(gpu.name), driver, earlier) for gpu in selection.gpus}


def describe_plan(tunings: Tunings) -> list[str]:
    return ["; ".join([f"set {gpu} to persistence mode, {new}", *new.reasons]) for gpu, new in tunings.items()]


def standing_tunings(selection: Selection, runtime: Runtime) -> Tunings:
    return {gpu: note for gpu in selection.gpus if (note := locks.standing_tuning(runtime.settings.lock_dir, gpu.uuid))}


@contextmanager
def tuned(selection: Selection, runtime: Runtime, earlier: EarlierRuns) -> Iterator[tuple[Selection, Tunings]]:
    """A run's use of the GPUs: taken and tuned inside the block, as before after it."""
    with exclusive(selection, runtime) as taken:
        try:
            yield taken, _tune_for_run(taken, runtime, earlier)
        finally:
            _restore(runtime)


def _tune_for_run(selection: Selection, runtime: Runtime, earlier: EarlierRuns) -> Tunings:
    settings, standing = runtime.settings, standing_tunings(selection, runtime)
    for gpu, note in standing.items():
        _accept_standing(gpu, note, runtime, earlier)
    rest = replace(selection, gpus=[gpu for gpu in selection.gpus if gpu not in standing])
    if settings.tune == "off" or (standing and not rest.gpus) or (settings.device, settings.tune) == ("cpu", "auto"):
        return standing
    try:
        return standing | _apply(plan_tuning(rest, runtime, earlier), runtime)
    except GpuFailure as failure:
        _restore(runtime)
        if settings.tune == "require":
            raise
        runtime.console.warn(f"going on untuned: {failure}")
        return standing


def _accept_standing(gpu: Gpu, note: Tuning, runtime: Runtime, earlier: EarlierRuns) -> None:
    found, asked = f"{gpu} was tuned by {note.user} with tune-gpu ({note})", runtime.settings.clocks_for(gpu.name)
    asks_for_some = runtime.settings.tune != "off" and any(getattr(asked, name) for name in Clocks.model_fields)
    if not asks_for_some or choose_tuning(gpu, asked, runtime.driver, earlier).settings == note.settings:
        runtime.console.say(f"{found}, and is left so")
    elif runtime.settings.tune == "require":
        raise GpuFailure(f"{found}, not as this run asks. Run `reset-gpu` first")
    else:
        runtime.console.warn(f"{found}, and is left so: this run's clock settings were not applied")


def tune_and_hold(selection: Selection, runtime: Runtime, earlier: EarlierRuns, ends_with_chain: bool) -> Tunings:
    """Lock and tune the GPUs until the guard closes. Later runs find the note, and leave the GPUs so.

    Unless it `ends_with_chain`, the tuning outlasts the guard. Until the journal says so, any ending undoes all of it.
    """
    plan, guard = plan_tuning(selection, runtime, earlier), runtime.guard
    guard.until_closed.enter_context(exclusive(selection, runtime, wait_for_work=False))
    standing = standing_tunings(selection, runtime)
    with failing_as(GpuFailure, "record the tuning"):
        for gpu, new in _apply(plan, runtime).items():
            before = standing.get(gpu)
            _journal(gpu, STANDING_NOTE, before and vars(before), runtime)
            settings = (before.settings if before else {}) | new.settings
            note = Tuning(settings, new.clock_is_default, locks.user_name(), ends_with_chain)
            locks.note_standing_tuning(runtime.settings.lock_dir, gpu.uuid, vars(note))
        guard.keep()
        if guard.journal and not ends_with_chain:
            guard.journal.make_standing()
    return plan


def _apply(plan: Tunings, runtime: Runtime) -> Tunings:
    for gpu, tuning in plan.items():
        # Set even where it is already on: that proves our permission before the locked clock, which cannot
        # be read back, enters the journal.
        with suppress(NotAvailable):
            _change(gpu, PERSISTENCE, 1, runtime)
        if APP_CLOCKS in tuning.settings:
            try:
                _change(gpu, APP_CLOCKS, tuning.settings[APP_CLOCKS], runtime)
            except NotAvailable:  # a driver may still report them, and refuse to set them
                lock_instead_of_app_clocks(tuning)
        for setting, value in tuning.settings.items():
            if setting != APP_CLOCKS:
                _change(gpu, setting, value, runtime)
        runtime.console.say("\n  ".join([f"{gpu}: {tuning}", *tuning.reasons]))
    return plan


def _change(gpu: Gpu, setting: str, value: Value, runtime: Runtime) -> None:
    driver, standing = runtime.driver, locks.standing_tuning(runtime.settings.lock_dir, gpu.uuid) or Tuning()
    try:
        previous = standing.settings.get(setting) if setting == LOCKED_CLOCK else driver.read(gpu.uuid, setting)
        entry = _journal(gpu, setting, previous, runtime)
        try:
            driver.change(gpu.uuid, setting, value, runtime.guard.run_briefly)
        except Refused:
            entry.finish()
            raise
        if setting != LOCKED_CLOCK and (now := driver.read(gpu.uuid, setting)) != value:
            raise GpuFailure(f"the driver took {value}, but reports {now}")
    except GpuFailure as failure:
        kind = NotAvailable if isinstance(failure, NotAvailable) else GpuFailure
        raise kind(f"cannot set the {setting} of {gpu}: {failure}") from failure


def _journal(gpu: Gpu, setting: str, previous: object, runtime: Runtime) -> Entry:
    place = {"uuid": gpu.uuid, "boot_id": boot_id(), "lock_dir": str(runtime.settings.lock_dir)}
    with failing_as(GpuFailure, "write the undo journal"):
        return runtime.guard.record("gpu", setting=setting, previous=previous, **place)


def _restore(runtime: Runtime) -> None:
    """Undo this task's GPU settings. What fails stays in the journal, to be tried again when the task ends."""
    with signals.deferred():
        entries = [entry for entry in runtime.guard.entries_of_task() if entry.kind == "gpu"]
        if entries and not runtime.guard.undo(entries).failed:
            runtime.console.say("GPU settings restored")
