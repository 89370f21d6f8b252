"""Stores of made-up runs, and the scoring of the detector on real histories."""

import csv
import json
import random
from datetime import UTC, datetime, timedelta

FIRST_NIGHT = datetime(2026, 1, 1, tzinfo=UTC)


def case(name, value, better="lower", status="ok", **keys):
    samples = value if isinstance(value, list) else [value]
    metrics = {"time": {"unit": "ms", "better": better, "samples": samples}} if status == "ok" else {}
    entry = {"suite": "s", "name": name, "workload": "function", "workload_version": 1, "params": {}, "status": status}
    return entry | {"error": None if status == "ok" else "it broke", "metrics": metrics} | keys


def store_run(results, night, cases, gpu="A100", branch="main", dirty=False, torch=None, **keys):
    started = FIRST_NIGHT + timedelta(days=night)
    name = f"{started:%Y%m%dT%H%M}-{gpu}-{branch}"
    run = {
        "format": 1,
        "id": name,
        "group": name,
        "variant": None,
        "status": "ok",
        "started": started.isoformat(),
        "environment": {"name": "nightly", "packages": {"torch": torch or f"2.15.0.dev{started:%Y%m%d}"}},
        "machine": {"host": f"host-{night}", "cpu": "Xeon", "gpus": [{"name": gpu}], "clock_policy": "untuned"},
        "source": {"repo": "acme/lib", "branch": branch, "sha": "a" * 40, "dirty": dirty},
        "cases": cases,
    }
    (results / name).mkdir(parents=True)
    (results / name / "run.json").write_text(json.dumps(run | keys))
    return name


def store_nights(results, values, start=0, **keys):
    """One case, with a seeded noise of 0.5%."""
    chance = random.Random(start)
    return [
        store_run(results, start + n, [case("a", v * chance.gauss(1, 0.005))], **keys) for n, v in enumerate(values)
    ]


def read_series(path):
    series = {}
    with path.open() as file:
        for row in csv.DictReader(file):
            series.setdefault(row["series"], []).append(float(row["value"]))
    return series


def windows(series):
    """Up to five windows of 33 runs from each series, for each of ten seeds."""
    return [
        values[start : start + 33]
        for seed in range(10)
        for name, values in series.items()
        for start in random.Random(f"{seed}:{name}").sample(range(len(values) - 32), 5)
    ]


def alert_share(project, all_values):
    rows = (
        f"w{index},{run},{value},higher\n"
        for index, values in enumerate(all_values)
        for run, value in enumerate(values)
    )
    path = project.write("history.csv", "series,run,value,better\n" + "".join(rows))
    verdicts = (
        project.invoke("check", "--csv", path, "--last", "3", "--fail-on", "none", "--json").expect(0).json["verdicts"]
    )
    assert len(verdicts) == len(all_values)
    return sum(verdict["verdict"] == "regressed" for verdict in verdicts) / len(verdicts)
