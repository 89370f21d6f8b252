"""hyperfine's `--export-json`."""

from typing import Any

from nightbench.formats.readers.documents import objects_with
from nightbench.formats.readers.report import Readings, Report, add, fail, name_in, number, setting_text
from nightbench.model.run import Reading


def read(document: Any) -> list[Report] | None:
    results = objects_with(document.get("results"), "command") if isinstance(document, dict) else []
    if not results or not all({"times", "median", "measurements"} & result.keys() for result in results):
        return None
    readings = Readings()
    for result in results:
        # A parameter that only `--prepare` uses leaves the commands equal.
        parameters = {key: _plain(value) for key, value in (result.get("parameters") or {}).items()}
        reading = readings.of(
            name_in(result, "name", "command"), {}, {k: setting_text(v) for k, v in parameters.items()}
        )
        if runs := result.get("measurements"):  # since version 2
            times, memory = (
                [_plain(run.get(key)) for run in runs] for key in ("time_wall_clock", "memory_peak_resident")
            )
            _add(reading, times, memory, [run.get("exit_code", 0) for run in runs])
        else:
            times = result.get("times") or [result.get("median")]
            _add(reading, times, result.get("memory_usage_byte") or [], result.get("exit_codes") or [])
    return [Report("hyperfine", readings.named())]


def _plain(entry: Any) -> Any:
    return entry["value"] if isinstance(entry, dict) else entry


def _add(reading: Reading, times: list[Any], memory: list[Any], codes: list[Any]) -> None:
    if bad := [code for code in codes if number(code) != 0]:
        ending = "was killed by a signal" if bad[0] is None else f"exited with code {setting_text(bad[0])}"
        fail(reading, f"the command {ending} in {len(bad)} of {len(codes)} runs")
    else:
        add(reading, "time", times, "s")
        add(reading, "peak memory", filter(None, memory), "B")
