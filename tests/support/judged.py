"""The verdicts of `check` on a project's store, without the index, the notes or a task around them."""

import time

from nightbench.history.store import read_run
from nightbench.judge.baseline import order_by_date
from nightbench.judge.histories import build_histories
from nightbench.judge.night import Night, Rules
from nightbench.model.digest import digest


def judged(project):
    """As `check --json` prints them."""
    digests = [digest(read_run(path.parent)) for path in project.results.glob("*/run.json")]
    order_by_date([found.run for found in digests], (), time.time())
    night = Night(build_histories(digests, one_project=True), Rules(time.time(), 0.02), [])
    return {"verdicts": [verdict.as_json() for verdict in night.verdicts]}
