"""What building an environment would do, with versions resolved and nothing installed."""

import dataclasses
import platform
import shlex
from collections.abc import Iterator

from nightbench.envs import clones
from nightbench.envs.build import Surroundings, base_interpreter, container_arguments
from nightbench.envs.container import find_engine
from nightbench.envs.installer import installer_for
from nightbench.envs.pythons import find_python, resolve_for_a_python
from nightbench.envs.recipe import Needs, resolve_recipe
from nightbench.envs.swap import swap_lines
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import ContainerOptions, EnvSpec


def preview_environment(spec: EnvSpec, needs: Needs, surroundings: Surroundings, runtime: Runtime) -> Iterator[str]:
    base = base_interpreter(spec, runtime)
    yield from _starting_point(spec, surroundings, runtime)
    found = find_python(spec.file.python, base, runtime, fetch=False)
    if found is None:
        yield f"fetch Python {spec.file.python} with uv"
    elif not spec.file.base:
        yield f"use Python {found[1]} ({found[0]}) and {runtime.settings.installer}, or reuse an equal environment"
    if found is None or runtime.settings.offline:
        yield f"install {spec.file.torch} (not resolved: {'offline' if found else 'its Python is missing'})"
        return
    installer = installer_for(dataclasses.replace(base, python=found[0]), runtime, None)
    needs = dataclasses.replace(needs, uses_gpu=bool(surroundings.gpus))
    if spec.file.base:
        recipe = resolve_recipe(spec, needs, found[1], installer)
    else:
        recipe = resolve_for_a_python(spec, needs, found[1], installer)[0]
    if spec.torch:
        guess = f" (resolved for Python {platform.python_version()})" if spec.file.base and not spec.file.python else ""
        yield f"install {' '.join(recipe.family.pins.values()) or spec.torch.text}{guess}"
    yield from (f"install {entry.text}, with torch held" for entry in spec.install)
    for checkout, commit in recipe.commits:
        yield f"check out {checkout.label} ({commit})"
        yield from (f"run {shlex.join(command)} there" for command in checkout.setup)
    if needs.packages:
        yield f"install {', '.join(needs.packages)} for the suite, unless present"
    if spec.swap_install:
        yield f"make a second variant with {' '.join(swap_lines(spec.swap_install, found[1], needs.day, installer))}"


def _starting_point(spec: EnvSpec, surroundings: Surroundings, runtime: Runtime) -> Iterator[str]:
    kind, name = spec.base
    if kind == "image":
        engine = find_engine(spec.file.container or ContainerOptions())
        yield f"start {shlex.join([engine, 'run', *container_arguments(spec, engine, surroundings, [], runtime)])}"
    if spec.file.activate:
        yield f"source {spec.file.activate} for its variables"
    if kind in ("venv", "conda"):
        yield f"copy {clones.find_venv(name, runtime.settings.root) if kind == 'venv' else spec.file.base}"
