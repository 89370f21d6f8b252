"""Incidents as they are stored: what went wrong, what `triage` has measured, and who was told."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field

from nightbench.model.bisection import Bisection, Progress
from nightbench.model.series import RunRef, SeriesKey
from nightbench.model.verdict import Doubt, Outcome, Verdict, worsening_of


class Kind(StrEnum):
    """What is wrong with a series, the worst first."""

    NOT_BUILT = "not built"
    FAILED = "failed"
    CHANGED = "changed"  # its output
    WORSE = "worse"
    MISSING = "missing"
    OVERDUE = "overdue"

    @property
    def is_a_level(self) -> bool:
        """Whether the case runs, and gives something else than before."""
        return self in (Kind.WORSE, Kind.CHANGED)

    @property
    def outcome(self) -> Outcome:
        if self.is_a_level:
            return Outcome.REGRESSED if self is Kind.WORSE else Outcome.CHANGED
        return Outcome.FAILED if self in (Kind.NOT_BUILT, Kind.FAILED) else Outcome.MISSING


class State(StrEnum):
    OPEN = "open"
    CONFIRMED = "confirmed"  # measured again, the two builds differ
    EXPLAINED = "explained"  # and the bisection has ended
    DISMISSED = "dismissed"  # measured again, they do not
    ACCEPTED = "accepted"  # or muted
    MENDED = "mended"  # or its first bad run is excluded

    @property
    def is_open(self) -> bool:
        return self in (State.OPEN, State.CONFIRMED, State.EXPLAINED)


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    """What `check --accept` has acknowledged of one series. For an overdue one, that is its retirement."""

    series: SeriesKey
    branch: str | None = None
    kind: Kind
    since: float  # the times of the first and the last run that it was given for
    until: float
    level: float | None = None  # of a series that got worse
    unit: str = ""


@dataclass(frozen=True)
class Acceptances:
    """One `check --accept`."""

    accepted: list[Acceptance]


class End(StrEnum):
    """What ended a change."""

    MENDED = "mended"
    EXCLUDED = "excluded"  # its first bad run
    ACCEPTED = "accepted"
    MUTED = "muted"
    RETIRED = "retired"
    UNJUDGED = "no longer judged"  # its metric has lost its direction


@dataclass(frozen=True)
class Ending:
    how: End
    before: RunRef | None = None  # of a mend, as is the rest: the last run that was bad, and the first that was good
    after: RunRef | None = None
    values: Sequence[float | None] = (None, None)
    unit: str = ""
    packages: dict[str, list[str | None]] = field(default_factory=dict)  # that differ between the two


@dataclass(eq=False, kw_only=True)
class Change:
    """One series' part in an incident."""

    series: SeriesKey
    branch: str | None = None  # none for the default branch
    apart: str = ""  # the label of its setting
    kind: Kind
    state: State = State.OPEN  # or accepted, or mended
    verdict: Verdict
    last_good: RunRef | None = None
    first_bad: RunRef  # of an overdue series: its newest run
    newest: RunRef  # that shows it, and no later change of the series
    gradual: bool = False
    settled: float = 0.0  # since when a series that got worse has been at its present level
    min_change: float = 0.0  # by which it was found
    ended: float | None = None  # the time of the run that showed it mended
    ending: Ending | None = None
    paired: bool = False  # pairs found it or ended it, so the history has no say
    # These follow from tonight's history, and are not stored.
    is_shown: Annotated[bool, Field(exclude=True)] = False  # it is open, and today's flags do not hide it
    is_pooled: Annotated[bool, Field(exclude=True)] = False  # its case also runs on other CPU models
    largest_move: Annotated[float, Field(exclude=True)] = 0.0  # of its values before it, as a logarithm
    # The bad runs of its case's other slowdowns since its last good run.
    reported: Annotated[list[RunRef], Field(exclude=True)] = field(default_factory=list)

    @property
    def bad_end(self) -> RunRef:
        """By which it had come about."""
        return self.newest if self.gradual else self.first_bad

    def overlaps(self, other: Self) -> bool:
        """Whether both may have come with one build."""
        starts = (change.last_good.time if change.last_good else -math.inf for change in (self, other))
        return max(starts) < min(self.bad_end.time, other.bad_end.time)

    def end(self, ending: Ending, time: float | None = None) -> None:
        self.ending, self.ended = ending, time
        self.state = State.MENDED if ending.how in (End.MENDED, End.EXCLUDED) else State.ACCEPTED

    @property
    def word(self) -> str:
        return worsening_of(self.verdict) if self.kind is Kind.WORSE else self.kind

    @property
    def rank(self) -> tuple[int, float]:
        return list(Kind).index(self.kind), -self.verdict.severity

    def acceptance(self) -> Acceptance:
        return Acceptance(
            series=self.series,
            branch=self.branch,
            kind=self.kind,
            since=self.settled or self.first_bad.time,
            until=max(self.settled, self.newest.time),
            level=self.verdict.head,
            unit=self.verdict.unit,
        )


@dataclass(frozen=True)
class Retest:
    """A change, measured again in pairs."""

    series: SeriesKey
    state: State  # confirmed, dismissed, or open where the pairs could not tell
    verdict: Verdict
    bad: RunRef  # the run that was measured against the last good one
    cpu: str = ""  # the model that measured it. Empty for a run on a GPU


@dataclass
class Findings:
    """What `triage` has learnt of an incident."""

    retests: list[Retest] = field(default_factory=list)
    traced: SeriesKey | None = None  # the series that the rest is about
    progress: Progress | None = None
    bisection: Bisection | None = None  # once it is finished, or has found the package
    dead_end: str | None = None  # why it cannot be finished
    on_culprit: list[Verdict] | None = None  # of other cases, between the last good and the first bad build

    def note(self, retest: Retest) -> None:
        self.retests = [*(other for other in self.retests if other.series != retest.series), retest]

    def forget_bisection(self) -> None:
        self.traced = self.progress = self.bisection = self.dead_end = self.on_culprit = None

    @property
    def culprit(self) -> str | None:
        if not (found := self.bisection):
            return None
        inside = found.culprit.commit if found.culprit.packages else None
        return f"{found.first_bad.side} {inside}" if inside else found.first_bad.side


@dataclass(frozen=True)
class Delivery:
    """What one target was last told of an incident."""

    incident: str
    target: str
    thread: str
    handle: int | None  # the number of its issue
    title: str
    state: State
    culprit: str | None = None  # as `Incident.news`
    named: Sequence[SeriesKey] = ()


@dataclass(eq=False)
class Incident:
    """All that began on one run, in one environment on one kind of machine or one pool of them."""

    id: str
    changes: list[Change] = field(default_factory=list)
    # Each of the next two has notes of its own, so that a `check` never overwrites what a `triage` has just stored.
    findings: Annotated[Findings, Field(exclude=True)] = field(default_factory=Findings)
    deliveries: Annotated[dict[str, Delivery], Field(exclude=True)] = field(default_factory=dict)  # by target
    echoes: Annotated[list[Change], Field(exclude=True)] = field(default_factory=list)  # in a pool's other series
    likely_machine: Annotated[bool, Field(exclude=True)] = False
    not_done: Annotated[list[str], Field(exclude=True)] = field(default_factory=list)  # by today's triage

    @property
    def open(self) -> list[Change]:
        return [change for change in self.changes if change.state is State.OPEN]

    @property
    def state(self) -> State:
        """Only what was measured can be dismissed."""
        if not self.open:
            return State.ACCEPTED if any(change.state is State.ACCEPTED for change in self.changes) else State.MENDED
        states = set(map(self.state_of, self.open))
        if State.CONFIRMED in states:
            return State.EXPLAINED if self.findings.bisection else State.CONFIRMED
        return State.DISMISSED if states == {State.DISMISSED} else State.OPEN

    @property
    def news(self) -> str | None:
        """Beside its state, what people are told of again when it changes: the culprit, or how far a drift has got."""
        drifts = (change.newest.id for change in self.open if change.paired and change.gradual)
        return self.findings.culprit or next(drifts, None)

    def retest_of(self, change: Change) -> Retest | None:
        return next((retest for retest in self.findings.retests if retest.series == change.series), None)

    def state_of(self, change: Change) -> State:
        """Of an open change. A failure that came again is not dismissed by one run that works."""
        retest = self.retest_of(change)
        if not retest or self.is_outdated(change):
            return State.OPEN
        recurs = change.kind is Kind.FAILED and change.first_bad.id != change.newest.id
        return State.OPEN if recurs and retest.state is State.DISMISSED else retest.state

    def is_outdated(self, change: Change) -> bool:
        """A dismissal holds only for the build that was measured: a real slowdown may follow a noisy night."""
        retest = self.retest_of(change)
        if not retest or retest.state is not State.DISMISSED:
            return False
        if change.reported or change.newest.time <= retest.bad.time:
            return False  # a slowdown that has followed it has an incident of its own
        # A loaded night can hide a small slowdown in a large suspicion, which is all that the pairs ruled out.
        has_shrunk = retest.verdict.doubt is Doubt.CLEARED and retest.verdict.verdict is Outcome.INCONCLUSIVE
        has_shrunk &= change.verdict.worsening <= retest.verdict.worst_case < math.inf
        return change.newest.build != retest.bad.build or (has_shrunk and retest.bad.id == change.first_bad.id)

    def ends_of(self, change: Change) -> tuple[RunRef, RunRef]:
        """The good and the bad run to measure, or to bisect between. What another incident has reported is left out."""
        assert change.last_good
        bad = change.bad_end
        if retest := self.retest_of(change):
            bad = change.newest if self.is_outdated(change) else retest.bad
        earlier = [change.last_good, *(run for run in change.reported if run.time < bad.time)]
        return max(earlier, key=lambda run: run.time), bad

    def verdict_of(self, change: Change) -> Verdict:
        """The best that is known: from pairs if they have confirmed it."""
        retest = self.retest_of(change)
        return retest.verdict if retest and retest.state is State.CONFIRMED else change.verdict

    @property
    def standing(self) -> list[Change]:
        """What is shown and not cleared by a new measurement, the worst first."""
        return sorted((c for c in self.changes if c.is_shown and c.verdict.verdict.is_bad), key=lambda c: c.rank)

    @property
    def shown(self) -> list[Change]:
        """What stands; or if all that is shown is cleared, that."""
        return self.standing or sorted((c for c in self.changes if c.is_shown), key=lambda c: c.rank)

    @property
    def earliest(self) -> Change:
        """The change whose runs stand for the incident's."""
        return min(self.shown, key=lambda c: (c.first_bad.time, -c.last_good.time if c.last_good else 0))
