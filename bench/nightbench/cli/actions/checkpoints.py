"""The `download` and `convert` tasks."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from nightbench.checkpoints.prepare import describe_conversion, describe_fetch, fetch, make_pth
from nightbench.checkpoints.source import Source, locate
from nightbench.cli.lifecycle import Call
from nightbench.errors import BadInput
from nightbench.workloads.base import ModelRef
from nightbench.workloads.llama import DEFAULT_MODEL


def _source(call: Call) -> Source:
    ref = ModelRef.parse(call.flags["model"] or DEFAULT_MODEL, call.flags["revision"], Path.cwd())
    return locate(ref, call.runtime.settings)


def _described(source: Source) -> dict[str, str | None]:
    return {"model": source.ref.model, "revision": source.commit, "folder": str(source.folder)}


def download(call: Call) -> None:
    source, console = _source(call), call.runtime.console
    if call.only_plans:
        call.show_plan({"download": [describe_fetch(source)]})
        return
    console.step(f"Checkpoint {source.ref.model}")
    fetch(source, call.runtime)
    console.line(f"The model is in {source.folder}")
    console.document(_described(source))


def convert(call: Call) -> None:
    source, runtime = _source(call), call.runtime
    if out := call.flags["out"]:
        if source.weights is None:
            raise BadInput(f"{source.pth} is already converted, so there is nothing to write to --out")
        source = dataclasses.replace(source, pth=Path(out).expanduser().absolute())
    if call.only_plans:
        call.show_plan({"download": [describe_fetch(source)], "convert": [describe_conversion(source)]})
        return

    runtime.console.step(f"Checkpoint {source.ref.model}")
    fetch(source, runtime)
    make_pth(source, runtime, lambda shards, folder: _unpickle(shards, folder, source, call))
    runtime.console.document(_described(source) | {"path": str(source.pth)})


def _unpickle(shards: Sequence[Path], folder: Path, source: Source, call: Call) -> list[Path]:
    """Only .bin weights need an environment, so only they pay for these imports."""
    from nightbench.envs.build import Surroundings, build_environment, existing_environment
    from nightbench.envs.recipe import Needs
    from nightbench.plan import DEFAULT_ENV
    from nightbench.specs.envspec import load_envspec
    from nightbench.steps.checkpoints import unpickler

    runtime = call.runtime
    if call.flags["python"]:
        environment = existing_environment(call.flags["python"], Needs(["torch"], []), runtime)
    else:
        spec = load_envspec(call.flags["env"] or DEFAULT_ENV, runtime.settings.root)
        runtime.console.say(f"the weights are pickles, which take a torch to read: using the environment {spec.name}")
        environment = build_environment(
            spec, Needs([], []), Surroundings((), [source.folder, source.pth.parent]), runtime
        )
    return unpickler(environment, runtime)(shards, folder)
