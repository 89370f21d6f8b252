"""What the user sees while a task runs. Every line is masked here."""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from nightbench.base import signals
from nightbench.base.files import human_size
from nightbench.base.masking import mask, mask_document

_PLAIN_PROGRESS_SECONDS = 10
# A case's output or name must steer neither the terminal nor GitHub's runner.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_WORKFLOW_COMMAND = re.compile(r"(?m)(^\s*:(?=:)|##(?=\[))")
_END_OF_OUTPUT = "NIGHTBENCH_END"
_BOLD, _YELLOW, _RED = "1", "33", "31"


class Console:
    def __init__(self, json_output: bool = False) -> None:
        """With `json_output`, stdout is kept free for documents."""
        self.warnings: list[str] = []
        self._stream = sys.stderr if json_output else sys.stdout
        self._in_actions, self._in_group = os.environ.get("GITHUB_ACTIONS") == "true", False

    def step(self, title: str) -> None:
        self.end_group()
        if self._in_actions:
            self._in_group = True
            self._command(self._stream, "group", title)
        else:
            self._write(self._stream, f"==> {title}", _BOLD)

    def end_group(self) -> None:
        """End the step that GitHub's log folds away, so that results and errors stay in sight."""
        if self._in_group:
            self._in_group = False
            self._command(self._stream, "endgroup", "")

    def say(self, text: str) -> None:
        self._write(self._stream, "\n".join(f"    {line}" for line in text.splitlines()))

    def line(self, text: str = "") -> None:
        self.end_group()
        self._write(self._stream, text)

    def warn(self, text: str) -> None:
        """Warnings are also kept, for the run record."""
        if text not in self.warnings:
            self.warnings.append(text)
            self._notice("warning", text, _YELLOW)

    def error(self, text: str) -> None:
        self.end_group()
        self._notice("error", text, _RED)

    def _notice(self, kind: str, text: str, style: str) -> None:
        if self._in_actions:
            self._command(self._stream if kind == "warning" else sys.stderr, kind, text)
        else:
            self._write(sys.stderr, f"{kind}: {text}", style)

    def _command(self, stream: TextIO, name: str, text: str) -> None:
        _emit(stream, f"::{name}::" + _inert(text).replace("%", "%25").replace("\n", "%0A"))

    def summarise(self, markdown: str) -> None:
        """Adds to the job summary, under GitHub Actions."""
        _append_to_file_in("GITHUB_STEP_SUMMARY", _inert(markdown))

    def step_output(self, name: str, lines: Sequence[str]) -> None:
        """Set an output for the job's later steps, under GitHub Actions."""
        _append_to_file_in("GITHUB_OUTPUT", "\n".join([f"{name}<<{_END_OF_OUTPUT}", *lines, _END_OF_OUTPUT]))

    def document(self, document: object, indent: int | None = 1) -> None:
        """Print JSON to stdout. It has no infinity or NaN, so those become null."""
        plain = json.loads(json.dumps(mask_document(document)), parse_constant=lambda _: None)
        _emit(sys.stdout, json.dumps(plain, indent=indent).replace("##[", r"#\u0023["))

    def text_document(self, text: str) -> None:
        _emit(sys.stdout, _inert(text))

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        self.end_group()
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for row in (header, *rows):
            text = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
            self._write(self._stream, text.rstrip(), _BOLD if row is header else "")

    @contextmanager
    def transfer(self, name: str, total: int | None) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes the bytes done so far: a bar on a terminal, else a line now and then."""
        if _is_terminal(self._stream):
            from rich import console, progress

            columns = (*progress.Progress.get_default_columns(), progress.TransferSpeedColumn())
            with progress.Progress(*columns, console=console.Console(file=self._stream), transient=True) as bar:
                task = bar.add_task(f"    {name}", total=total)
                yield lambda done: bar.update(task, completed=done)
            return
        last_line = time.monotonic()

        def report(done: int) -> None:
            nonlocal last_line
            if time.monotonic() - last_line >= _PLAIN_PROGRESS_SECONDS:
                last_line = time.monotonic()
                self.say(f"{name}: {human_size(done)}" + (f" of {human_size(total)}" if total else ""))

        yield report

    def _write(self, stream: TextIO, text: str, style: str = "") -> None:
        text = _inert(text)
        if style and _is_terminal(stream) and not os.environ.get("NO_COLOR"):
            text = f"\033[{style}m{text}\033[0m"
        _emit(stream, text)


def _inert(text: str) -> str:
    """Mask secrets and defuse commands. Also outside GitHub Actions, as a later step may print this output."""
    return _WORKFLOW_COMMAND.sub(r"\1 ", _CONTROL.sub("?", mask(text)))


def _append_to_file_in(variable: str, text: str) -> None:
    with suppress(KeyError, OSError), open(os.environ[variable], "a", encoding="utf-8", errors="replace") as file:
        file.write(text + "\n")


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def _emit(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
    except OSError:
        # Nobody is listening. End as on SIGPIPE, and let the cleanup print into the void.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        signals.interrupt(signal.SIGPIPE)
