"""What is sent, and what a target must be able to do with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Message:
    """Its title and text hold users' words, which each target must keep from acting as a mention, link or markup."""

    thread: str  # hex digits, equal in all messages about one incident
    title: str
    text: str
    links: Sequence[str] = ()  # ours


class Target(Protocol):
    name: str  # safe to show
    key: str  # safe to store

    def open(self, message: Message, handle: int | None) -> int | None:
        """`handle` is what an earlier `open` of the thread returned."""

    def update(self, message: Message, handle: int | None) -> None: ...

    def close(self, message: Message, handle: int | None, is_mended: bool) -> None: ...
