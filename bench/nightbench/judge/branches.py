"""Which runs are of the default branch. They alone make baselines; every other run gets a line of its own."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from nightbench.model.dates import CLOCK_ERROR, DAY
from nightbench.model.series import RunInfo

FUTURE = "a date in the future"
_USUAL = ("main", "master")
_RECENT, _FEWEST_AHEAD = 20, 3

# Says whether a commit is on a branch, as the project's git knows it today.
OnBranch = Callable[[str, str], bool]


def order_by_date(runs: Sequence[RunInfo], measured: Collection[str], now: float) -> None:
    """Marks the runs whose date is in the future. Those that this chain has `measured` are the newest, whatever theirs.

    Where the runs go on day by day from the past into the future, it is this machine's clock that is behind.
    """
    earlier = sorted((run for run in runs if run.id not in measured), key=lambda run: run.time)
    future = [run for run in earlier if run.time > now + CLOCK_ERROR]
    steps = itertools.pairwise(earlier[max(0, len(earlier) - len(future) - 1) :])
    unbroken = len(list(itertools.takewhile(lambda pair: pair[1].time - pair[0].time < 1.5 * DAY, steps)))
    if len(future) < len(earlier):
        for run in future[unbroken:] if unbroken >= _FEWEST_AHEAD else future:
            run.line = FUTURE
    newest = max((run.time for run in earlier if run.line != FUTURE), default=0.0)
    for run in sorted((run for run in runs if run.id in measured), key=lambda run: run.time):
        run.time = newest = run.time if run.time > newest else newest + 1


def assign_lines(runs: Sequence[RunInfo], configured: str | None, on_branch: OnBranch) -> dict[str, str | None]:
    """Sets each run's `line`, and returns each project's default branch. `runs` are oldest first."""
    defaults = {}
    for repo in dict.fromkeys(run.repo for run in runs):
        own = [run for run in runs if run.repo == repo and run.line != FUTURE]
        default = defaults[repo] = configured or _default_branch(own)
        mainline = _mainline(own, default, configured)
        mainline |= _unplaced(own, mainline, default, on_branch)
        for run in own:
            name = run.branch if run.branch and (run.branch != default or run in mainline) else "HEAD"
            if run.dirty:
                run.line = f"{name} (dirty)"
            elif run not in mainline:
                run.line = name
    return defaults


def _default_branch(runs: Sequence[RunInfo]) -> str | None:
    """As git last said; else main or master; else the commonest."""
    named = [run.branch for run in runs if run.branch]
    said = next((run.default_branch for run in reversed(runs) if run.default_branch), None)
    usual = [name for name in named if name in _USUAL]
    turns = [name for name, _ in itertools.groupby(usual)]
    if turns == ["master", "main"] and said in (None, *_USUAL):
        return "main"  # it was renamed, which a clone may not know yet
    return said or next((name for name, _ in Counter(usual[-_RECENT:] or named).most_common()), None)


def _mainline(runs: Sequence[RunInfo], default: str | None, configured: str | None) -> set[RunInfo]:
    """The runs that are known to be of the default branch, under its name of that day."""
    found = set()
    for run in runs:
        heeded = not configured or run.default_branch in (None, configured)
        said = run.on_default_branch if heeded else None
        has_no_branch = not run.branch and (not run.sha or run.ingested)
        if said or (said is None and (has_no_branch or (run.branch and run.branch == default))):
            found.add(run)
    first = next((index for index, run in enumerate(runs) if run.branch == default), len(runs))
    former = _default_branch(runs[:first]) if 0 < first < len(runs) else None
    has_ended = not any(run.branch == former for run in runs[first:])
    if former and (has_ended or {former, default} == set(_USUAL)):
        found.update(r for r in runs[:first] if r.branch == former and r.on_default_branch is not False)
    return found


def _unplaced(
    runs: Sequence[RunInfo], mainline: set[RunInfo], default: str | None, on_branch: OnBranch
) -> set[RunInfo]:
    """Of the detached commits on which git said nothing at the time, those that count as the default branch."""
    commits = {run.sha for run in mainline}
    named = {(run.env, run.hardware) for run in mainline if run.branch}
    return {
        run
        for run in runs
        if run not in mainline and not run.branch and run.sha and run.on_default_branch is None
        # A runner that only ever checks out commits has no other history.
        if (run.env, run.hardware) not in named or run.sha in commits or (default and on_branch(run.sha, default))
    }
