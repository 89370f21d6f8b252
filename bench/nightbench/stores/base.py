"""What a store must do, and the rule by which a repeated upload sends only what is missing."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from nightbench.guard.client import Guard
from nightbench.guard.runtime import Runtime
from nightbench.stores.items import Item

State = Literal["missing", "same", "different"]


class Store(ABC):
    is_bucket: ClassVar[bool] = False
    never_forgets: ClassVar[bool] = False  # what is deleted from it still takes room
    prefix: str = ""

    def attach(self, runtime: Runtime) -> None:
        """Called before the first use. A destination is parsed long before there is a runtime."""
        self._console = runtime.console

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def check(self, root: str, may_write: bool) -> None:
        """Prove that files could go under `root`. Without `may_write`, only by reading."""

    @abstractmethod
    def send(self, items: list[Item], title: str, guard: Guard) -> int:
        """Returns how many were sent. The last item must arrive last."""


class KeyByKeyStore(Store):
    @abstractmethod
    def state(self, item: Item) -> State: ...

    @abstractmethod
    def put(self, item: Item, replace: bool, guard: Guard) -> bool:
        """False if it must not `replace`, and the key turns out to be taken."""

    def send_one(self, item: Item, guard: Guard) -> bool:
        state = self.state(item)
        replace = not (item.keep or item.fallback)
        if state == "same":
            return False
        if (replace or state == "missing") and self.put(item, replace, guard):
            return True
        # Asked again, since a write that seemed to fail may have been our own.
        if item.fallback and self.state(item) != "same":
            return self.send_one(dataclasses.replace(item, key=item.fallback, fallback=None), guard)
        return False

    def send(self, items: list[Item], title: str, guard: Guard) -> int:
        return sum(self.send_one(item, guard) for item in items)


class Fetched(NamedTuple):
    key: str
    version: str
    path: Path


class HistoryStore(KeyByKeyStore):
    """A store that `--results` can name. A file's version is a text that changes whenever the file does."""

    @abstractmethod
    def survey(self, record: str, folders: Sequence[str]) -> dict[str, str | None]:
        """The versions of each top folder's `record`, and of all files in `folders`.

        None says that the record's folder is there, and that it would cost a request to learn more.
        """

    @abstractmethod
    def versions(self, keys: Sequence[str]) -> dict[str, str]:
        """Of those that exist."""

    @abstractmethod
    def keys(self, folders: Sequence[str]) -> list[str]:
        """Of all files in these top folders."""

    @abstractmethod
    def fetch(self, keys: Sequence[str], into: Path) -> Iterator[Fetched]:
        """Downloads those that exist. Move each file away before you ask for the next."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None: ...
