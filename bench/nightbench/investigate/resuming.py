"""`compare --resume`: the two sides of a stored comparison, asked for again so that they can get more pairs."""

import dataclasses
from contextlib import suppress
from pathlib import Path

from nightbench.base.errors import BadInput
from nightbench.guard.runtime import Runtime
from nightbench.history.access import complete_run, fetch_records, open_history
from nightbench.history.store import read_run, run_folders
from nightbench.measure.request import Request, stored_request
from nightbench.measure.source import commit_to_repeat
from nightbench.model.run import JudgedBy, Run, RunStatus


def _candidates(folder: Path, group: str, runtime: Runtime) -> list[Path]:
    """A head's id begins with a time no earlier than its base's, which names the group."""
    if runtime.settings.remote_results:
        with open_history(runtime) as index:
            fetch_records([place for place, summary in index.runs() if summary["group"] == group], runtime)
    return [place for place in run_folders(folder.parent) if place.name >= group.partition("-")[0]]


def sides_of(folder: Path, runtime: Runtime) -> list[Path]:
    """The base's folder and the head's, given either."""
    run = read_run(folder)
    group: list[tuple[Path, Run]] = []
    for place in _candidates(folder, run.group, runtime):
        with suppress(BadInput):
            if len(group) < 2 and (other := read_run(place)).group == run.group:
                group.append((place, other))
    if len(group) != 2 or (run.purpose or "compare") != "compare" or run.is_ingested:
        raise BadInput(f"the run {run.id} is not one of the two sides of a `compare` or of a swap")
    if any(other.status is RunStatus.RUNNING for _, other in group):
        raise BadInput(f"the run {run.id} is still going on. Wait for it to end")
    return [place for place, other in sorted(group, key=lambda found: found[1].id != run.group)]


def as_judged_before(head: Path, runtime: Runtime) -> Runtime:
    """What the comparison was asked to decide stays, unless a flag says otherwise."""
    settings = runtime.settings
    then = read_run(head).request.judged or JudgedBy(min_change=settings.min_change, metrics=[])
    min_change = settings.min_change if "min_change" in settings.flags else then.min_change
    return runtime.with_settings(
        min_change=min_change,
        judged_metrics=settings.judged_metrics or then.metrics,
        results=settings.results if settings.remote_results else head.parent,
    )


def request_again(folder: Path, runtime: Runtime) -> Request:
    """A side that repeated a stored run has its own suites. Any other ran the head's, and must again."""
    request = dataclasses.replace(stored_request(folder), skip_finished=False)
    assert request.repeats
    run = request.repeats.run
    if run.request.repeats:
        return request
    commit = run.request.commit or commit_to_repeat(run, runtime)
    request = dataclasses.replace(request, commit=commit, repeats=None)
    if request.python:
        return request
    complete_run(folder, runtime, ["lock"])
    return dataclasses.replace(request, env=str(folder / "lock"), date=None)
