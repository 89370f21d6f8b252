"""The verdicts of `check` on a project's store, without the processes that a task starts."""

from nightbench.history.store import read_run
from nightbench.judge.histories import histories_from
from nightbench.judge.night import Checker
from nightbench.model.digest import digest


def judged(project):
    """As `check --json` prints them, with no acceptances."""
    runs = [(path.parent, digest(read_run(path.parent))) for path in project.results.glob("*/run.json")]
    checks = Checker(histories_from(runs, one_project=True), 1, 0.02, accepted={}).check()
    return {"verdicts": [checked.verdict.as_json() for checked in checks]}
