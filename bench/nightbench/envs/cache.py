"""Environments built from nothing. One is reused when its resolved inputs are unchanged and its build finished."""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure
from nightbench.base.files import slug
from nightbench.base.masking import without_url_credentials
from nightbench.envs.environment import CheckedOut, Environment, Inventory, compile_caches, setup_log
from nightbench.envs.family import Family
from nightbench.envs.installer import Installer, InstallerError, Request, download_caches, installer_for, uv_program
from nightbench.envs.interpreter import Interpreter
from nightbench.envs.populate import Populator
from nightbench.envs.pythons import resolve_for_a_python
from nightbench.envs.recipe import Needs, Recipe, checkouts_of, resolved_key, written_key
from nightbench.guard.command import Command
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import EnvSpec

_MANIFEST, _FORMAT = "finished.json", 1
_SLOT_PATTERN = "*-" + "[0-9a-f]" * 16 + "-[0-9]*"


@dataclass(frozen=True)
class Slot:
    folder: Path

    def manifest(self) -> dict[str, Any] | None:
        manifest = files.read_json_object(self.folder / _MANIFEST)
        return manifest if manifest and manifest.get("format") == _FORMAT else None

    def finish(self, content: dict[str, Any]) -> None:
        self.write(_MANIFEST, {**content, "format": _FORMAT})

    def write(self, name: str, document: object) -> None:
        """In place, so that a kill leaves no temporary file. The slot is locked, and cut-off JSON reads as missing."""
        (self.folder / name).write_text(json.dumps(document), "utf-8")

    def unfinish(self) -> None:
        (self.folder / _MANIFEST).unlink(missing_ok=True)

    def discard(self) -> None:
        self.unfinish()
        files.remove(self.folder)

    def mark_used(self) -> None:
        os.utime(self.folder / _MANIFEST)

    def last_used(self) -> float:
        with suppress(OSError):
            return (self.folder / _MANIFEST).stat().st_mtime
        return 0.0

    def try_lock(self) -> int | None:
        locks = self.folder.parent / ".locks"
        locks.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(locks / self.folder.name, os.O_RDWR | os.O_CREAT, 0o666)
        if files.try_lock(descriptor):
            return descriptor
        os.close(descriptor)
        return None


def envs_folder(runtime: Runtime) -> Path:
    return runtime.settings.cache_dir / "envs"


def all_slots(runtime: Runtime) -> list[Slot]:
    """Least recently used first."""
    return sorted(map(Slot, envs_folder(runtime).glob(_SLOT_PATTERN)), key=Slot.last_used)


def take_slot(name: str, key: str, runtime: Runtime) -> Slot:
    """Ours until the task ends. A task that runs beside us gets a copy of its own."""
    for copy in itertools.count():
        slot = Slot(envs_folder(runtime) / f"{slug(name)}-{key}-{copy}")
        if (lock := slot.try_lock()) is not None:
            runtime.guard.hold(lock)
            os.close(lock)
            return slot
    raise AssertionError


@contextmanager
def building(slot: Slot) -> Iterator[None]:
    """A slot without a manifest is never used, so a kill leaves only rubbish that the next build prunes."""
    slot.unfinish()
    try:
        yield
    except BaseException:
        with suppress(OSError):
            slot.discard()
        raise


def size_of(folder: Path, unshared_only: bool = False) -> int:
    total = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                total += size_of(Path(entry.path), unshared_only)
            elif (found := entry.stat(follow_symlinks=False)).st_nlink == 1 or not unshared_only:
                total += found.st_size
    return total


def prune(runtime: Runtime) -> None:
    """Delete rubbish, then the least recently used environments, then downloads, until all fit the limit."""
    limit = runtime.settings.cache_limit
    sizes = {slot: _slot_size(slot) for slot in all_slots(runtime)}
    for slot in list(sizes):
        if (slot.manifest() is None or sum(sizes.values()) > limit) and (lock := slot.try_lock()) is not None:
            runtime.console.say(f"pruning {slot.folder.name} ({files.human_size(sizes.pop(slot))})")
            slot.discard()
            os.close(lock)
    caches = download_caches(runtime.settings)
    # Files that uv has linked into an environment are already counted there.
    if sum(sizes.values()) + sum(size_of(folder, unshared_only=True) for folder in caches.values()) > limit:
        files.remove(caches["pip"])
        runtime.guard.run(Command([uv_program(), "cache", "clean", "--cache-dir", str(caches["uv"])]), timeout=120)


def _slot_size(slot: Slot) -> int:
    """A venv does not change once it is finished, so its size is measured once."""
    if not (manifest := slot.manifest()):
        return 0
    others = (path for path in slot.folder.iterdir() if path.name != "venv")
    return int(manifest.get("venv_bytes", 0)) + sum(map(size_of, others))


def cached_environment(spec: EnvSpec, needs: Needs, base: Interpreter, python: str, runtime: Runtime) -> Environment:
    resolver = installer_for(base, runtime, runtime.guard.scratch / "resolve.log")
    written = written_key(spec, needs, python, resolver)
    if runtime.settings.offline:
        key, recipe = _last_built(spec, needs, written, runtime)
    else:
        recipe, chosen = resolve_for_a_python(spec, needs, python, resolver)
        key = resolved_key(written if chosen == base else written + chosen.python, recipe)
        base = chosen
    slot = take_slot(spec.name, key, runtime)
    interpreter = base.in_prefix(slot.folder / "venv")
    interpreter = interpreter.with_variables(compile_caches(slot.folder) | spec.file.env)
    populator = Populator(recipe, installer_for(interpreter, runtime, setup_log(slot.folder)), slot.folder)
    manifest = slot.manifest()
    reused = manifest is not None and _is_current(manifest, populator.installer, runtime)
    if manifest and reused:
        runtime.console.say(f"reusing {slot.folder.name}")
        slot.mark_used()
        populator.built = manifest.get("built", {})
        if populator.projects_changed():
            manifest, reused = _rebuild_projects(slot, manifest, populator), False
    elif runtime.settings.offline:
        raise EnvironmentFailure(f"offline, and the built environment of {spec.name} is in use or damaged")
    else:
        manifest = _build(slot, base, populator, {"written": written, "key": key, "day": str(needs.day)})
        prune(runtime)
    checkouts = [
        CheckedOut(checkout, commit, Path(folder))
        for (checkout, _), (commit, folder) in zip(recipe.commits, manifest["checkouts"], strict=True)
    ]
    inventory = Inventory(**manifest["inventory"])
    return Environment(spec.name, interpreter, inventory, slot.folder, spec, checkouts, reused)


def _last_built(spec: EnvSpec, needs: Needs, written: str, runtime: Runtime) -> tuple[str, Recipe]:
    for slot in reversed(all_slots(runtime)):
        manifest = slot.manifest() or {}
        if manifest.get("written") == written and manifest["day"] == str(needs.day):
            commits = [(checkout, "") for checkout in checkouts_of(spec, needs)]
            return manifest["key"], Recipe(spec, needs.packages, Family(), commits)
    raise EnvironmentFailure(f"offline, and {spec.name} has not been built with these inputs. Run it once online")


def _build(slot: Slot, base: Interpreter, populator: Populator, identity: dict[str, str]) -> dict[str, Any]:
    runtime = populator.installer.runtime
    slot.discard()
    with building(slot):
        slot.folder.mkdir(parents=True)
        installer_for(base, runtime, setup_log(slot.folder)).create_venv(slot.folder / "venv")
        checkouts = populator.populate()
        movable = [name for name in populator.packages if name not in (*populator.held, *populator.from_torch)]
        asked = [_storable(request) for request in populator.asked]
        manifest = {
            **identity,
            "checkouts": [(checkout.commit, str(checkout.folder)) for checkout in checkouts],
            "held": populator.held,
            "from_torch": populator.from_torch,
            "asked": asked,
            "movable": movable,
            # Not always empty: a later line of `install` may hold back what an earlier one leaves open.
            "upgrades": _upgrades(asked, movable, populator.installer),
            "venv_bytes": size_of(slot.folder / "venv"),
        }
        return _finish(slot, manifest, populator)


def _rebuild_projects(slot: Slot, manifest: dict[str, Any], populator: Populator) -> dict[str, Any]:
    populator.held, populator.from_torch = manifest["held"], manifest["from_torch"]
    with building(slot):
        setup_log(slot.folder).unlink(missing_ok=True)
        populator.rebuild_projects()
        return _finish(slot, manifest | {"held": populator.held}, populator)


def _finish(slot: Slot, manifest: dict[str, Any], populator: Populator) -> dict[str, Any]:
    inventory = populator.take_inventory()
    manifest = manifest | {
        "inventory": dataclasses.asdict(inventory),
        "built": populator.built,
        "fingerprint": _fingerprint(inventory.site_packages),
    }
    slot.finish(manifest)
    return manifest


def _fingerprint(site_packages: str) -> str | None:
    """Changes when anyone installs or removes a package."""
    try:
        return files.short_digest(sorted(set(os.listdir(site_packages)) - {"__pycache__"}))
    except OSError:
        return None


def _is_current(manifest: dict[str, Any], installer: Installer, runtime: Runtime) -> bool:
    intact = manifest["fingerprint"] == _fingerprint(manifest["inventory"]["site_packages"])
    if not intact or not os.path.exists(installer.interpreter.python):
        return False
    if runtime.settings.offline:
        return True
    quiet = installer_for(installer.interpreter, runtime, runtime.guard.scratch / "resolve.log")
    return bool(manifest["upgrades"] == _upgrades(manifest["asked"], manifest["movable"], quiet))


def _storable(request: Request) -> dict[str, Any]:
    return {
        "label": request.label,
        "lines": request.lines,
        "options": request.options,
        "constraints": request.constraints,
    }


def _upgrades(asked: list[dict[str, Any]], movable: list[str], installer: Installer) -> list[list[str] | None]:
    answers: list[list[str] | None] = []
    for stored in asked if movable else []:
        request = Request(stored["label"], stored["lines"], list(map(tuple, stored["options"])), stored["constraints"])
        try:
            answers.append([without_url_credentials(line) for line in installer.upgrades(request, movable)])
        except InstallerError as error:
            if error.transient:
                raise
            answers.append(None)
    return answers
