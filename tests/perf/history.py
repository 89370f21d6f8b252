"""`check` and `report` on a large store, and the detector's scores on real histories."""

import random
import statistics
import time

from perf.ratios import interleaved, ratio_row, seconds, summary
from support.browser import opened
from support.histories import alert_share, case, read_series, store_run, windows
from support.project import SHARED

RUNS, SERIES, SAMPLES = 1000, 200, 5


def _project(new_project, runs):
    project, chance = new_project(), random.Random(runs)
    for night in range(runs):
        values = ([chance.gauss(100, 1) for _ in range(SAMPLES)] for _ in range(SERIES))
        store_run(project.results, night, [case(f"c{n}", v, params={"n": n}) for n, v in enumerate(values)])
    return project


def _opening(project):
    with opened(project.root / "report.html") as page:
        start = time.perf_counter()
        page.reload()
        page.locator("article").first.scroll_into_view_if_needed()
        page.locator(".history .js-line").first.wait_for(state="attached")
        return time.perf_counter() - start


def measure(new_project):
    usual, tenfold = _project(new_project, RUNS), _project(new_project, 10 * RUNS)
    for task, limit in ((["check", "--fail-on=none"], 5), (["report"], 15)):
        rivals = {
            name: lambda p=p, task=task: seconds(lambda: p.invoke(*task).expect(0))
            for name, p in (("one", usual), ("ten", tenfold))
        }
        figures = interleaved(3, **rivals)
        yield (
            f"{task[0]}, {RUNS} runs x {SERIES} series: {summary(figures['one'], ' s')}; target under {limit} s",
            statistics.median(figures["one"]) < limit,
        )
        yield ratio_row(f"{task[0]}, ten times the runs", figures["ten"], figures["one"], at_most=12)
    openings = [_opening(usual) for _ in range(3)]
    yield (
        f"the page, until its first chart: {summary(openings, ' s')}; target under 3 s",
        statistics.median(openings) < 3,
    )
    for source, most_false in (("tensordict", 0.02), ("tripy", 0.04)):
        if (path := SHARED / f"histories/{source}.csv").exists():
            untouched = windows(read_series(path))
            false, found = (
                alert_share(usual, [w[:30] + [v / by for v in w[30:]] for w in untouched]) for by in (1, 1.1)
            )
            yield (
                f"{source}: {false:.1%} false alerts, {found:.1%} found; targets {most_false:.0%} and 92%",
                false <= most_false and found >= 0.92,
            )
