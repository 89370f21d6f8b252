"""Environments built from nothing. One is reused when its resolved inputs are unchanged and its build finished."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure
from nightbench.base.masking import without_url_credentials
from nightbench.envs import slots
from nightbench.envs.environment import CheckedOut, Environment, Inventory, compile_caches, setup_log
from nightbench.envs.family import Family
from nightbench.envs.installer import Installer, InstallerError, Request, installer_for
from nightbench.envs.interpreter import Interpreter
from nightbench.envs.populate import Populator
from nightbench.envs.pythons import resolve_for_a_python
from nightbench.envs.recipe import Needs, Recipe, checkouts_of, resolved_key, written_key
from nightbench.envs.slots import Slot
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import EnvSpec


def cached_environment(spec: EnvSpec, needs: Needs, base: Interpreter, python: str, runtime: Runtime) -> Environment:
    resolver = installer_for(base, runtime, runtime.guard.scratch / "resolve.log")
    written = written_key(spec, needs, python, resolver)
    if runtime.settings.offline:
        key, recipe = _last_built(spec, needs, written, runtime)
    else:
        recipe, chosen = resolve_for_a_python(spec, needs, python, resolver)
        key = resolved_key(written if chosen == base else written + chosen.python, recipe)
        base = chosen
    slot = slots.take_slot(spec.name, key, runtime)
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
        slots.prune(runtime)
    checkouts = [
        CheckedOut(checkout, commit, Path(folder))
        for (checkout, _), (commit, folder) in zip(recipe.commits, manifest["checkouts"], strict=True)
    ]
    inventory = Inventory(**manifest["inventory"])
    return Environment(spec.name, interpreter, inventory, slot.folder, spec, checkouts, reused)


def _last_built(spec: EnvSpec, needs: Needs, written: str, runtime: Runtime) -> tuple[str, Recipe]:
    for slot in reversed(slots.all_slots(runtime)):
        manifest = slot.manifest() or {}
        if manifest.get("written") == written and manifest["day"] == str(needs.day):
            commits = [(checkout, "") for checkout in checkouts_of(spec, needs)]
            return manifest["key"], Recipe(spec, needs.packages, Family(), commits)
    raise EnvironmentFailure(f"offline, and {spec.name} has not been built with these inputs. Run it once online")


def _build(slot: Slot, base: Interpreter, populator: Populator, identity: dict[str, str]) -> dict[str, Any]:
    runtime = populator.installer.runtime
    slot.discard()
    with slots.building(slot):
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
            "venv_bytes": slots.size_of(slot.folder / "venv"),
        }
        return _finish(slot, manifest, populator)


def _rebuild_projects(slot: Slot, manifest: dict[str, Any], populator: Populator) -> dict[str, Any]:
    populator.held, populator.from_torch = manifest["held"], manifest["from_torch"]
    with slots.building(slot):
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
