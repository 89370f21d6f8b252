"""Stores of made-up runs."""

import json
import random
from datetime import UTC, datetime, timedelta

from nightbench.history.upgrade import upgrade
from nightbench.model.run import CaseRecord, Run

FIRST_NIGHT = datetime(2026, 1, 1, tzinfo=UTC)


def case(name, value, better="lower", status="ok", unit="ms", **keys):
    samples = value if isinstance(value, list) else [value]
    metrics = {"time": {"unit": unit, "better": better, "samples": samples}} if status == "ok" else {}
    entry = {"suite": "s", "name": name, "workload": "function", "workload_version": 1, "params": {}, "status": status}
    return entry | {"error": None if status == "ok" else "it broke", "metrics": metrics} | keys


def as_run(**keys):
    """A run with these keys, and as few others as it needs."""
    least = {"format": 1, "id": "a-run", "status": "ok", "started": FIRST_NIGHT.isoformat(), "cases": []}
    return upgrade(Run, least | keys | {"environment": {"name": "e"} | keys.get("environment", {})}, "a test")


def as_case(**keys):
    return CaseRecord.model_validate({"suite": "s", "name": "a", "status": "ok"} | keys)


def store_run(results, night, cases, gpu="A100", branch="main", dirty=False, torch=None, **keys):
    """A key that holds a dict adds to the record's own."""
    started = FIRST_NIGHT + timedelta(days=night)
    name = keys.get("id") or f"{started:%Y%m%dT%H%M}-{gpu}-{branch}"
    run = {
        "format": 1,
        "id": name,
        "group": name,
        "variant": None,
        "status": "ok",
        "started": started.isoformat(),
        "environment": {"name": "nightly", "packages": {"torch": torch or f"2.15.0.dev{started:%Y%m%d}"}},
        "machine": {
            "host": f"host-{night}",
            "cpu": "Xeon",
            "gpus": [{"name": gpu}] * bool(gpu),
            "clock_policy": "untuned",
        },
        "source": {"repo": "acme/lib", "branch": branch, "sha": "a" * 40, "dirty": dirty},
        "cases": cases,
    }
    run |= {key: run.get(key, {}) | value if isinstance(value, dict) else value for key, value in keys.items()}
    (results / name).mkdir(parents=True)
    (results / name / "run.json").write_text(json.dumps(run))
    return name


def store_nights(results, values, start=0, **keys):
    """One case, with a seeded noise of 0.5%."""
    chance = random.Random(start)
    return [
        store_run(results, start + n, [case("a", v * chance.gauss(1, 0.005))], **keys) for n, v in enumerate(values)
    ]


def days_ago(days):
    """As the number of a night."""
    return (datetime.now(UTC) - FIRST_NIGHT) / timedelta(days=1) - days


def checked(project, code, *flags):
    return project.invoke("check", "--json", *flags).expect(code).json


def words(document):
    return [verdict["verdict"] for verdict in document["verdicts"]]
