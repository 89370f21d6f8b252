"""A folder as a store."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from nightbench.base import files
from nightbench.base.errors import UploadFailure, failing_as
from nightbench.guard.client import Guard
from nightbench.stores.base import Item, State, Store


class FolderStore(Store):
    def __init__(self, url: str) -> None:
        self.folder = Path(unquote(url.partition("://")[2]) if "://" in url else url).expanduser().absolute()
        self.url = str(self.folder)

    def check(self, root: str, may_write: bool) -> None:
        with failing_as(UploadFailure, f"upload to {self}"):
            existing = files.nearest_existing(self.folder)
        if not existing.is_dir():
            raise UploadFailure(f"cannot upload to {self}: {existing} is not a folder")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise UploadFailure(f"cannot upload to {self}: you may not write to {existing}")

    def send(self, items: list[Item], title: str, guard: Guard) -> int:
        last = items[-1].content
        if isinstance(last, Path) and self.folder.resolve().is_relative_to(last.parent.resolve()):
            raise UploadFailure(f"cannot upload {last.parent} into itself")
        with failing_as(UploadFailure, f"upload to {self}"):
            self.folder.mkdir(parents=True, exist_ok=True)
            with guard.temporary(files.partial_name(self.folder / title)) as self._partial:
                return sum(map(self.send_one, items))

    def state(self, item: Item) -> State:
        target = self.folder / item.key
        if not target.is_file():
            return State.MISSING
        return State.SAME if files.sha256_of(target) == item.sha256 else State.DIFFERENT

    def put(self, item: Item, replace: bool) -> bool:
        target = self.folder / item.key
        if isinstance(item.content, Path):
            shutil.copyfile(item.content, self._partial)
        else:
            self._partial.write_bytes(item.content)
        target.parent.mkdir(parents=True, exist_ok=True)
        # A link, unlike a rename, refuses a name that another cell took a moment ago. Not every disk has links.
        with suppress(OSError):
            if not replace:
                os.link(self._partial, target)
                self._partial.unlink()
                return True
        if not replace and target.exists():
            return False
        self._partial.replace(target)
        return True
