"""The detector of `check`, beside the earlier release: on real histories, and on pure noise.

A window is 40 consecutive values of a series, and is steady if the medians of its last three tens lie within 1%.
Each source gives up to 500 steady windows. `check` sees the first 30 values and the `--last` after them, as recorded
or made worse. A score is the mean over the sources.
"""

import csv
import math
import random
from statistics import fmean, median

from support.histories import case, checked, days_ago, store_run, words
from support.project import SHARED
from support.release import RELEASE, on_release

EARLIER, FEWEST_WINDOWS, MOST_WINDOWS, NOISY_SERIES = 30, 50, 500, 2000
# For each --last: by how much the new runs are made worse, and the target for the share that alerts.
TARGETS = {3: {1: 0.005, 1.1: 0.95, 1.03: 0.75}, 1: {1: 0.02, 1.1: 0.95}}
NIGHTS, STORED_SERIES = 100, 400
NOISE_TARGETS = {3: 0.02, 1: 0.04}


def _is_steady(window):
    medians = [median(window[start : start + 10]) for start in (10, 20, 30)]
    return max(medians) <= 1.01 * min(medians)


def _steady_windows(path):
    series = {}
    with path.open() as file:
        for row in csv.DictReader(file):
            series.setdefault((row["series"], row["better"]), []).append(float(row["value"]))
    windows = {(better, tuple(v[i : i + 40])) for (_, better), v in series.items() for i in range(len(v) - 39)}
    steady = sorted(window for window in windows if _is_steady(window[1]))
    return random.Random(0).sample(steady, min(len(steady), MOST_WINDOWS)) if len(steady) >= FEWEST_WINDOWS else []


def _alert_shares(project, samples, last, factor):
    """For each sample of windows, the share that `check` calls regressed."""
    rows = ["series,run,value,better"]
    for name, windows in samples.items():
        for number, (better, values) in enumerate(windows):
            new = [v * factor if better == "lower" else v / factor for v in values[EARLIER : EARLIER + last]]
            rows += [f"{name}:{number},{run},{v!r},{better}" for run, v in enumerate([*values[:EARLIER], *new])]
    path = project.write("history.csv", "\n".join(rows))
    verdicts = (
        project.invoke("check", "--csv", path, "--last", last, "--fail-on=none", "--json").expect(0).json["verdicts"]
    )
    assert len(verdicts) == sum(map(len, samples.values()))
    alerts = [verdict["case"].partition(":")[0] for verdict in verdicts if verdict["verdict"] == "regressed"]
    return {name: alerts.count(name) / len(windows) for name, windows in samples.items()}


def _on_real_histories(ours, theirs):
    samples = {path.stem: found for path in sorted(SHARED.glob("histories/*.csv")) if (found := _steady_windows(path))}
    if not samples:
        yield f"real histories: skipped, as {SHARED / 'histories'} has none", None
        return
    for last, targets in TARGETS.items():
        for factor, target in targets.items():
            shares, before = (_alert_shares(project, samples, last, factor) for project in (ours, theirs))
            score, what = fmean(shares.values()), "false" if factor == 1 else f"found at {factor - 1:.0%}"
            spread = f"{min(shares.values()):.1%} to {max(shares.values()):.1%} by source"
            text = f"--last {last}, {what}: {score:.2%} ({spread}); {RELEASE}: {fmean(before.values()):.2%}"
            bound, is_met = ("at most", score <= target) if factor == 1 else ("at least", score >= target)
            yield f"{text}; target {bound} {target:.1%}", is_met


def _on_noise(ours, theirs):
    chance = random.Random(1)
    samples = {
        f"{noise:.0%}": [("lower", [math.exp(chance.gauss(0, noise)) for _ in range(40)]) for _ in range(NOISY_SERIES)]
        for noise in (0.05, 0.15)
    }
    for last, target in NOISE_TARGETS.items():
        shares, before = (_alert_shares(project, samples, last, 1) for project in (ours, theirs))
        for name, share in shares.items():
            text = f"--last {last}, pure noise of {name}: {share:.2%} alert; {RELEASE}: {before[name]:.2%}"
            yield f"{text}; target at most {target:.0%}", share <= target


def _night_after_night(project, noise):
    """In a store an alert lasts until it is mended, and old runs can be taken for a step. Both add to the share."""
    chance, alerts = random.Random(2), []
    for night in range(NIGHTS):
        cases = [case(f"c{number}", math.exp(chance.gauss(0, noise))) for number in range(STORED_SERIES)]
        store_run(project.results, days_ago(NIGHTS - night), cases)
        if night >= 7:
            alerts.append(words(checked(project, 0, "--last=3", "--fail-on=none")).count("regressed") / STORED_SERIES)
    shares = f"{fmean(alerts):.2%} alert, and {fmean(alerts[-30:]):.2%} in the last 30"
    is_met = max(fmean(alerts), fmean(alerts[-30:])) < NOISE_TARGETS[3]
    return f"--last 3, pure noise of {noise:.0%} on each of {NIGHTS} stored nights: {shares}; target under 2%", is_met


def measure(new_project):
    ours, theirs = new_project(), on_release(new_project())
    yield from _on_real_histories(ours, theirs)
    yield from _on_noise(ours, theirs)
    yield from (_night_after_night(new_project(), noise) for noise in (0.05, 0.15))
