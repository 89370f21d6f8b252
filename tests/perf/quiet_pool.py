"""Thirty nights on a pool of runners, each with a commit that leaves the work as it is."""

import statistics

from perf._comparing import trials
from perf._pool import Pool


def measure(new_project):
    pool = Pool(new_project(), seed=2)
    for _ in range(trials(30)):
        pool.commit(200)
        yield pool.night()[0], None
    for issue in (issues := pool.github.ours()):
        yield f"{issue['state']}: {issue['title']}\n{issue['body']}", None
    yield (
        f"triage took a median of {statistics.median(pool.seconds):.0f} s, and at most {max(pool.seconds):.0f} s",
        None,
    )
    yield f"{len(pool.seconds)} nights opened {len(issues)} issues; target at most 1", len(issues) <= 1
