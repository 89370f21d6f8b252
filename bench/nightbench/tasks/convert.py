"""The `convert` task."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput
from nightbench.tasks.download import Download, described
from nightbench.tasks.options import Value

if TYPE_CHECKING:
    from nightbench.checkpoints.source import Source
    from nightbench.tasks.chain import Call


class Convert(Download):
    """Write a model as gpt-fast's model.pth.

    Example: convert --model owner/name
    """

    out: Value = Value("The file to write (default: model.pth beside the weights).")
    env: Value = Value("The env spec whose torch reads .bin weights (default: pinned).")
    python: Value = Value("An interpreter with torch, to read .bin weights.")


def convert(options: Convert, call: Call) -> object:
    from nightbench.checkpoints.convert import describe_conversion, make_pth
    from nightbench.checkpoints.source import describe_fetch, fetch

    source, runtime = options.source(call.runtime.settings), call.runtime
    if out := options.out:
        if not source.weights:
            raise BadInput(f"{source.pth} is already converted, so there is nothing to write to --out")
        source = dataclasses.replace(source, pth=Path(out).expanduser().resolve())
    if options.plan:
        return call.show_plan({"download": [describe_fetch(source)], "convert": [describe_conversion(source)]})

    runtime.console.step(f"Checkpoint {source.ref.model}")
    fetch(source, runtime)
    make_pth(source, runtime, lambda shards, folder: _unpickle(shards, folder, source, options, call))
    return described(source) | {"path": str(source.pth)}


def _unpickle(shards: Sequence[Path], folder: Path, source: Source, options: Convert, call: Call) -> list[Path]:
    """Only .bin weights need an environment, so only they pay for these imports."""
    from nightbench.envs.build import Surroundings, build_environment, existing_environment
    from nightbench.envs.recipe import Needs
    from nightbench.measure.checkpoints import unpickler
    from nightbench.measure.request import DEFAULT_ENV
    from nightbench.specs.envspec import load_envspec

    runtime = call.runtime
    if options.python:
        environment = existing_environment(options.python, Needs(["torch"], []), runtime)
    else:
        spec = load_envspec(options.env or DEFAULT_ENV, runtime.settings.root)
        runtime.console.say(f"the weights are pickles, which take a torch to read: using the environment {spec.name}")
        environment = build_environment(
            spec, Needs([], []), Surroundings((), [source.folder, source.pth.parent]), runtime
        )
    return unpickler(environment, runtime)(shards, folder)
