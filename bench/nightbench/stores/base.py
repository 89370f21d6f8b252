"""What a store must do, and the rule by which a repeated upload sends only what is missing."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import ClassVar, NamedTuple

from nightbench.guard.client import Guard
from nightbench.guard.runtime import Runtime
from nightbench.stores.items import Item

State = Enum("State", ["MISSING", "SAME", "DIFFERENT"])  # of what a store holds under an item's key


class Store(ABC):
    is_bucket: ClassVar[bool] = False
    never_forgets: ClassVar[bool] = False  # what is deleted from it still takes room
    url: str
    prefix: str = ""

    def __str__(self) -> str:
        return self.url

    def attach(self, runtime: Runtime) -> None:
        """Called before the first use. A destination is parsed long before there is a runtime."""
        self._runtime = runtime

    @abstractmethod
    def check(self, root: str, may_write: bool) -> None:
        """Prove that files could go under `root`. Without `may_write`, only by reading."""

    @abstractmethod
    def send(self, items: list[Item], title: str, guard: Guard) -> int:
        """Gives each item to `send_one`, and returns how many were sent. The last item must arrive last."""

    @abstractmethod
    def state(self, item: Item) -> State: ...

    @abstractmethod
    def put(self, item: Item, replace: bool) -> bool:
        """False if it must not `replace`, and the key turns out to be taken."""

    def send_one(self, item: Item) -> bool:
        state, replace = self.state(item), not (item.keep or item.fallback)
        if state is State.SAME:
            return False
        if (replace or state is State.MISSING) and self.put(item, replace):
            return True
        # Asked again, since a write that seemed to fail may have been our own.
        if item.fallback and self.state(item) is not State.SAME:
            return self.send_one(dataclasses.replace(item, key=item.fallback, fallback=None))
        return False


class Fetched(NamedTuple):
    key: str
    version: str
    path: Path


class HistoryStore(Store):
    """A store that `--results` can name. A file's version is a text that changes whenever the file does."""

    @abstractmethod
    def survey(self, record: str, folders: Sequence[str]) -> dict[str, str | None]:
        """The versions of each top folder's `record`, and of all files in `folders`.

        None says that the record's folder is there, and that it would cost a request to learn more.
        """

    @abstractmethod
    def versions(self, keys: Sequence[str]) -> dict[str, str]:
        """The versions of the files that exist."""

    @abstractmethod
    def keys(self, folders: Sequence[str]) -> list[str]:
        """The keys of all files in these top folders."""

    @abstractmethod
    def fetch(self, keys: Sequence[str], into: Path) -> Iterator[Fetched]:
        """Downloads those that exist. Move each file away before you ask for the next."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None: ...
