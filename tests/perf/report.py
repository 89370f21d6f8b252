"""The report of a year of nights: the time to write it, its size, and the time to its first screen."""

import statistics

from perf.ratios import seconds, summary
from perf.year import NIGHTS, cost, store_nights
from support.browser import DESKTOP, chromium, new_page

_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def first_screen(browser, path):
    """In a new tab, until the overview's rows are painted."""

    def show():
        page.goto(path.as_uri())
        page.locator("#cases tbody tr").first.wait_for()
        page.evaluate(_PAINTED)

    with new_page(browser, DESKTOP) as page:
        return seconds(show)


def report_of(project, year, rounds=3):
    path, words = project.root / "report.html", ("report", "--results", year)
    cpu, wall, _ = cost(project, *words)
    yield f"the first report, which builds any missing index: {wall:.1f} s, {cpu:.1f} s of CPU", None
    cpu, wall, memory = zip(*(cost(project, *words) for _ in range(rounds)), strict=True)
    used = f"{summary(cpu, ' s')} of CPU, {max(memory):.0f} MB of memory"
    yield f"writing it: {summary(wall, ' s')}, {used}; target under 15 s", statistics.median(wall) < 15
    yield f"its size: {path.stat().st_size / 1e6:.1f} MB; target under 15 MB", path.stat().st_size < 15e6
    with chromium() as browser:
        shown = [first_screen(browser, path) for _ in range(rounds)]
    yield f"its first screen: {summary(shown, ' s')}; target under 2 s", statistics.median(shown) < 2


def measure(new_project):
    project = new_project()
    store_nights(project.results, range(NIGHTS))
    yield from report_of(project, project.results)
