"""Where the guardian starts: above all floors, as it needs each one's undo step.

Every task waits for a guardian to start, so an owner is imported only when its step is due.
"""

from pathlib import Path
from typing import Any

from nightbench.guard import guardian, undo
from nightbench.guard.undo import RunCommand, Step, UndoTable


def _remove_container(data: dict[str, Any], run: RunCommand) -> None:
    from nightbench.envs.container_removal import remove_container

    remove_container(data, run)


def _cancel_jobs(data: dict[str, Any], run: RunCommand) -> None:
    from nightbench.ci.slurm import cancel_jobs

    cancel_jobs(data, run)


def _restore_gpu(data: dict[str, Any], run: RunCommand) -> None:
    from nightbench.machine.leftovers import restore

    restore(data, run)


def _close_run(data: dict[str, Any], _: RunCommand) -> None:
    from nightbench.history.store import close_abandoned

    close_abandoned(Path(data["folder"]))


# A workload must be gone before its clocks change, and deleting temporary files makes room for the run record on a
# full disk.
UNDO_TABLE = UndoTable(
    {
        "processes": Step("end leftover processes", undo.end_processes),
        "container": Step("remove container {name}", _remove_container),
        "slurm": Step("cancel the Slurm jobs named {name}", _cancel_jobs),
        "command": Step("run `{text}`", undo.run_command),
        "gpu": Step("restore {setting} of {uuid}", _restore_gpu),
        "path": Step("remove {path}", undo.remove_path),
        "run": Step("close the record of {folder}", _close_run),
    },
    guardian_module=__name__,
)


def main() -> None:
    guardian.keep_watch(UNDO_TABLE)
