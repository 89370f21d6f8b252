"""`check`: reads a history, has it judged, and stores the incidents. `triage` and `report` begin with it."""

import functools
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightbench.base.collector import without_collections
from nightbench.base.errors import BadInput, NoRuns, RunFailure, UploadFailure
from nightbench.base.words import counted
from nightbench.formats.history_csv import read_series_table, version_of
from nightbench.guard.runtime import Runtime
from nightbench.history.access import open_history
from nightbench.history.index import Index
from nightbench.history.notes import ACCEPTED, INCIDENTS, IncidentNotes, load_acceptances, note_files
from nightbench.history.outputs import StoredOutputs
from nightbench.judge.baseline import move_strays, order_by_date
from nightbench.judge.bookmark import Bookmark
from nightbench.judge.histories import build_histories
from nightbench.judge.incidents import update_incidents
from nightbench.judge.night import Night, Rules
from nightbench.judge.where import Where
from nightbench.model.dates import CLOCK_ERROR, DAY, time_in_name
from nightbench.model.run import Metric, Status
from nightbench.model.series import CaseHistory, Histories, Point, RunInfo, SeriesKey, Setting
from nightbench.model.verdict import Verdict

LEFT_OUT = "those of `compare` and `bisect` stay out, as do running, damaged and excluded ones"
_MOST_WARNINGS, _MOST_EXPLAINED = 20, 10
_LONGEST_LAST = 10  # that the runs which were kept for a smaller --last still serve
_ONE_NIGHT = 20 * 3600


@dataclass(frozen=True)
class Question:
    """Which history to judge, and how."""

    last: int = 1
    where: Sequence[str] = ()
    table: Path | None = None  # in the place of stored runs
    measured: Collection[str] = ()  # the runs that this chain has made
    whole: bool = False  # else the histories hold only the runs that the verdicts need, and incidents are stored


@dataclass(frozen=True)
class Check:
    night: Night
    notes: IncidentNotes | None = None  # none for a table

    @property
    def verdicts_to_answer_for(self) -> list[Verdict]:
        """With those that a newer one hides, such as a regression in a case that now fails."""
        standing = (change.verdict for incident in self.night.standing for change in incident.standing)
        return list({id(verdict): verdict for verdict in (*self.night.verdicts, *standing)}.values())

    def require_an_answer(self) -> None:
        if why := self.night.unreadable_notice:
            raise RunFailure(why)
        if not self.night.has_series:
            raise RunFailure("there is nothing to judge: no case has a metric whose better direction is known")


def check_history(question: Question, runtime: Runtime) -> Check:
    rules = rules_for(question, runtime)
    with without_collections():
        if question.table:
            check = Check(Night(_from_table(question.table), rules, None))
            update_incidents(check.night, ())
        else:
            with open_history(runtime) as index:
                check = _check_store(index, question, rules, runtime)
    if question.where and not check.night.has_series:
        raise BadInput(f"no series matches --where {' '.join(question.where)}")
    warnings = [*(check.notes.damaged if check.notes else ()), *check.night.warnings()]
    for warning in warnings[:_MOST_WARNINGS]:
        runtime.console.warn(warning)
    if more := len(warnings[_MOST_WARNINGS:]):
        runtime.console.warn(f"--where narrows these, and {counted(more, 'further warning')}")
    return check


def rules_for(question: Question, runtime: Runtime) -> Rules:
    @functools.cache
    def commits_of(branch: str) -> set[str]:
        from nightbench.measure.source import git  # most mornings need none of the half that measures

        refs = (f"refs/{place}/{branch}" for place in ("heads", "remotes/origin"))
        return set((git(runtime, "rev-list", "--ignore-missing", *refs) or "").split())

    return Rules(
        now=time.time(),
        min_change=runtime.settings.min_change,
        last=question.last,
        where=Where(question.where),
        default_branch=runtime.settings.default_branch,
        mute=runtime.settings.mute,
        max_age=runtime.settings.max_age,
        on_branch=lambda sha, branch: sha in commits_of(branch),
        read_output=StoredOutputs(runtime),
    )


def _check_store(index: Index, question: Question, rules: Rules, runtime: Runtime) -> Check:
    settings, heads = runtime.settings, index.heads()
    if not (counting := [head for head in heads if head.id not in index.excluded]):
        place = settings.remote_results or settings.results
        if index.runs() or index.unreadable:
            raise NoRuns(f"no run in {place} makes a history: {LEFT_OUT}. Run `bench` first")
        raise NoRuns(f"there are no runs in {place}. Give --results or --csv")

    def relied_on() -> list[str]:
        return [path.name for folder in (ACCEPTED, INCIDENTS) for path in note_files(settings.results, folder)]

    sealed = [settings.min_change, settings.default_branch, settings.mute]
    bookmark = Bookmark(**index.recall("bookmark") or {})
    is_usual = not (question.whole or "branch" in rules.where.globs or question.last > _LONGEST_LAST)
    if not is_usual or not bookmark.holds(counting, sealed, relied_on()):
        bookmark = Bookmark()
    # The first run of each lane decides which series goes by the plain name.
    firsts = {head.lane: head.id for head in reversed(heads)}.values()
    too_old = {head.id for head in heads if bookmark.is_before(head)}.difference(question.measured)
    digests = list(index.digests({head.id for head in heads}.difference(too_old).union(firsts)))
    order_by_date([d.run for d in digests if d.run.id not in index.excluded], question.measured, rules.now)
    in_project = not settings.remote_results and settings.results.is_relative_to(settings.root)
    histories = build_histories(digests, too_old.union(index.excluded), in_project)
    bookmark.close_gaps(histories)
    night = Night(histories, rules, load_acceptances(settings.results, histories))
    night.unreadable, notes = _unreadable_tonight(index, rules.now), IncidentNotes(histories, runtime)
    update_incidents(night, notes.incidents, index.excluded)
    if not question.whole and runtime.guard.journal and _store_incidents(night, notes, runtime) and is_usual:
        index.remember("bookmark", vars(Bookmark.after(night, counting, sealed, relied_on())))
    return Check(night, notes)


def _store_incidents(night: Night, notes: IncidentNotes, runtime: Runtime) -> bool:
    """Says whether they are kept, at least on this machine. The answer is the same without."""
    try:
        if notes.save_changed(night.incidents) and runtime.settings.remote_results:
            from nightbench.measure.upload import send_unsent

            send_unsent(runtime)
    except (RunFailure, UploadFailure) as failure:
        runtime.console.warn(f"the incidents are not stored in the history: {failure}")
        return isinstance(failure, UploadFailure)
    return True


def _unreadable_tonight(index: Index, now: float) -> list[str]:
    """A run that cannot be read is of last night, until the night is over or all that ran before it has run again."""
    heads, found = [head for head in index.heads() if head.time < now + CLOCK_ERROR], []
    for name, why in index.unreadable.items():
        started = time_in_name(name) or (index.results / name).stat().st_mtime
        later = [head for head in heads if head.time > started]
        waiting = {head.lane for head in heads if 0 <= started - head.time < 2 * DAY} - {head.lane for head in later}
        if name not in index.excluded and (not later or (waiting and later[-1].time - started < _ONE_NIGHT)):
            found.append(why)
    return found


def _from_table(path: Path) -> Histories:
    runs: dict[tuple[str, str], RunInfo] = {}
    cases = []
    for series in read_series_table(path):
        metric = Metric(unit=series.unit, better=series.better, samples=[])
        cases.append(history := CaseHistory(SeriesKey(Setting(), "", series.name), measures=series.name))
        history.metrics["value"] = metric
        for row in series.rows:
            started = row.date.isoformat() if row.date else ""
            if not (run := runs.get((row.run, started))):
                run = runs[row.run, started] = RunInfo(id=row.run, started=started)
                run.time = row.date.timestamp() if row.date else 0.0
            status, values = (Status.FAILED, {}) if row.value is None else (Status.OK, {"value": row.value})
            history.points.append(Point(run, status, values, {}, row.error))
        move_strays(history)
    return Histories(cases, sorted(runs.values(), key=lambda run: (run.time, version_of(run.id), run.id)))


def add_causes(night: Night, runtime: Runtime) -> None:
    """Gives the worst regressions of each incident the first cause that their runs' evidence shows."""
    worst = (change for incident in night.standing[:_MOST_EXPLAINED] for change in incident.standing[:_MOST_EXPLAINED])
    for change in worst:
        good, newest = change.last_good, night.histories.by_id.get(change.newest.id)
        if change.paired:  # the pairs have given it a better cause than two nights can
            continue
        if change.kind.is_a_level and good and good.id in night.histories.by_id and newest and not newest.ingested:
            from nightbench.investigate.explaining import with_cause

            base, head = (runtime.settings.results / run.folder for run in (good, newest))
            change.verdict = with_cause(change.verdict, base, head, runtime)
