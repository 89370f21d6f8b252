"""What `bisect` has found, and the progress from which it goes on after a stop. docs/bisect.md describes both."""

from enum import StrEnum

from pydantic import model_serializer, model_validator

from nightbench.model.explanation import Explanation
from nightbench.model.run import FORMAT, Record
from nightbench.model.verdict import Verdict


class Mark(StrEnum):
    GOOD = "good"
    BAD = "bad"
    SKIPPED = "skipped"


class Trial(Record):
    """How a candidate, a mix of packages or a set of defaults was marked."""

    side: str = ""
    mark: Mark
    reason: str


class Step(Record):
    """A candidate, as it was measured."""

    side: str = ""
    reason: str
    run: str | None = None  # none if it could not be built
    against: str | None = None  # the run of the good end that was measured beside it
    packages: dict[str, str] = {}
    torch_commit: str | None = None
    commit: str | None = None  # of the user's project


class Progress(Record):
    target: Verdict | None = None  # the verdict between the two ends that is being traced
    only: str = ""  # the title of the case whose process measures the target
    marks: dict[str, Mark] = {}  # by candidate, as are the steps
    steps: dict[str, Step] = {}
    trials: dict[str, Trial] = {}  # of packages and defaults

    @model_validator(mode="before")
    @classmethod
    def _from_stored(cls, document: object) -> object:
        return document.get("progress", document) if isinstance(document, dict) else document

    @model_serializer
    def _as_stored(self) -> dict[str, object]:
        return {"format": FORMAT, "progress": dict(self)}


class CommitRange(Record):
    """PyTorch's commits between two builds."""

    branch: str
    url: str


class Culprit(Record):
    packages: list[str]
    setting: str | None  # the names in the workaround, with commas between


class Bisection(Record):
    last_good: Step
    first_bad: Step
    untested: list[str]  # the candidates between those two
    packages: dict[str, list[str | None]]  # those that differ between them
    commits: CommitRange | None
    traced: Verdict | None
    steps: list[Trial]
    trials: list[Trial]
    finished: bool
    culprit: Culprit
    workaround: dict[str, object]  # values of torch's config that mend the first bad build
    explanation: Explanation | None
    subject: str | None = None  # of the first bad commit
