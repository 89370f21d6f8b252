"""The flags that choose which history a task judges."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.tasks.options import Count, Repeated, Value
from nightbench.tasks.shared import MinChange, Results

if TYPE_CHECKING:
    from nightbench.investigate.checking import Check
    from nightbench.tasks.chain import Call


class History(MinChange, Results):
    last: Count = Count("How many of each series' newest runs to judge (default: 1).")
    where: Repeated = Repeated("KEY=GLOB: only these series, by env, suite, case, metric, gpu, branch and more.")
    csv: Value = Value("Judge this file instead: columns series, run, value, better.")
    max_age: Value = Value("A series with no run this recent, such as 2d, is `missing` (default: only a warning).")

    def judge(self, call: Call, whole: bool = False) -> Check:
        from nightbench.investigate.checking import Question, check_history

        table = Path(self.csv).expanduser() if self.csv else None
        return check_history(Question(self.last or 1, self.where, table, call.chain.measured, whole), call.runtime)
