"""NVBench's `--json`."""

import re
from typing import Any

from nightbench.formats.readers.documents import objects_with
from nightbench.formats.readers.report import Report, add, fail, name_in, setting_text, text
from nightbench.model.run import Reading, Status

_UNITS = {"duration": "s", "item_rate": "items/s", "byte_rate": "B/s", "bytes": "B"}
# Of NVBench's own summaries, the rest are spreads, counts and the benchmark's sizes.
_MEASURED = re.compile(r"nv/\w+/(time/[cg]pu/mean|gpu/time/mean|bw/.*)|(?!nv/).*")


def read(document: Any) -> list[Report] | None:
    if not (isinstance(document, dict) and (benchmarks := objects_with(document.get("benchmarks"), "states"))):
        return None
    gpus = {setting_text(device["id"]): text(device.get("name")) for device in document.get("devices") or ()}
    reports: dict[str | None, Report] = {}
    for benchmark in benchmarks:
        for state in benchmark["states"] or ():
            gpu = gpus.get(setting_text(state.get("device")))
            report = reports.setdefault(gpu, Report("nvbench", [], gpu=gpu))
            name = ",".join(filter(None, (name_in(benchmark, "name"), text(state["name"]))))
            report.readings.append(_reading(name, state))
    return list(reports.values())


def _reading(name: str, state: dict[str, Any]) -> Reading:
    reading = Reading(name)
    if state.get("is_skipped") is True:
        reading.status, reading.error = Status.SKIPPED, text(state.get("skip_reason")) or "no reason given"
        if reading.error.startswith("Unexpected error"):  # NVBench files an exception as a skip
            fail(reading, reading.error)
        return reading
    summaries = [s for s in state["summaries"] or () if s.get("hint") in _UNITS and _MEASURED.fullmatch(s["tag"])]
    for summary in sorted(summaries, key=lambda summary: "/gpu/" not in summary["tag"]):
        value = next((entry.get("value") for entry in summary.get("data") or () if entry["name"] == "value"), None)
        title = name_in(summary, "name", "tag")
        add(reading, summary["tag"] if title in reading.metrics else title, [value], _UNITS[summary["hint"]])
    if not summaries:
        fail(reading, "the state was not skipped, and has no measurement")
    return reading
