"""Uploads a whole run, logs included, to a folder."""

import filecmp
import os
import shutil
from pathlib import Path
from urllib.parse import unquote

from nightbench import files
from nightbench.errors import BadInput, UploadFailure, failing_as
from nightbench.guard.client import Guard
from nightbench.results.store import RECORD


class FolderDestination:
    def __init__(self, url: str) -> None:
        if "://" in url and not url.startswith("file://"):
            raise BadInput(f"cannot upload to {url}: the destination must be a folder")
        self.folder = Path(unquote(url.removeprefix("file://")) if "://" in url else url).expanduser().absolute()

    def __str__(self) -> str:
        return str(self.folder)

    def check(self) -> None:
        """Fail now rather than after the benchmark."""
        with failing_as(UploadFailure, f"upload to {self}"):
            existing = files.nearest_existing(self.folder)
        if not existing.is_dir():
            raise UploadFailure(f"cannot upload to {self}: {existing} is not a folder")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise UploadFailure(f"cannot upload to {self}: you may not write to {existing}")

    def upload(self, run: Path, guard: Guard) -> int:
        """Returns how many files were sent. run.json goes last, so half an upload never looks like a run."""
        target = self.folder / run.name
        if self.folder.resolve().is_relative_to(run.resolve()):
            raise UploadFailure(f"cannot upload {run} into itself")
        with failing_as(UploadFailure, f"upload to {self}"):
            missing = [name for name in files_of(run) if not _same(run / name, target / name)]
            if missing:
                self.folder.mkdir(parents=True, exist_ok=True)
                with guard.temporary(files.partial_name(target)) as partial:
                    for name in missing:
                        shutil.copyfile(run / name, partial)
                        (target / name).parent.mkdir(parents=True, exist_ok=True)
                        partial.replace(target / name)
        return len(missing)


def files_of(run: Path) -> list[Path]:
    names = (path.relative_to(run) for path in run.rglob("*") if path.is_file() and not path.is_symlink())
    return sorted(names, key=lambda name: (name == Path(RECORD), name))


def _same(source: Path, target: Path) -> bool:
    return target.is_file() and filecmp.cmp(source, target, shallow=False)
