"""What a store must do, and the rule by which a repeated upload sends only what is missing."""

import dataclasses
from abc import ABC, abstractmethod
from typing import ClassVar, Literal

from nightbench.guard.client import Guard
from nightbench.publish.items import Item

State = Literal["missing", "same", "different"]


class Store(ABC):
    is_bucket: ClassVar[bool] = False
    prefix: str = ""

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
