"""Turns INT, TERM and HUP into one `Interrupted` exception, at a moment when it is safe."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from nightbench.base.errors import Interrupted


@dataclass
class _State:
    received: int | None = None
    raised: bool = False
    deferring: int = 0
    resumptions: int = 0
    previous: dict[signal.Signals, Any] = field(default_factory=dict)  # handlers, while ours are in place


_state = _State()


def ending_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


def interrupt(signal_number: int) -> None:
    """Only the first signal raises: a second Ctrl-C must not cut the cleanup short."""
    _state.received = _state.received or signal_number
    _raise_if_due()


def _note_resumption(*_: object) -> None:
    _state.resumptions += 1


def resumptions() -> int:
    """Rises each time that this process goes on after a stop, as by Ctrl-Z."""
    return _state.resumptions


def _raise_if_due() -> None:
    if _state.received and not _state.raised and not _state.deferring:
        _state.raised = True
        raise Interrupted(_state.received)


@contextmanager
def handled() -> Iterator[None]:
    """Install our handlers. After a signal they stay until `forget`, so that a second one cannot end the cleanup."""
    if _state.previous or threading.current_thread() is not threading.main_thread():
        yield
        return
    _state.previous = {number: signal.signal(number, lambda got, _: interrupt(got)) for number in ending_signals()}
    _state.previous[signal.SIGCONT] = signal.signal(signal.SIGCONT, _note_resumption)
    try:
        yield
    finally:
        if not _state.received:
            forget()


def forget() -> None:
    """Gives the signals back to a program that goes on after the cleanup."""
    for number, handler in _state.previous.items():
        signal.signal(number, handler)
    _state.previous, _state.received, _state.raised = {}, None, False


@contextmanager
def deferred() -> Iterator[None]:
    """Hold a signal back until the block has ended."""
    _state.deferring += 1
    try:
        yield
    finally:
        _state.deferring -= 1
    _raise_if_due()
