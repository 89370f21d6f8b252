"""`--resume`: the cases that did not finish are run into the same record, if nothing else has changed."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nightbench.base.errors import BadInput, EnvironmentFailure, GpuFailure
from nightbench.base.masking import mask_document
from nightbench.measure.plan import absolute_if_found
from nightbench.measure.request import Request, stored_request
from nightbench.measure.source import runs_own_code
from nightbench.model.run import Run, RunStatus

PROJECT_COMMIT = "the project's commit"


def resumed_request(folder: Path, given: Request) -> Request:
    """The run's own request on today's working tree, except where a flag is given again."""
    stored = stored_request(folder)
    assert stored.repeats
    run = stored.repeats.run
    if run.status is RunStatus.RUNNING:
        raise BadInput(f"the run {run.id} is still going on. Wait for it to end")
    if run.purpose is not None:
        raise BadInput(f"the run {run.id} is one side of a `{run.purpose}`. Run that task again")
    env, python = (name and absolute_if_found(name) for name in (given.env, given.python))
    given = dataclasses.replace(given, env=env, python=python, suites=list(map(absolute_if_found, given.suites)))
    return dataclasses.replace(
        stored.overridden_by(given), label="", variant=run.variant, repeats=None, is_resumed=True
    )


def continued(earlier: Run, now: Run) -> Run:
    now = Run.model_validate(mask_document(now.as_json()))
    if differences := list(_differences(earlier, now)):
        raise EnvironmentFailure(
            f"cannot resume {earlier.id}, as the environment differs: {'; '.join(differences[:8])}. "
            "Put that back (`--env <run>/lock` rebuilds the packages), or start a new run"
        )
    cases = [c for c in earlier.cases if c.part_of is None and c.pair is None], now.cases
    before, after = ([(c.key, c.workload, c.workload_version) for c in side] for side in cases)
    if before != after:
        changed = next(
            (c.title for c, old in zip(earlier.cases, before, strict=False) if old not in after), "one was added"
        )
        raise BadInput(f"cannot resume {earlier.id}, as its cases have changed ({changed}). Start a new run")
    earlier.status, earlier.error, earlier.finished = RunStatus.RUNNING, None, None
    earlier.resumed = [*earlier.resumed, now.started]
    return earlier


def _differences(earlier: Run, now: Run) -> Iterator[str]:
    before, after = circumstances(earlier), circumstances(now)
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) != after.get(key):
            yield f"{key} was {before.get(key) or 'absent'} and is {after.get(key) or 'absent'}"
    then, today = earlier.source, now.source
    if runs_own_code(earlier):
        if then.changes and today.changes not in (None, then.changes):
            yield "the project has other uncommitted changes"
        for name, fingerprint in (then.untracked or {}).items():
            if (today.untracked or {}).get(name, fingerprint) != fingerprint:
                yield f"{name} has changed"


def circumstances(run: Run) -> dict[str, Any]:
    environment, machine = run.environment, run.machine
    return {
        **environment.packages,
        **environment.checkpoints,
        **{checkout.repo: checkout.commit for checkout in environment.checkouts},
        "the environment's name": environment.name,
        "Python": environment.python,
        "torch's commit": environment.torch_commit,
        "the device": environment.torch and environment.torch.device,
        "the image": environment.image_id,
        "the CPU": machine.cpu,
        "the GPU": ", ".join(gpu.name for gpu in machine.gpus),
        "the driver": machine.driver,
        PROJECT_COMMIT: run.source.sha and run.source.sha + " with changes" * run.source.dirty,
    }


def check_clock_policy(run: Run, policy: str) -> None:
    earlier = run.machine.clock_policy
    if policy != earlier and any(not case.status.is_unfinished for case in run.cases):
        raise GpuFailure(f"cannot resume {run.id}: its clocks were '{earlier}', and are now '{policy}'")
