"""Series that no new run has: gone from their suite, replaced by another, or overdue."""

import itertools
from collections.abc import Sequence
from statistics import median

from nightbench.model.dates import DAY
from nightbench.model.run import RunStatus
from nightbench.model.series import Point, RunInfo

_USUAL_GAPS, _FEWEST_DAYS, _DAYS_WITHOUT_RHYTHM = 3, 3, 7
_BETWEEN_NIGHTS = DAY / 2


class Successors:
    """Says which later runs should have had a case."""

    def __init__(self, runs: Sequence[RunInfo]) -> None:
        self._tracks: dict[object, list[RunInfo]] = {}
        nights: dict[object, list[list[RunInfo]]] = {}
        for run in (run for run in runs if run.built and run.track and run.status is not RunStatus.INTERRUPTED):
            self._tracks.setdefault((run.repo, run.track, run.line), []).append(run)
            own = nights.setdefault((run.repo, run.env, run.variant, run.gpus, run.line), [])
            if not own or run.time - own[-1][-1].time > _BETWEEN_NIGHTS:
                own.append([])
            own[-1].append(run)
        # A night on which all cases have new names judges nothing, even if its suites have new names too.
        self._renamed = {
            run: later
            for own in nights.values()
            for earlier, later in itertools.pairwise(own)
            if all(run.is_all_new for run in later)
            for run in earlier
        }

    def after(self, points: Sequence[Point]) -> list[RunInfo]:
        """The runs after a case's last one that were asked for the same cases, oldest first."""
        last = points[-1].run
        track = self._tracks.get((last.repo, last.track, last.line), [])
        later = list(itertools.takewhile(lambda run: run.time > last.time, reversed(track)))[::-1]
        if last.ingested:
            # Files of one suite may hold different cases. One with none in common takes this one's place only if it
            # has its name, or if these files are named anew each time.
            is_named_anew = len(points) > 1 and points[-2].run.file != last.file
            takes_its_place = {run for run in later if run.is_all_new and (is_named_anew or run.file == last.file)}
            later = [run for run in later if run in takes_its_place or not run.titles.isdisjoint(last.titles)]
        return later or self._renamed.get(last, [])


def usual_silence(runs: Sequence[RunInfo]) -> float:
    """For how many seconds a series may go without a run before it is overdue."""
    gaps = [after.time - before.time for before, after in itertools.pairwise(runs[-11:])]
    return max(_FEWEST_DAYS * DAY, _USUAL_GAPS * median(gaps)) if len(gaps) > 1 else _DAYS_WITHOUT_RHYTHM * DAY


def describe_age(seconds: float) -> str:
    return f"{seconds / DAY:.0f} days" if seconds >= 2 * DAY else f"{seconds / 3600:.3g} hours"
