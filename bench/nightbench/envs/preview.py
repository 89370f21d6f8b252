"""What building an environment would do, with versions resolved and nothing installed."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from nightbench.envs import clones, container
from nightbench.envs.build import Surroundings, base_interpreter
from nightbench.envs.installer import installer_for
from nightbench.envs.recipe import Needs, find_python, resolve_recipe, swap_lines
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import EnvSpec


def preview_environment(spec: EnvSpec, needs: Needs, surroundings: Surroundings, runtime: Runtime) -> Iterator[str]:
    base, (kind, name) = base_interpreter(spec, runtime), spec.base
    if kind == "image":
        yield f"start {shlex.join(container.start_command(spec, surroundings.gpus, surroundings.folders, runtime))}"
    if spec.file.activate:
        yield f"source {spec.file.activate} for its variables"
    if kind in ("venv", "conda"):
        yield f"copy {clones.find_venv(name, runtime.settings.root) if kind == 'venv' else spec.file.base}"
    if not (python := find_python(spec.file.python, base, runtime, fetch=False)):
        yield f"fetch Python {spec.file.python} with uv"
    elif not kind:
        tools = f"Python {python.version} ({python.path}) and {runtime.settings.installer}"
        yield f"use {tools}, or reuse an equal environment"
    if not python or runtime.settings.offline:
        yield f"install {spec.file.torch} (not resolved: {'offline' if python else 'its Python is missing'})"
        return
    installer = installer_for(replace(base, python=python.path), runtime, None)
    recipe = resolve_recipe(spec, replace(needs, uses_gpu=bool(surroundings.gpus)), python.version, installer)
    if spec.torch:
        guess = f" (resolved for Python {python.version})" if kind and not spec.file.python else ""
        yield f"install {' '.join(recipe.family.pins.values()) or spec.torch.text}{guess}"
    yield from (f"install {entry.text}, with torch held" for entry in spec.install)
    for checkout, commit in recipe.commits:
        yield f"check out {checkout.label} ({commit})"
        yield from (f"run {shlex.join(command)} there" for command in checkout.setup)
    if needs.packages:
        yield f"install {', '.join(needs.packages)} for the suite, unless present"
    if spec.swap_install:
        lines = swap_lines(spec.swap_install, python.version, needs.day, installer)
        yield f"make a second variant with {' '.join(lines)}"
