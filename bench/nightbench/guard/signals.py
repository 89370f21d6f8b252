"""Turns INT, TERM and HUP into one `Interrupted` exception, at a moment when it is safe."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nightbench.errors import Interrupted


@dataclass
class _State:
    received: int | None = None
    raised: bool = False
    deferring: int = 0


_state = _State()


def ending_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


def interrupt(signal_number: int) -> None:
    """Only the first signal raises: a second Ctrl-C must not cut the cleanup short."""
    _state.received = _state.received or signal_number
    _raise_if_due()


def _raise_if_due() -> None:
    if _state.received and not _state.raised and not _state.deferring:
        _state.raised = True
        raise Interrupted(_state.received)


@contextmanager
def handled() -> Iterator[None]:
    previous = {number: signal.signal(number, lambda received, _: interrupt(received)) for number in ending_signals()}
    try:
        yield
    finally:
        if not _state.received:
            for number, handler in previous.items():
                signal.signal(number, handler)


@contextmanager
def deferred() -> Iterator[None]:
    """Hold a signal back until the block has ended."""
    _state.deferring += 1
    try:
        yield
    finally:
        _state.deferring -= 1
    _raise_if_due()
