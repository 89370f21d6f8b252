"""Carries out journal entries. The host, its guardian and a later `cleanup` all come here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nightbench import files
from nightbench.errors import CleanupIncomplete, Failure, explain_os_error
from nightbench.guard.journal import Entry

# Runs a short command, and returns its exit code and output.
RunCommand = Callable[[Sequence[str]], tuple[int, str]]


@dataclass
class Outcome:
    undone: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    postponed: list[str] = field(default_factory=list)

    def extend(self, other: "Outcome") -> None:
        self.undone += other.undone
        self.failed += other.failed
        self.postponed += other.postponed

    def raise_if_incomplete(self) -> None:
        if left := self.failed + self.postponed:
            steps = "".join(f"\n  {step}" for step in left)
            raise CleanupIncomplete(
                f"the cleanup is incomplete. These steps stay in the journal; run `cleanup` to try again:{steps}"
            )


def _end_processes(data: dict[str, Any], _: RunCommand) -> None:
    from nightbench.guard.processes import end_marked

    if survivors := end_marked(data["owner"]):
        raise CleanupIncomplete(f"still running: {', '.join(map(str, survivors))}")


def _remove_container(data: dict[str, Any], run: RunCommand) -> None:
    from nightbench.envs.container_removal import remove_container

    remove_container(data, run)


def _cancel_jobs(data: dict[str, Any], run: RunCommand) -> None:
    code, output = run(["scancel", f"--name={data['name']}"])
    if code:
        raise CleanupIncomplete(output.strip())


def _restore_gpu(data: dict[str, Any], run: RunCommand) -> None:
    from nightbench.gpu.controls import restore

    restore(data, run)


def _remove_path(data: dict[str, Any], _: RunCommand) -> None:
    files.remove(Path(data["path"]))


def _close_run(data: dict[str, Any], _: RunCommand) -> None:
    from nightbench.results.store import close_abandoned

    close_abandoned(Path(data["folder"]))


# In the order of undoing: a workload must be gone before its clocks change, and deleting temporary files
# makes room for the run record on a full disk.
_KINDS: dict[str, tuple[Callable[[dict[str, Any], RunCommand], None], str]] = {
    "processes": (_end_processes, "end leftover processes"),
    "container": (_remove_container, "remove container {name}"),
    "slurm": (_cancel_jobs, "cancel the Slurm jobs named {name}"),
    "gpu": (_restore_gpu, "restore {setting} of {uuid}"),
    "path": (_remove_path, "remove {path}"),
    "run": (_close_run, "close the record of {folder}"),
}


def describe(entry: Entry) -> str:
    try:
        return _KINDS[entry.kind][1].format(**entry.data)
    except KeyError:
        return "read a journal entry"


def undo(entries: Iterable[Entry], run: RunCommand) -> Outcome:
    """A step that fails stays in the journal, and does not stop the others."""
    outcome = Outcome()
    rank = {kind: position for position, kind in enumerate(_KINDS)}
    for entry in sorted(entries, key=lambda entry: rank.get(entry.kind, len(rank))):
        try:
            if entry.kind not in _KINDS:
                raise CleanupIncomplete("it is damaged, or from a newer nightbench")
            _KINDS[entry.kind][0](entry.data, run)
            entry.finish()
        except Exception as error:
            outcome.failed.append(f"{describe(entry)}: {_reason(error)} [{entry.file}]")
        else:
            outcome.undone.append(describe(entry))
    return outcome


def _reason(error: Exception) -> str:
    if isinstance(error, OSError):
        return explain_os_error(error)
    return str(error) if isinstance(error, Failure) else repr(error)
