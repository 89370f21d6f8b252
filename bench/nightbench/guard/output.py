"""Carries a child's output to its log, masked, in constant memory."""

import os
from collections.abc import Callable
from typing import BinaryIO

from nightbench.base.masking import StreamMasker

MOST_LOG_BYTES = 64_000_000
_TAIL_BYTES = 32_768
_READ_BYTES = 65_536


class LineEcho:
    """Passes a child's output on in whole, masked lines."""

    def __init__(self, echo: Callable[[str], None]) -> None:
        self._echo, self._masker, self._rest = echo, StreamMasker(), b""

    def feed(self, chunk: bytes) -> None:
        lines, _, self._rest = (self._rest + self._masker.feed(chunk)).rpartition(b"\n")
        if len(self._rest) > _READ_BYTES:
            lines, self._rest = lines + b"\n" + self._rest, b""
        if lines:
            self._echo(lines.decode(errors="replace"))

    def finish(self) -> None:
        if rest := self._rest + self._masker.finish():
            self._echo(rest.decode(errors="replace"))


class Output:
    def __init__(
        self,
        log: BinaryIO | None,
        capture_stdout: bool = False,
        echo: Callable[[str], None] | None = None,
        log_captured: bool = False,
    ) -> None:
        """With `log_captured`, a captured stdout goes to the log too, and only its end is kept."""
        self._log = log
        self._captured_masker = StreamMasker() if log_captured else None
        self._echo = LineEcho(echo) if echo else None
        self._masker = StreamMasker()
        self._tail = b""
        self._total = 0
        self._captured = bytearray()
        self._logged, stderr = os.pipe()
        self.readers = [self._logged]
        if capture_stdout:
            captured, stdout = os.pipe()
            self.readers.append(captured)
        else:
            stdout = os.dup(stderr)
        self.writers = [stdout, stderr]
        for reader in self.readers:
            os.set_blocking(reader, False)

    def close_writers(self) -> None:
        while self.writers:
            os.close(self.writers.pop())

    def read(self, reader: int) -> bool:
        """Returns whether there may be more to read right now."""
        try:
            chunk = os.read(reader, _READ_BYTES)
        except BlockingIOError:
            return False
        if not chunk:
            self.readers.remove(reader)
            os.close(reader)
        elif reader == self._logged:
            self.add(self._masker.feed(chunk))
            if self._echo:
                self._echo.feed(chunk)
        else:
            self._captured += chunk
            if self._captured_masker:
                self.add(self._captured_masker.feed(chunk))
                del self._captured[:-MOST_LOG_BYTES]
        return bool(chunk)

    def add(self, masked: bytes) -> None:
        self._tail = (self._tail + masked)[-_TAIL_BYTES:]
        room, self._total = MOST_LOG_BYTES - self._total, self._total + len(masked)
        if self._log and room > 0:
            self._log.write(masked[:room])
            self._log.flush()

    def drain(self) -> tuple[str, str]:
        """Returns the end of the logged output, and the captured stdout."""
        for reader in list(self.readers):
            while self.read(reader):
                pass
        for masker in filter(None, (self._captured_masker, self._masker)):
            self.add(masker.finish())
        if self._echo:
            self._echo.finish()
        if self._log and (beyond := self._total - MOST_LOG_BYTES) > 0:
            left_out = max(0, beyond - len(self._tail))
            self._log.write(
                f"\n[the log is at its limit: {left_out:,} bytes are left out]\n".encode() + self._tail[-beyond:]
            )
        return self._tail.decode(errors="replace"), os.fsdecode(bytes(self._captured))

    def close(self) -> None:
        self.close_writers()
        while self.readers:
            os.close(self.readers.pop())
