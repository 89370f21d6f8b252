"""Which runs are of the default branch. They alone make baselines; every other run gets a line of its own."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence

from nightbench.model.dates import is_future
from nightbench.model.series import RunInfo

FUTURE = "a date in the future"
_USUAL = ("main", "master")
_RECENT, _FEWEST_AHEAD, _DAY = 20, 3, 86400

# Says whether a commit is on a branch, as the project's git knows it today.
OnBranch = Callable[[str, str], bool]


def assign_lines(runs: Sequence[RunInfo], configured: str | None, on_branch: OnBranch) -> dict[str, str | None]:
    """Sets each run's `line`, and returns each repository's default branch. `runs` are oldest first."""
    misdated, defaults = set(_misdated(runs)), {}
    for repo in dict.fromkeys(run.setting.repo for run in runs):
        own = [run for run in runs if run.setting.repo == repo and run not in misdated]
        default = defaults[repo] = configured or _default_branch(own)
        mainline = _mainline(own, default, configured)
        mainline |= _unplaced(own, mainline, lambda sha: bool(default) and on_branch(sha, str(default)))  # noqa: B023
        for run in own:
            name = run.branch if run.branch and (run.branch != default or run in mainline) else "HEAD"
            run.line = f"{name} (dirty)" if run.dirty else None if run in mainline else name
    for run in misdated:
        run.line = FUTURE
    return defaults


def _misdated(runs: Sequence[RunInfo]) -> list[RunInfo]:
    """Where the runs go on day by day from the past into the future, it is this machine's clock that is behind."""
    future = list(itertools.takewhile(lambda run: run.started and is_future(run.started), reversed(runs)))[::-1]
    steps = itertools.pairwise(runs[max(0, len(runs) - len(future) - 1) :])
    unbroken = len(list(itertools.takewhile(lambda pair: pair[1].time - pair[0].time < 1.5 * _DAY, steps)))
    return [] if len(future) == len(runs) else future[unbroken:] if unbroken >= _FEWEST_AHEAD else future


def _default_branch(runs: Sequence[RunInfo]) -> str | None:
    """As git last said; else main or master; else the commonest."""
    named = [run.branch for run in runs if run.branch]
    said = next((str(run.source["default_branch"]) for run in reversed(runs) if run.source.get("default_branch")), None)
    usual = [name for name in named if name in _USUAL]
    turns = [name for name, _ in itertools.groupby(usual)]
    if turns == ["master", "main"] and said in (None, *_USUAL):
        return "main"  # it was renamed, which a clone may not know yet
    return said or next((name for name, _ in Counter(usual[-_RECENT:] or named).most_common()), None)


def _mainline(runs: Sequence[RunInfo], default: str | None, configured: str | None) -> set[RunInfo]:
    """The runs that are known to be of the default branch, under its name of that day."""
    found = set()
    for run in runs:
        heeded = not configured or run.source.get("default_branch") in (None, configured)
        said = run.source.get("on_default_branch") if heeded else None
        has_no_branch = not run.branch and (not run.sha or (run.ingested and "on_default_branch" not in run.source))
        if said or (said is None and (has_no_branch or (run.branch and run.branch == default))):
            found.add(run)
    first = next((index for index, run in enumerate(runs) if run.branch == default), len(runs))
    former = _default_branch(runs[:first]) if 0 < first < len(runs) else None
    has_ended = not any(run.branch == former for run in runs[first:])
    if former and (has_ended or {former, default} == set(_USUAL)):
        found.update(r for r in runs[:first] if r.branch == former and r.source.get("on_default_branch") is not False)
    return found


def _unplaced(runs: Sequence[RunInfo], mainline: set[RunInfo], on_default: Callable[[str], bool]) -> set[RunInfo]:
    """Of the detached commits on which git said nothing at the time, those that count as the default branch."""
    commits = {run.sha for run in mainline}
    named = {run.setting for run in mainline if run.branch}
    return {
        run
        for run in runs
        if run not in mainline and not run.branch and run.sha and run.source.get("on_default_branch") is None
        # A runner that only ever checks out commits has no other history.
        if run.setting not in named or run.sha in commits or on_default(run.sha)
    }
