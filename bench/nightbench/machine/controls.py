"""Restores one GPU setting from its journal entry."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from nightbench.base.errors import GpuFailure
from nightbench.guard.journal import boot_id
from nightbench.guard.undo import RunCommand
from nightbench.machine.drivers import driver
from nightbench.machine.locks import note_standing_tuning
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
