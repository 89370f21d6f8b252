"""Tells a fault of this machine from a fault of a candidate. Only the second may be a step's verdict."""

import re
import tempfile
from contextlib import suppress
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, IndexUnreachable, RunFailure
from nightbench.envs.installer import InstallerError
from nightbench.model.run import Run
from nightbench.specs.settings import Settings

_SIGNS = {
    r"No space left on device|Disk quota exceeded|the disk is full": "the disk is full",
    r"File too large": "a file has reached the limit on its size",
    r"Read-only file system": "a file system is read-only",
    r"Input/output error|Stale file handle": "a disk cannot be read or written",
    r"Too many open files in system": "the system has too many files open",
    r"uncorrectable ECC|fallen off the bus|busy or unavailable|GPU is lost": "a GPU is lost or unavailable",
}
_OF_THE_NETWORK = re.compile(r"connection refused|network is unreachable|dns error|name resolution", re.IGNORECASE)
_LEAST_FREE_BYTES, _LOG_BYTES = 1 << 20, 4000
_GO_ON = "That says nothing about the candidate. Mend it, and the same command goes on where it stopped"


def _fault_in(text: str, settings: Settings) -> str | None:
    """A program may hide why it failed, so the disks are asked too."""
    named = (fault for sign, fault in _SIGNS.items() if re.search(sign, text, re.IGNORECASE))
    folders = (settings.cache_dir, settings.results, Path(tempfile.gettempdir()))
    full = (f"the disk is full ({folder})" for folder in folders if files.free_bytes(folder) < _LEAST_FREE_BYTES)
    return next(named, None) or next(full, None)


def raise_unless_candidates(failure: EnvironmentFailure, name: str, settings: Settings) -> None:
    """For a candidate that could not be built."""
    if fault := _fault_in(str(failure), settings):
        raise EnvironmentFailure(f"bisect stops at {name}, as {fault}. {_GO_ON}.\n{failure}") from failure
    is_network = isinstance(failure, InstallerError) and (failure.transient or _OF_THE_NETWORK.search(failure.said))
    if is_network or isinstance(failure, IndexUnreachable) or isinstance(failure.__cause__, OSError):
        raise failure


def raise_for_machine(run: Run, settings: Settings) -> None:
    """For a run in which a case may have failed."""
    for case in (case for case in run.cases if case.status.has_failed):
        said = case.error or ""
        with suppress(OSError), (settings.results / run.id / (case.log or "")).open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - _LOG_BYTES))
            said += log.read().decode(errors="replace")
        if fault := _fault_in(said, settings):
            raise RunFailure(f"bisect stops, as {fault}: {case.title} failed in {run.id}. {_GO_ON}")


def good_end_failed(run: Run, error: str | None) -> RunFailure:
    return RunFailure(f"bisect stops, as the good end worked before and fails in {run.id}: {error}. {_GO_ON}")
