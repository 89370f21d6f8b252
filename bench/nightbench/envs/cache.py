"""The cache of built environments. One is reused when its resolved inputs are unchanged and its build finished.

Each has a slot: a folder that belongs to one task at a time. A slot without a manifest is never used, so a kill leaves
only rubbish, which the next build prunes.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from uv import find_uv_bin

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure
from nightbench.base.masking import without_url_credentials
from nightbench.envs.checkouts import content_digest
from nightbench.envs.environment import Environment, setup_log
from nightbench.envs.family import Family
from nightbench.envs.installer import Installer, InstallerError
from nightbench.envs.pipconfig import SOURCE_KEYS
from nightbench.envs.populate import Contents, Populator
from nightbench.envs.recipe import Needs, Recipe, resolve_recipe
from nightbench.guard.command import Command
from nightbench.guard.runtime import Runtime
from nightbench.specs.documents import Model, read_stored
from nightbench.specs.envspec import EnvSpec
from nightbench.specs.requirements import Requirements

MANIFEST = "finished.json"
_SLOT_PATTERN = f"envs/*-{'[0-9a-f]' * 16}-[0-9]*"
_PROJECT_METADATA = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")


class _Manifest(Model):
    """Marks a finished slot. Its file's time is the slot's last use. A `--python`'s slot has no `contents`."""

    format: Literal[2] = 2
    key: str
    offline_key: str = ""  # of the inputs that are known without an index
    contents: Contents | None = None
    installed: list[str] = []  # the names in site-packages
    upgrades: list[list[str] | None] = []  # a later line of `install` may hold back what an earlier one leaves open
    venv_bytes: int = 0


@dataclass(frozen=True)
class _Slot:
    folder: Path

    def manifest(self) -> _Manifest | None:
        return read_stored(_Manifest, self.folder / MANIFEST)

    def finish(self, manifest: _Manifest) -> None:
        """Write the manifest in place, so that a kill leaves no temporary file. Cut-off JSON reads as missing."""
        (self.folder / MANIFEST).write_text(manifest.model_dump_json(), "utf-8")

    def discard(self) -> None:
        (self.folder / MANIFEST).unlink(missing_ok=True)
        files.remove(self.folder)

    @contextmanager
    def building(self) -> Iterator[None]:
        (self.folder / MANIFEST).unlink(missing_ok=True)
        try:
            yield
        except BaseException:
            with suppress(OSError):
                self.discard()
            raise

    def size(self) -> int:
        """A finished venv does not change, so it is not measured again."""
        manifest = self.manifest()
        others = (path for path in self.folder.glob("*") if path.name != "venv")
        return manifest.venv_bytes + sum(map(size_of, others)) if manifest else 0

    def last_used(self) -> float:
        with suppress(OSError):
            return (self.folder / MANIFEST).stat().st_mtime
        return 0.0

    def try_lock(self) -> int | None:
        (self.folder.parent / ".locks").mkdir(parents=True, exist_ok=True)
        return files.lock_if_free(self.folder.parent / ".locks" / self.folder.name, 0o666)


def _slots(runtime: Runtime) -> list[_Slot]:
    """Least recently used first."""
    return sorted(map(_Slot, runtime.settings.cache_dir.glob(_SLOT_PATTERN)), key=_Slot.last_used)


def _take_slot(name: str, key: str, runtime: Runtime) -> _Slot:
    """Lock a slot until the task ends. A task that runs beside us gets another number."""
    for number in itertools.count():
        slot = _Slot(runtime.settings.cache_dir / "envs" / f"{files.slug(name)}-{key}-{number}")
        if (lock := slot.try_lock()) is not None:
            runtime.guard.hold(lock)
            os.close(lock)
            break
    return slot


def folder_for_caches(key: str, runtime: Runtime) -> Path:
    """A slot for an interpreter that is used as it is."""
    slot = _take_slot("python", key, runtime)
    is_new = slot.manifest() is None
    slot.folder.mkdir(exist_ok=True)
    slot.finish(_Manifest(key=key))
    if is_new:
        _prune(runtime)
    return slot.folder


def cached_environment(spec: EnvSpec, needs: Needs, python: str, installer: Installer) -> Environment:
    runtime, written = installer.runtime, _unresolved_key(spec, needs, python, installer)
    offline_key = files.short_digest([written, needs.day])
    if runtime.settings.offline:
        built = (slot.manifest() for slot in reversed(_slots(runtime)))
        if not (key := next((m.key for m in built if m and m.offline_key == offline_key), "")):
            raise EnvironmentFailure(f"offline, and {spec.name} has not been built with these inputs. Run once online")
        recipe = Recipe(spec, needs.packages, Family(), [(c, "") for c in needs.checkouts_with(spec)], installer)
    else:
        recipe = resolve_recipe(spec, needs, python, installer)
        commits = [commit for _, commit in recipe.commits]
        key = files.short_digest([written, recipe.installer.interpreter.python, recipe.family.pins, commits])
    slot = _take_slot(spec.name, key, runtime)
    populator = Populator(recipe, recipe.installer.interpreter.in_prefix(slot.folder / "venv"), slot.folder)
    if manifest := _current_manifest(slot, populator):
        runtime.console.say(f"reusing {slot.folder.name}")
        if not populator.projects_changed():
            os.utime(slot.folder / MANIFEST)
            return replace(populator.environment(), reused=True)
        with slot.building():
            setup_log(slot.folder).unlink(missing_ok=True)
            populator.rebuild_projects()
            slot.finish(manifest.model_copy(update={"installed": _installed(populator.contents)}))
    elif runtime.settings.offline:
        raise EnvironmentFailure(f"offline, and the built environment of {spec.name} is in use or damaged")
    else:
        with slot.building():
            _build(slot, populator, _Manifest(key=key, offline_key=offline_key))
        _prune(runtime)
    return populator.environment()


def _build(slot: _Slot, populator: Populator, manifest: _Manifest) -> None:
    files.remove(slot.folder)
    slot.folder.mkdir()
    base, venv = populator.recipe.installer.interpreter, slot.folder / "venv"
    argv = [base.python, "-m", "venv", "--without-pip", str(venv)]
    if not (finished := base.run(populator.runtime.guard, argv, log=setup_log(slot.folder))).ok:
        raise InstallerError("create the environment", finished)
    populator.populate()
    state = {"contents": populator.contents, "installed": _installed(populator.contents)}
    slot.finish(manifest.model_copy(update=state | {"upgrades": populator.upgrades(), "venv_bytes": size_of(venv)}))


def _current_manifest(slot: _Slot, populator: Populator) -> _Manifest | None:
    """The slot's manifest, loaded into the populator. None if its packages were changed or an index has newer ones."""
    if not ((manifest := slot.manifest()) and manifest.contents and os.path.exists(populator.interpreter.python)):
        return None
    populator.contents = manifest.contents
    is_intact = manifest.installed == _installed(manifest.contents)
    if is_intact and (populator.runtime.settings.offline or manifest.upgrades == populator.upgrades()):
        return manifest
    populator.contents = Contents()
    return None


def _installed(contents: Contents) -> list[str]:
    with suppress(OSError):
        return sorted(set(os.listdir(contents.inventory.site_packages)) - {"__pycache__"})
    return []


def _unresolved_key(spec: EnvSpec, needs: Needs, python: str, installer: Installer) -> str:
    """A digest of the inputs that are known without asking any index."""
    runtime, settings = installer.runtime, installer.runtime.settings
    sources = [installer.config.options.get(key) for key in (*SOURCE_KEYS, "constraint", "pre")]

    def described(entry: Requirements) -> object:
        # The project at another commit lies in a new folder each time. It is rebuilt, so one environment serves all.
        projects = [(os.path.relpath(p.folder, settings.root), p.extras, p.editable) for p in entry.projects]
        # A dependency that a project drops must leave the environment too.
        metadata = [project.folder / name for project in entry.projects for name in _PROJECT_METADATA]
        digests = [files.sha256_of(path) for path in (*entry.archives, *metadata) if path.is_file()]
        return entry.text, entry.lines, entry.options, entry.constraints, projects, digests

    inputs = {
        "tools": (installer.interpreter.python, python, settings.installer),
        "sources": without_url_credentials(f"{sources} {settings.torch_index}"),
        "torch": spec.torch and described(spec.torch),
        "torch's source": spec.torch and [(p.folder, content_digest(p.folder, runtime)) for p in spec.torch.projects],
        "install": [*map(described, spec.install), needs.packages, spec.locked],
        "checkouts": [checkout.model_dump() for checkout in needs.checkouts_with(spec)],
        "variables": (spec.file.env, spec.file.activate and files.sha256_of(spec.activate_script(settings.root))),
    }
    return files.short_digest(inputs)


def _prune(runtime: Runtime) -> None:
    """Delete rubbish, then the least recently used environments, then downloads, until all fit the limit."""
    limit, downloads = runtime.settings.cache_limit, runtime.settings.cache_dir / "downloads"
    sizes = {slot: slot.size() for slot in _slots(runtime)}
    for slot in list(sizes):
        if (slot.manifest() is None or sum(sizes.values()) > limit) and (lock := slot.try_lock()) is not None:
            runtime.console.say(f"pruning {slot.folder.name} ({files.human_size(sizes.pop(slot))})")
            slot.discard()
            os.close(lock)
    # Files that uv has linked into an environment are already counted there.
    if sum(sizes.values()) + size_of(downloads, unshared_only=True) > limit:
        files.remove(downloads / "pip")
        runtime.guard.run(Command([find_uv_bin(), "cache", "clean", f"--cache-dir={downloads / 'uv'}"]), timeout=120)


def size_of(folder: Path, unshared_only: bool = False) -> int:
    total = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                total += size_of(Path(entry.path), unshared_only)
            elif (found := entry.stat(follow_symlinks=False)).st_nlink == 1 or not unshared_only:
                total += found.st_size
    return total
