"""Finishes the journals of owners that died together with their guardians."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from nightbench.base.console import Console
from nightbench.base.errors import CleanupIncomplete, GpuFailure
from nightbench.guard.client import Guard
from nightbench.guard.journal import Entry, boot_id, dead_journals
from nightbench.guard.undo import Outcome, RunCommand
from nightbench.machine.drivers import driver
from nightbench.machine.locks import GpuLock, note_standing_tuning
from nightbench.model.driver import LOCKED_CLOCK, NotAvailable

STANDING_NOTE = "tuning note"


def restore(entry: dict[str, Any], run: RunCommand) -> None:
    uuid, setting, previous = entry["uuid"], entry["setting"], entry["previous"]
    if entry["boot_id"] != boot_id():
        return  # a reboot has reset the card, and what is set now is someone else's
    if setting == STANDING_NOTE:
        note_standing_tuning(Path(entry["lock_dir"]), uuid, previous)
    elif setting == LOCKED_CLOCK:
        with suppress(NotAvailable):  # then it cannot have been locked either
            driver.change(uuid, setting, previous, run)
    elif driver.read(uuid, setting) != previous:
        driver.change(uuid, setting, previous, run)
        if (now := driver.read(uuid, setting)) != previous:
            raise GpuFailure(f"it is still {now}, not {previous}")


def leftover_entries(state_dir: Path) -> Iterator[Entry]:
    for journal in dead_journals(state_dir, tidy=False):
        yield from journal.entries()


def finish_leftovers(
    guard: Guard,
    state_dir: Path,
    *,
    standing: bool = False,
    wanted: Callable[[Entry], bool] = lambda _: True,
) -> Outcome:
    """`standing` includes what `tune-gpu` set."""
    outcome = Outcome()
    for journal in dead_journals(state_dir):
        entries = [entry for entry in (journal.entries() if standing else journal.due()) if wanted(entry)]
        with ExitStack() as locks:
            busy = _lock_gpus(entries, locks)
            for entry in entries:
                if entry.data.get("uuid") in busy:
                    outcome.postponed.append(
                        f"{guard.table.describe(entry)}: {busy[entry.data['uuid']]} is using the GPU"
                    )
            outcome.extend(guard.undo([entry for entry in entries if entry.data.get("uuid") not in busy]))
    return outcome


def _lock_gpus(entries: list[Entry], locks: ExitStack) -> dict[str, str]:
    """Returns who holds each GPU that a live run is using. Its settings must not move under that run."""
    busy = {}
    wanted = {(entry.data["uuid"], entry.data["lock_dir"]) for entry in entries if entry.kind == "gpu"}
    for uuid, lock_dir in sorted(wanted):
        lock = GpuLock(Path(lock_dir), uuid)
        locks.callback(lock.release)
        if not lock.try_acquire():
            busy[uuid] = lock.holder()
    return busy


def finish_earlier_cleanups(guard: Guard, state_dir: Path, console: Console) -> None:
    outcome = finish_leftovers(guard, state_dir)
    if outcome.undone:
        console.step("Cleanup after an earlier run")
        console.say("\n".join(outcome.undone))
    # Someone else's trouble does not stop this run, unless it is with a GPU that this run needs.
    outcome.postponed.clear()
    try:
        outcome.raise_if_incomplete()
    except CleanupIncomplete as incomplete:
        console.warn(f"after an earlier run, {incomplete}")
