"""Every expected failure, with its exit code."""

import difflib
import errno
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Failure(Exception):
    """Something went wrong that the user can act on. Printed without a traceback."""

    exit_code = 1


class BadInput(Failure):
    exit_code = 2


class EnvironmentFailure(Failure):
    exit_code = 3


class IndexUnreachable(EnvironmentFailure):
    """Says nothing about the build that was asked for."""


class GpuFailure(Failure):
    exit_code = 4


class UnfitMachine(GpuFailure):
    """This machine cannot run the env spec. A matrix of sessions skips the entry."""


class CheckpointFailure(Failure):
    exit_code = 5


class RunFailure(Failure):
    """A case failed, none ran, or the results could not be stored."""

    exit_code = 6


class UploadFailure(Failure):
    exit_code = 7


class CleanupIncomplete(Failure):
    exit_code = 8


class Regression(Failure):
    exit_code = 9


class Interrupted(BaseException):
    """A signal ended the task. Not an Exception, so that no library's retry loop swallows it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"ended by {signal.Signals(signal_number).name}")
        self.exit_code = 128 + signal_number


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


def suggest(name: str, valid: Iterable[str]) -> str:
    """The sentence that follows 'unknown X': the nearest valid name, else all of them."""
    by_lower_case = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {', '.join(sorted(by_lower_case.values()))}." if by_lower_case else "There are none."
