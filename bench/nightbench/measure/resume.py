"""`--resume` and `--skip-finished`: what was measured before counts only while all that it depends on is unchanged."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice
from pathlib import Path

from nightbench.base.errors import BadInput, EnvironmentFailure
from nightbench.base.files import short_digest
from nightbench.base.masking import mask_document, public_variables
from nightbench.history.access import runs_alike
from nightbench.history.store import OpenRun
from nightbench.measure.plan import absolute_if_found
from nightbench.measure.request import Request, stored_request
from nightbench.measure.sides import Side
from nightbench.measure.source import MOST_SEEN, files_under, is_code, runs_own_code, untracked
from nightbench.model.conditions import setting_apart
from nightbench.model.run import CaseRecord, Run, RunStatus, Status, without_repeats
from nightbench.workloads.suite import named_values

_PROJECT_COMMIT = "the project's commit"
_MOST_RUNS_READ = 100
_OF_TORCH = re.compile(r"(G?OMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|MALLOC|ATEN|CUBLAS|CUDNN|CUDA|NCCL|TRITON|LD)_|(PY)?TORCH")
# These differ from one terminal or job to the next. The record shows what our own settings and the choice of cards did.
_OF_THE_SESSION = re.compile(
    r"(GITHUB|RUNNER|ACTIONS|CI|BUILDKITE|CIRCLE|SLURM|SLURMD|SUBMITIT|WORKFLOW|SSH|XDG|DBUS|SYSTEMD|VSCODE|NIGHTBENCH)_"
    r"|TERM|TMUX|Image|(_|PWD|OLDPWD|SHLVL|COLUMNS|LINES|HOSTNAME|TMPDIR|WINDOWID|INVOCATION_ID|JOURNAL_STREAM)$"
    r"|CUDA_VISIBLE_DEVICES"
)
_WRITTEN_AFTER_A_RUN = (".html", ".md", ".log")


def resumed_request(folder: Path, given: Request) -> Request:
    """The run's own request on today's working tree, except where a flag is given again."""
    stored = stored_request(folder)
    run = stored.stored_run
    if run.status is RunStatus.RUNNING:
        raise BadInput(f"the run {run.id} is still going on. Wait for it to end")
    if run.purpose is not None:
        raise BadInput(f"the run {run.id} is one side of a `{run.purpose}`. Run that task again")
    env, python = (name and absolute_if_found(name) for name in (given.env, given.python))
    given = replace(given, env=env, python=python, suites=list(map(absolute_if_found, given.suites)))
    stored = replace(stored, label="", variant=run.variant, skip_finished=run.request.skip_finished)
    return replace(stored.overridden_by(given), repeats=None, is_resumed=True)


def continued(earlier: Run, now: Run) -> Run:
    """The earlier record, opened again for more cases or more pairs."""
    now = Run.model_validate(mask_document(now.as_json()))
    if differences := list(_differences(earlier, now)):
        raise EnvironmentFailure(
            f"cannot resume {earlier.id}, as the environment differs: {'; '.join(differences[:8])}. "
            "Put that back (`--env <run>/lock` rebuilds the packages), or start a new run"
        )
    cases = [c for c in without_repeats(earlier.cases) if c.part_of is None], now.cases
    before, after = ([(c.key, c.workload, c.workload_version) for c in side] for side in cases)
    if before != after:
        gone = (case.title for case, old in zip(earlier.cases, before, strict=False) if old not in after)
        changed = next(gone, "one was added")
        raise BadInput(f"cannot resume {earlier.id}, as its cases have changed ({changed}). Start a new run")
    earlier.status, earlier.error, earlier.finished = RunStatus.RUNNING, None, None
    earlier.resumed = [*earlier.resumed, now.started]
    return earlier


def _differences(earlier: Run, now: Run) -> Iterator[str]:
    before, after = _circumstances(earlier), _circumstances(now)
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) != after.get(key):
            then, today = ("absent" if value in (None, "") else value for value in (before.get(key), after.get(key)))
            yield f"{key} was {then} and is {today}"
    if runs_own_code(earlier):
        if earlier.source.changes and now.source.changes not in (None, earlier.source.changes):
            yield "the project has other uncommitted changes"
        for name, fingerprint in (earlier.source.untracked or {}).items():
            if (now.source.untracked or {}).get(name, fingerprint) != fingerprint:
                yield f"{name} has changed"


def _circumstances(run: Run) -> dict[str, object]:
    environment, machine, source = run.environment, run.machine, run.source
    return {
        **environment.packages,
        **{f"the setting {name}": value for name, value in setting_apart(run.request.conditions).items()},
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
        _PROJECT_COMMIT: f"{source.sha} with changes" if source.sha and source.dirty else source.sha,
    }


def skip_finished(runs: Sequence[OpenRun], sides: Sequence[Side]) -> None:
    """Of two sides, a case is skipped on both or on neither: a comparison needs both."""
    runtime = sides[0].runtime
    finished = [_finished(run.record, side) for run, side in zip(runs, sides, strict=True)]
    for run, own in zip(runs, finished, strict=True):
        cases = run.record.cases
        for case in cases:
            key = _key(case, run.record)
            if case.status is Status.PENDING and all(key in found for found in finished):
                case.status, case.error, case.finished_in = Status.SKIPPED, f"finished in the run {own[key]}", own[key]
        runtime.console.say(f"{sum(bool(case.finished_in) for case in cases)} of {len(cases)} cases are finished")
        run.save()


def _key(case: CaseRecord, run: Run) -> tuple[object, ...]:
    return case.key, case.workload_version, run.request.definitions.get(case.suite)


def _finished(now: Run, side: Side) -> dict[tuple[object, ...], str]:
    """By case, the run that measured it."""
    own_code = runs_own_code(now)
    if own_code and (now.source.dirty or not now.source.sha):
        return {}
    loose = list(islice(_loose_files(side, own_code), MOST_SEEN))
    if len(loose) == MOST_SEEN:
        return {}
    changed = {path: max(path.lstat().st_ctime, path.stat().st_ctime) for path in loose if path.exists()}
    code_changed = max((when for path, when in changed.items() if is_code(path)), default=0.0)
    any_changed = max(changed.values(), default=0.0)

    def has_seen_them(run: Run) -> bool:
        """A benchmark may write data files itself, but not its code."""
        started, ended = (datetime.fromisoformat(str(text)).timestamp() for text in (run.started, run.finished))
        is_here = run.machine.host == now.machine.host
        return not changed or (is_here and code_changed <= started and any_changed <= ended)

    premises = _premises(now, own_code)
    found: dict[tuple[object, ...], str] = {}
    runnable = {case.title for case in side.plan.runnable}
    revisions = {
        _key(entry, now): case.workload.revision(case, side.runtime)
        for entry, case in zip(now.cases, side.plan.cases, strict=False)
        if entry.status is Status.PENDING and case.title in runnable
    }
    wanted = {str(key[0]) for key in revisions}
    for run in islice(runs_alike(now, wanted, own_code, side.runtime), _MOST_RUNS_READ):
        if run.finished and not run.is_ingested and _premises(run, own_code) == premises and has_seen_them(run):
            for case in run.cases:
                key, revision = _key(case, run), case.details.get("checkpoint", {}).get("revision")
                is_alike = key in revisions and revisions[key] in (None, revision)
                if is_alike and case.status is Status.OK and key not in found:
                    found[key] = run.id
                    wanted.discard(case.key)
    return found


def _loose_files(side: Side, own_code: bool) -> Iterator[Path]:
    """What a case may read that neither a commit nor a package's version stands for."""
    runtime, cases, environment = side.runtime, side.plan.cases, side.environment
    models = {case.model_ref for case in cases if isinstance(case.params.get("model"), str)}
    yield from files_under((Path(ref.model) for ref in models if ref.is_local and os.path.exists(ref.model)), runtime)
    if own_code:
        variables = environment.interpreter.all_variables()
        folders = set(environment.inventory.source_folders.values()) | {case.suite.folder for case in cases}
        folders |= {Path(name).absolute() for name in variables.get("PYTHONPATH", "").split(os.pathsep) if name}
        values = (text for case in cases for _, text in named_values("", [case.params, case.suite.file.model_dump()]))
        folders |= {Path(text) for text in values if text.startswith("/") and os.path.exists(text)}
        outside = (folder for folder in folders if not folder.is_relative_to(runtime.settings.root))
        yield from files_under(outside, runtime, with_hidden=True)
        loose = untracked(runtime, with_ignored=True, with_hidden=True)
        yield from (path for path in loose if path.suffix not in _WRITTEN_AFTER_A_RUN)


def variables_digest(own_code: bool) -> str:
    """Of the shell's variables that may bear on a case. A run stores only this, as one may hold anything."""
    wanted = (name for name in public_variables() if own_code or _OF_TORCH.match(name))
    return short_digest({name: os.environ[name] for name in sorted(wanted) if not _OF_THE_SESSION.match(name)})


def _premises(run: Run, own_code: bool) -> tuple[object, ...]:
    """Equal for runs of which one may stand for the other. The project counts only where its own code runs."""
    environment, machine = run.environment, run.machine
    project = {"untracked": run.source.untracked} if own_code else {_PROJECT_COMMIT: None}
    beyond_resuming = run.variant, machine.clock_policy, machine.cpu_count, environment.torch, environment.origins
    return _circumstances(run) | project, beyond_resuming, run.request.variables
