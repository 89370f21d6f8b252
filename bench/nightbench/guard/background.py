"""A process that runs beside the chain, such as a server.

A guardian ends all that is below it after each child, so this one gets a guardian of its own.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from nightbench.guard import channel
from nightbench.guard.command import Command, Finished
from nightbench.guard.link import Link
from nightbench.guard.output import LineEcho

_LAST_WORDS_SECONDS = 2


class Beside:
    def __init__(self, link: Link, command: Command, echo: Callable[[str], None]) -> None:
        self.command, self._link = command, link
        self.ended: Finished | None = None  # set if it ended by itself
        reader, writer = os.pipe()
        try:
            link.start(command, [writer, writer], lingers=True)
        finally:
            os.close(writer)
        self._thread = threading.Thread(target=self._follow, args=(reader, LineEcho(echo)), daemon=True)
        self._thread.start()

    def _follow(self, reader: int, echo: LineEcho) -> None:
        with open(reader, "rb", buffering=0) as output:
            while chunk := output.read(65_536):
                echo.feed(chunk)
        echo.finish()
        with suppress(OSError):
            report, _ = channel.receive(self._link.connection)
            self.ended = Finished(report["code"], False, report["seconds"], report.get("problem", ""), "")

    def end(self) -> None:
        self._link.leave()
        self._thread.join(_LAST_WORDS_SECONDS)
        self._link.connection.close()
