"""Reads result files that a test gives as text or as a JSON value."""

import json
import tempfile
from pathlib import Path

from nightbench.formats.readers import read_results


def reports(content, *keys):
    if isinstance(content, Path):
        return read_results(content, keys)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result")
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_results(path, keys)


def readings(content, *keys):
    return [reading for report in reports(content, *keys) for reading in report.readings]


def samples(content, *keys):
    return {(r.name, name): metric.samples for r in readings(content, *keys) for name, metric in r.metrics.items()}


def summary(content):
    """By case: each metric's samples, unit and direction, or else its status and error."""
    return {
        r.name: {name: (m.samples, m.unit, m.better) for name, m in r.metrics.items()}
        if r.status == "ok"
        else f"{r.status}: {r.error}"
        for r in readings(content)
    }
