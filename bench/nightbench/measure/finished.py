"""`--skip-finished`: a case is not measured again while all that it depends on is certainly unchanged."""

import os
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from nightbench.history.access import runs_alike
from nightbench.history.store import OpenRun
from nightbench.measure.resume import PROJECT_COMMIT, circumstances
from nightbench.measure.sides import Side
from nightbench.measure.source import MOST_SEEN, files_under, is_code, runs_own_code, untracked
from nightbench.model.run import CaseRecord, Run, Status

_MOST_RUNS_READ = 100
_WRITTEN_AFTER_A_RUN = (".html", ".md", ".log")


def skip_finished(runs: Sequence[OpenRun], sides: Sequence[Side]) -> None:
    """Of two sides, a case is skipped on both or on neither: a comparison needs both."""
    runtime = sides[0].plan.runtime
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
    changed = [(is_code(path), path.lstat().st_ctime, path.stat().st_ctime) for path in loose if path.exists()]
    newest = {
        kind: max((max(times) for code, *times in changed if code == kind), default=0.0) for kind in (True, False)
    }

    def has_seen_them(run: Run) -> bool:
        """A benchmark may write data files itself, but not its code."""
        started, ended = (datetime.fromisoformat(str(text)).timestamp() for text in (run.started, run.finished))
        is_here = run.machine.host == now.machine.host
        return not changed or (is_here and newest[True] <= started and newest[False] <= ended)

    environment = _environment_key(now, own_code)
    found: dict[tuple[object, ...], str] = {}
    runnable = {case.title for case in side.plan.runnable}
    revisions = {
        _key(entry, now): case.workload.revision(case, side.plan.runtime)
        for entry, case in zip(now.cases, side.plan.cases, strict=False)
        if entry.status is Status.PENDING and case.title in runnable
    }
    wanted = {str(key[0]) for key in revisions}
    for run in islice(runs_alike(now, wanted, own_code, side.plan.runtime), _MOST_RUNS_READ):
        if (
            not run.is_ingested
            and run.finished
            and _environment_key(run, own_code) == environment
            and has_seen_them(run)
        ):
            for case in run.cases:
                key, revision = _key(case, run), case.details.get("checkpoint", {}).get("revision")
                is_alike = key in revisions and revisions[key] in (None, revision)
                if is_alike and case.status is Status.OK and key not in found:
                    found[key] = run.id
                    wanted.discard(case.key)
    return found


def _loose_files(side: Side, own_code: bool) -> Iterator[Path]:
    """What a case may read that neither a commit nor a package's version stands for."""
    runtime, cases, environment = side.plan.runtime, side.plan.cases, side.environment
    models = {case.model_ref for case in cases if isinstance(case.params.get("model"), str)}
    yield from files_under((Path(ref.model) for ref in models if ref.is_local and os.path.exists(ref.model)), runtime)
    if own_code:
        variables = environment.interpreter.all_variables()
        folders = set(environment.inventory.source_folders.values()) | {case.suite.folder for case in cases}
        folders |= {Path(name).absolute() for name in variables.get("PYTHONPATH", "").split(os.pathsep) if name}
        outside = (folder for folder in folders if not folder.is_relative_to(runtime.settings.root))
        yield from files_under(outside, runtime)
        yield from (path for path in untracked(runtime, with_ignored=True) if path.suffix not in _WRITTEN_AFTER_A_RUN)


def _environment_key(run: Run, own_code: bool) -> dict[str, Any]:
    environment = run.environment
    key = circumstances(run) | {"variant": run.variant, "clocks": run.machine.clock_policy}
    key |= {
        "as probed": environment.torch,
        "origins": environment.origins,
        "cpus": run.machine.cpu_count,
    }
    if own_code:
        return key | {"untracked": run.source.untracked}
    return key | {PROJECT_COMMIT: None}
