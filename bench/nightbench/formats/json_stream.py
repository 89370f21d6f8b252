"""Reads JSON a value at a time. Not a library's strict parser: torch writes control characters and stray bytes."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

_LONGEST_VALUE, _CHUNK = 1 << 26, 1 << 20
_NOT_SPACE = re.compile(r"\S")


def require_within(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise ValueError(f"it has over {most_bytes / 1e9:g} GB, which is the limit")


class JsonStream:
    """Raises EOFError where the file ends too early, and ValueError for any other fault."""

    def __init__(self, file: TextIO, most_bytes: int) -> None:
        self._file, self._most_bytes = file, most_bytes
        self._text, self._at, self._passed = "", 0, 0
        self._decode = json.JSONDecoder(strict=False).raw_decode

    def _read_on(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        self._text, self._at, self._passed = self._text[self._at :] + more, 0, self._passed + self._at
        require_within(self._passed, self._most_bytes)
        return bool(more)

    def peek(self) -> str:
        """The next character that is no space. Empty at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_on():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, wanted: str) -> None:
        if (found := self.peek()) != wanted:
            raise self._fault(f"'{wanted}' should stand here", self._at) if found else EOFError
        self._at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 10
                if not may_go_on or len(self._text) - self._at > _LONGEST_VALUE:
                    raise self._fault("a value is too long" if may_go_on else error.msg, error.pos) from None
                if not self._read_on():
                    raise EOFError from None
                continue
            if len(self._text) - end > 2:
                self._at = end
                return value
            if not self._read_on():  # a number may go on in the next chunk
                value, self._at = self._decode(self._text, self._at)
                return value

    def members(self, brackets: str) -> Iterator[None]:
        """Stops before each member of a list or an object."""
        self.take(brackets[0])
        while self.peek() != brackets[1]:
            yield
            if self.peek() != brackets[1]:
                self.take(",")
        self.take(brackets[1])

    def _fault(self, what: str, at: int) -> ValueError:
        return ValueError(
            f"it is no JSON at character {self._passed + at + 1:,}, before {self._text[at : at + 20]!r}: {what}"
        )
