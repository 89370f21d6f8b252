"""Every expected failure, with its exit code."""

import difflib
import errno
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class Failure(Exception):
    """Something went wrong that the user can act on. Printed without a traceback."""

    exit_code = 1
    result: Any = None  # the task's document, where it has one in spite of the failure


class BadInput(Failure):
    exit_code = 2


class NoRuns(BadInput):
    """There is no stored run to work on."""


class EnvironmentFailure(Failure):
    exit_code = 3


class IndexUnreachable(EnvironmentFailure):
    """A package index did not answer. That says nothing about the build that was asked for."""


class GpuFailure(Failure):
    exit_code = 4


class UnfitMachine(GpuFailure):
    """This machine cannot run the env spec. A matrix of sessions skips the entry."""


class CheckpointFailure(Failure):
    exit_code = 5


class RunFailure(Failure):
    """A case failed, none ran, or the results could not be stored."""

    exit_code = 6


class GuardianLost(RunFailure):
    """The guardian process was killed. Unlike other failures with exit code 6, this one stops a chain."""


class UploadFailure(Failure):
    exit_code = 7


class CleanupIncomplete(Failure):
    exit_code = 8


class Regression(Failure):
    exit_code = 9


class Interrupted(BaseException):
    """A signal ended the task. Not an Exception, so that no library's retry loop swallows it."""

    result: Any = None

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"ended by {signal.Signals(signal_number).name}")
        self.exit_code = 128 + signal_number


@contextmanager
def carrying(result: T) -> Iterator[T]:
    """A failure inside the block takes the task's document with it."""
    try:
        yield result
    except (Failure, Interrupted) as ending:
        ending.result = result
        raise


def explain_os_error(error: OSError) -> str:
    where = f" ({error.filename})" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full{where}. Free some space and run again"
    return f"{error.strerror or error}{where}"


@contextmanager
def failing_as(kind: type[Failure], doing: str) -> Iterator[None]:
    """Give an operating-system error the exit code of the step that met it."""
    try:
        yield
    except OSError as error:
        raise kind(f"cannot {doing}: {explain_os_error(error)}") from error


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The valid name that is most like `name`, ignoring letter case. None if none is close."""
    by_lower_case = {choice.lower(): choice for choice in valid}
    found = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[found[0]] if found else None


def suggest(name: str, valid: Iterable[str]) -> str:
    """The sentence that follows 'unknown X': the nearest valid name, else all of them."""
    choices = sorted(set(valid))
    if near := nearest(name, choices):
        return f"Did you mean '{near}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."
