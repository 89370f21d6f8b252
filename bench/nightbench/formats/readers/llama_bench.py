"""llama.cpp's llama-bench, as JSON, JSON lines or CSV."""

import re
from collections.abc import Iterable
from typing import Any

from nightbench.formats.readers.documents import objects_with
from nightbench.formats.readers.report import Readings, Report, add, moment, name_in, setting_text, text
from nightbench.formats.readers.tables import Table
from nightbench.formats.readers.totals import without_totals

_MARKERS = ("model_filename", "n_prompt", "n_gen", "avg_ts")
_NO_SETTING = re.compile(r"(build|model|avg|stddev|samples)_\w+|[cg]pu_info|test_time|n_(prompt|gen|depth)|unnamed:.*")
# These make the series, where they are not off. Any other option only tells a file's tests apart, since each few
# builds add one.
_SETTINGS = re.compile(
    r"backends|n_\w+|type_[kv]|flash_attn|split_mode|tensor_\w+|main_gpu|devices|no_\w+|embeddings|cpu_\w+|poll"
)
_OFF = ("", "0", "0x0", "none", "auto", "false", "null")


def read(document: Any) -> list[Report] | None:
    return _reports(tests) if (tests := objects_with(document, *_MARKERS)) else None


def read_table(table: Table) -> list[Report] | None:
    if not table.titles.keys() >= set(_MARKERS):
        return None
    numeric = [key for key in table.titles if key not in ("build_commit", "model_filename")]
    texts = [key for key in table.titles if key not in numeric]
    return _reports(
        {key: row.cell(key) for key in texts} | {key: row.value(key) for key in numeric}
        for row in without_totals(table)[0].rows
    )


def _reports(tests: Iterable[dict[str, Any]]) -> list[Report]:
    """A run for each build and machine, since the output is often appended to one file."""
    runs: dict[tuple[str | None, ...], tuple[Readings, Report]] = {}
    for test in tests:
        build, cpu, gpu = (text(test.get(key)) for key in ("build_commit", "cpu_info", "gpu_info"))
        packages = {"llama.cpp": build} if build else {}
        report = Report("llama-bench", [], moment(test.get("test_time")), cpu=cpu, gpu=gpu, packages=packages)
        readings, _ = runs.setdefault((build, cpu, gpu), (Readings(), report))
        settings = {key: setting_text(value) for key, value in test.items() if not _NO_SETTING.fullmatch(key)}
        params = {
            key: value for key, value in settings.items() if _SETTINGS.fullmatch(key) and value.lower() not in _OFF
        }
        others = {key: value for key, value in settings.items() if key not in params}
        reading = readings.of(_name(test), params, others | {"model": name_in(test, "model_filename")})
        add(reading, "avg_ts", test.get("samples_ts") or [test["avg_ts"]], "tok/s")
    for readings, report in runs.values():
        report.readings = readings.named()
    return [report for _, report in runs.values()]


def _name(test: dict[str, Any]) -> str:
    prompt, generated, depth = (setting_text(test.get(key, 0)) for key in ("n_prompt", "n_gen", "n_depth"))
    work = "+".join(f"{label}{count}" for label, count in (("pp", prompt), ("tg", generated)) if count != "0")
    model = re.split(r"[/\\]", name_in(test, "model_filename"))[-1]
    return f"{model},{work}" + f"@d{depth}" * (depth != "0")
