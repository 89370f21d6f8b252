"""A child process to start, how it ended, and its output: masked, and in constant memory."""

import os
import select
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from nightbench.base.masking import StreamMasker, public_variables


@dataclass(frozen=True)
class Pinning:
    cpus: tuple[int, ...] = ()
    numa_node: int | None = None  # whose memory alone it gets


@dataclass(frozen=True)
class Fork:
    """How to fork a command from a template, which is quicker. The fork adds the variables that the template lacks."""

    template: "Command"
    modules: tuple[str, ...]  # that the template imports
    arguments: Sequence[str]
    folders: Sequence[str] = ()  # that the child will search for modules first


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=public_variables)
    cwd: Path | None = None
    is_timed: bool = False  # then it is watched for pauses
    pinning: Pinning = Pinning()
    fork: Fork | None = None


@dataclass(frozen=True)
class Finished:
    code: int
    timed_out: bool
    seconds: float
    output: str  # the end of it, masked
    stdout: str  # whole and unmasked, where it was asked for
    was_paused: bool = False  # it stood still for a while, through no fault of its own

    @property
    def ok(self) -> bool:
        return self.code == 0 and not self.timed_out

    @property
    def ending(self) -> str:
        if self.timed_out:
            return "timed out"
        if self.code >= 0:
            return f"exited with code {self.code}"
        known = -self.code in signal.Signals.__members__.values()
        return f"was killed by {signal.Signals(-self.code).name if known else f'signal {-self.code}'}"

    def last_lines(self, count: int = 15) -> str:
        return last_lines(self.output, count)


def last_lines(output: str, count: int = 15) -> str:
    return "\n".join([line[:500] for line in output.splitlines() if line.strip()][-count:])


MOST_LOG_BYTES = 64_000_000
_TAIL_BYTES = 32_768
_READ_BYTES = 65_536
_SMALLEST_PIPE_BYTES = 16_000


class Output:
    """The pipes of one child. `echo` is called with whole lines.

    A captured stdout is kept whole and unmasked. With `log_captured` it is logged too, and no more is
    kept once it is over `MOST_LOG_BYTES`.
    """

    def __init__(
        self,
        log: BinaryIO | None = None,
        capture_stdout: bool = False,
        echo: Callable[[str], None] | None = None,
        log_captured: bool = False,
    ) -> None:
        self._log, self._echo, self._log_captured = log, echo, log_captured
        self._tail, self._unechoed, self._captured, self._total = b"", b"", bytearray(), 0
        self._stderr, stderr = os.pipe()
        reader, stdout = os.pipe() if capture_stdout else (self._stderr, os.dup(stderr))
        self.writers = [stdout, stderr]
        self.readers = {pipe: StreamMasker() for pipe in (reader, self._stderr)}

    def close_writers(self) -> None:
        while self.writers:
            os.close(self.writers.pop())

    def read(self, seconds: float | None, others: Sequence[int] = ()) -> list[int]:
        """Wait for output, or for one of `others` to be readable. Returns the descriptors that were."""
        ready, _, _ = select.select([*self.readers, *others], [], [], seconds)
        for reader in self.readers.keys() & ready:
            if not (chunk := os.read(reader, _READ_BYTES)):
                self._close(reader)
            elif reader == self._stderr:
                self._pass_on(self.readers[reader].feed(chunk))
            else:
                if not self._log_captured or len(self._captured) <= MOST_LOG_BYTES:
                    self._captured += chunk
                if self._log_captured:
                    self._pass_on(self.readers[reader].feed(chunk))
        return ready

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    def add(self, masked: str) -> None:
        self._pass_on(masked.encode())

    @property
    def could_fill_a_pipe(self) -> bool:
        return self._total > _SMALLEST_PIPE_BYTES

    def _close(self, reader: int) -> None:
        masker = self.readers.pop(reader)
        os.close(reader)
        self._pass_on(masker.finish())

    def _pass_on(self, masked: bytes) -> None:
        self._tail = (self._tail + masked)[-_TAIL_BYTES:]
        room, self._total = MOST_LOG_BYTES - self._total, self._total + len(masked)
        if self._log and room > 0:
            self._log.write(masked[:room])
            self._log.flush()
        if self._echo:
            lines, _, self._unechoed = (self._unechoed + masked).rpartition(b"\n")
            if len(self._unechoed) > _READ_BYTES:
                lines, self._unechoed = lines + b"\n" + self._unechoed, b""
            if lines:
                self._echo(lines.decode(errors="replace"))

    def drain(self) -> tuple[str, str]:
        """Take what the ended child has left in the pipes. Returns the end of the output, and the captured stdout."""
        while self.read(0):
            pass
        for reader in list(self.readers):
            self._close(reader)
        if self._echo and self._unechoed:
            self._echo(self._unechoed.decode(errors="replace"))
        if self._log and (beyond := self._total - MOST_LOG_BYTES) > 0:
            note = f"\n[the log is at its limit: {max(0, beyond - len(self._tail)):,} bytes are left out]\n"
            self._log.write(note.encode() + self._tail[-beyond:])
        return self.tail, os.fsdecode(bytes(self._captured))

    def close(self) -> None:
        self.close_writers()
        while self.readers:
            os.close(self.readers.popitem()[0])
