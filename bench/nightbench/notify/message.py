"""What is sent, and what a target must be able to do with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Item:
    """One statement. Its words are users' text, which a target must keep from acting as a mention, link or markup."""

    label: str  # ours, as is the link
    words: Sequence[str] = ()  # with spaces between
    link: str = ""
    command: str = ""  # to be copied as it is


@dataclass(frozen=True)
class Message:
    thread: str  # hex digits, equal in all messages about one incident
    title: str  # users' text
    items: Sequence[Item]


class Target(Protocol):
    name: str  # safe to show
    key: str  # safe to store

    def open(self, message: Message, handle: int | None) -> int | None:
        """`handle` is what an earlier `open` or `update` of the thread returned."""

    def update(self, message: Message, handle: int | None) -> int | None: ...

    def close(self, message: Message, handle: int | None, is_mended: bool) -> None: ...
