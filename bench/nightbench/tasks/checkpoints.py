"""The `download` and `convert` tasks."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from nightbench.base.errors import BadInput
from nightbench.checkpoints.convert import describe_conversion, make_pth
from nightbench.checkpoints.ref import DEFAULT_MODEL, ModelRef
from nightbench.checkpoints.source import Source, describe_fetch, fetch, locate
from nightbench.envs.build import Surroundings, build_environment, existing_environment
from nightbench.envs.recipe import Needs
from nightbench.measure.request import DEFAULT_ENV
from nightbench.measure.sides import unpickler
from nightbench.specs.envspec import load_envspec
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Convert, Download


def _source(options: Download, call: Call) -> Source:
    ref = ModelRef.parse(options.model or DEFAULT_MODEL, options.revision, Path.cwd())
    return locate(ref, call.runtime.settings, may_update=True)


def _document(source: Source) -> dict[str, str | None]:
    return {"model": source.ref.model, "revision": source.commit, "folder": str(source.folder)}


def download(options: Download, call: Call) -> object:
    source, console = _source(options, call), call.runtime.console
    if options.plan:
        return call.show_plan({"download": [describe_fetch(source)]})
    console.step(f"Checkpoint {source.ref.model}")
    fetch(source, call.runtime)
    console.line(f"The model is in {source.folder}")
    return _document(source)


def convert(options: Convert, call: Call) -> object:
    source, runtime = _source(options, call), call.runtime
    if out := options.out:
        if not source.weights:
            raise BadInput(f"{source.pth} is already converted, so there is nothing to write to --out")
        source = dataclasses.replace(source, pth=Path(out).expanduser().resolve())
    if options.plan:
        return call.show_plan({"download": [describe_fetch(source)], "convert": [describe_conversion(source)]})

    runtime.console.step(f"Checkpoint {source.ref.model}")
    fetch(source, runtime)
    make_pth(source, runtime, lambda shards, folder: _unpickle(shards, folder, source, options, call))
    return _document(source) | {"path": str(source.pth)}


def _unpickle(shards: Sequence[Path], folder: Path, source: Source, options: Convert, call: Call) -> list[Path]:
    """Only .bin weights need an environment."""
    runtime = call.runtime
    if options.python:
        environment = existing_environment(options.python, Needs(["torch"], []), runtime)
    else:
        spec = load_envspec(options.env or DEFAULT_ENV, runtime.settings.root)
        runtime.console.say(f"the weights are pickles, which take a torch to read: using the environment {spec.name}")
        surroundings = Surroundings((), [source.folder, source.pth.parent])
        environment = build_environment(spec, Needs([], []), surroundings, runtime)
    return unpickler(environment, runtime)(shards, folder)
