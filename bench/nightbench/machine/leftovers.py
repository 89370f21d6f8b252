"""Restores GPU settings from the journal, and finishes the journals of tasks that died with their guardians."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from nightbench.base.console import Console
from nightbench.base.errors import CleanupIncomplete, GpuFailure
from nightbench.guard.client import Guard
from nightbench.guard.journal import Entry, Outcome, RunCommand, boot_id, dead_journals
from nightbench.machine.locks import DeviceLock, note_standing_tuning
from nightbench.model.driver import LOCKED_CLOCK, Driver, NotAvailable

STANDING_NOTE = "tuning note"


def restore(driver: Driver, entry: dict[str, Any], run: RunCommand) -> None:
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
    guard: Guard, state_dir: Path, wanted: Callable[[Entry], bool] = lambda _: True, standing: bool = False
) -> Outcome:
    """Undo what dead tasks left, and with `standing` what `tune-gpu` set. A GPU that a run is using is left alone."""
    outcome = Outcome()
    for journal in dead_journals(state_dir):
        entries = list(filter(wanted, journal.entries() if standing else journal.due()))
        cards = {entry.data["uuid"]: Path(entry.data["lock_dir"]) for entry in entries if entry.kind == "gpu"}
        with ExitStack() as held:
            holders = {uuid: DeviceLock(folder, uuid, held).holder for uuid, folder in cards.items()}
            for entry in entries:
                if holder := holders.get(entry.data.get("uuid", "")):
                    outcome.postponed.append(f"{guard.table.describe(entry)}: {holder} is using the GPU")
            outcome.extend(guard.undo([entry for entry in entries if not holders.get(entry.data.get("uuid", ""))]))
    return outcome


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
