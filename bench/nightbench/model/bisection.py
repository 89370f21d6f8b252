"""What `explain` and `bisect` have found, and the progress from which a bisection goes on after a stop."""

import math
from enum import StrEnum
from typing import Self

from pydantic import model_serializer, model_validator

from nightbench.model.run import FORMAT, Record
from nightbench.model.verdict import Cause, Outcome, Verdict


class BlamedFunction(Record):
    """A function of an installed package that a cause names, or that leads to the one that it names."""

    name: str
    file: str  # relative to site-packages
    diff: str = ""  # of its source, where that differs between the sides


class ExplainedCase(Record):
    suite: str
    case: str
    metric: str | None
    verdict: Outcome
    base: float | None
    head: float | None
    unit: str
    interval: list[float] | None
    ratio: float | None
    causes: list[Cause]  # the largest first
    same_code: bool | None  # none unless both sides generated code
    note: str  # why causes are lacking or in doubt
    functions: list[BlamedFunction] = []

    @classmethod
    def of(cls, verdict: Verdict, **found: object) -> Self:
        """With the verdict's figures, where `found` has none of that name."""
        figures = {name: value for name, value in vars(verdict).items() if name in cls.model_fields}
        return cls.model_validate(figures | found)

    @property
    def title(self) -> str:
        return self.case if self.suite == self.case else f"{self.suite}/{self.case}"


class Explanation(Record):
    cases: list[ExplainedCase]  # the worst first
    base: str  # the ids of the two runs
    head: str


class Mark(StrEnum):
    GOOD = "good"
    BAD = "bad"
    SKIPPED = "skipped"


class Trial(Record):
    """How a candidate, a mix of packages or a set of defaults was marked."""

    side: str = ""
    mark: Mark
    reason: str
    is_guess: bool = False  # its budget was spent before one end was ruled out


class Step(Record):
    """A candidate, as it was measured."""

    side: str = ""
    reason: str = "not measured yet"
    run: str | None = None  # none if it could not be built
    against: str | None = None  # the run of the good end that was measured beside it
    packages: dict[str, str] = {}
    torch_commit: str | None = None
    commit: str | None = None  # of the user's project
    is_guess: bool = False

    def as_trial(self, mark: Mark) -> Trial:
        return Trial(mark=mark, reason=self.reason, is_guess=self.is_guess)


class Progress(Record):
    target: Verdict | None = None  # the verdict between the two ends that is being traced
    only: str = ""  # the title of the case whose process measures the target
    marks: dict[str, Mark] = {}  # by candidate, as are the steps
    steps: dict[str, Step] = {}
    trials: dict[str, Trial] = {}  # of packages, defaults and files
    explained: list[str] = []  # the runs of the last good and the first bad candidate, side by side
    packages: list[str] = []  # those to blame, once they are known
    inside: dict[str, "Progress"] = {}  # of a package's commits, by the way in which they are installed

    @model_validator(mode="before")
    @classmethod
    def _from_stored(cls, document: object) -> object:
        return document.get("progress", document) if isinstance(document, dict) else document

    @model_serializer
    def _as_stored(self) -> dict[str, object]:
        return {
            "format": FORMAT,
            "progress": {k: v for k, v in self if v or k not in ("explained", "packages", "inside")},
        }

    def resumed(self) -> Self:
        """A copy to go on from. What could not be built is tried again, as the cause may have been the machine's."""
        copy = self.model_copy(deep=True)
        copy.marks = {name: mark for name, mark in self.marks.items() if self.steps[name].run}
        copy.inside = {way: progress.resumed() for way, progress in self.inside.items()}
        return copy

    def bounds(self, names: list[str]) -> tuple[Step, list[str], Step]:
        """Of the candidates: the last good one, those between, and the first bad one. The two ends count as such."""
        bad = next((index for index, name in enumerate(names) if self.marks.get(name) is Mark.BAD), len(names) - 1)
        good = max((index for index in range(bad) if self.marks.get(names[index]) is Mark.GOOD), default=0)
        return self._step(names[good]), names[good + 1 : bad], self._step(names[bad])

    def _step(self, name: str) -> Step:
        return self.steps.get(name, Step()).model_copy(update={"side": name})

    def next_candidate(self, names: list[str]) -> str | None:
        untried = [name for name in self.bounds(names)[1] if name not in self.marks]
        return untried[len(untried) // 2] if untried else None


class CommitRange(Record):
    """PyTorch's commits between two builds."""

    branch: str
    url: str


class Culprit(Record):
    packages: list[str]
    setting: str | None = None  # the names in the workaround, with commas between
    commit: str | None = None  # of the package, or else of the user's project
    files: list[str] = []  # the fewest that bring the change, relative to site-packages


class Suspect(Record):
    commit: str
    subject: str


class Bisection(Record):
    last_good: Step
    first_bad: Step
    untested: list[str]  # the candidates between those two
    packages: dict[str, list[str | None]]  # those that differ between them
    commits: CommitRange | None
    traced: Verdict | None = None
    steps: list[Trial] = []
    trials: list[Trial] = []
    finished: bool = True
    culprit: Culprit
    workaround: dict[str, object]  # values of torch's config that mend the first bad build
    explanation: Explanation | None
    subject: str | None = None  # of the first bad commit
    suspects: list[Suspect] = []  # the package's commits that are left, the likeliest first
    note: str = ""  # why the search inside the package did not end at one commit

    @property
    def is_spread(self) -> bool:
        return is_spread(self.traced, len(self.steps), self.explanation)


def is_spread(traced: Verdict | None, steps: int, explanation: Explanation | None) -> bool:
    """Whether the step to the first bad build holds at most half of the change between the two ends."""
    whole = traced.ratio if traced and steps > 2 else None
    step = explanation.cases[0].ratio if explanation and explanation.cases else None
    return bool(whole and step and math.log(step, whole) <= 0.5)
