"""Why two runs differ: the document of `explain`. docs/find-a-cause.md shows it."""

from nightbench.model.run import Record
from nightbench.model.verdict import Cause, Outcome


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

    @property
    def title(self) -> str:
        return self.case if self.suite == self.case else f"{self.suite}/{self.case}"


class Explanation(Record):
    cases: list[ExplainedCase]  # the worst first
    base: str  # the ids of the two runs
    head: str
