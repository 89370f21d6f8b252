"""Where the guardian starts: above all floors, as it needs each one's undo step.

Every task waits for a guardian to start, so an owner is imported only when its step is due.
"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nightbench.guard import guardian, journal
from nightbench.guard.journal import RunCommand, Step, UndoTable

if TYPE_CHECKING:
    from nightbench.model.driver import Driver


def _remove_container(data: dict[str, Any], run: RunCommand) -> None:
    from nightbench.envs.container import remove_container

    remove_container(data, run)


def _cancel_jobs(data: dict[str, Any], run: RunCommand) -> None:
    from nightbench.ci.slurm import cancel_jobs

    cancel_jobs(data, run)


def open_driver() -> "Driver":
    """The one place that chooses the GPU driver, for a chain and for its guardian. NVIDIA's is the only one so far."""
    from nightbench.machine.nvml import Nvidia

    return Nvidia()


def _restore_gpu(driver: "Driver | None", data: dict[str, Any], run: RunCommand) -> None:
    from nightbench.machine.leftovers import restore

    restore(driver or open_driver(), data, run)


def _close_run(data: dict[str, Any], _: RunCommand) -> None:
    from nightbench.history.store import close_abandoned

    close_abandoned(Path(data["folder"]))


def undo_table(driver: "Driver | None" = None) -> UndoTable:
    # A workload must be gone before its clocks change, and deleting temporary files makes room for the run record on a
    # full disk.
    steps = {
        "processes": Step("end leftover processes", journal.end_processes),
        "container": Step("remove container {name}", _remove_container),
        "slurm": Step("cancel the Slurm jobs named {name}", _cancel_jobs),
        "command": Step("run `{text}`", journal.run_command),
        "gpu": Step("restore {setting} of {uuid}", partial(_restore_gpu, driver)),
        "path": Step("remove {path}", journal.remove_path),
        "run": Step("close the record of {folder}", _close_run),
    }
    return UndoTable(steps, guardian_module=__name__)


def main() -> None:
    guardian.keep_watch(undo_table())
