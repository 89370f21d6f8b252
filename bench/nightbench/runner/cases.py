"""Runs the cases of one run, each in a fresh process, and stores each as it ends."""

import dataclasses
import fnmatch
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from nightbench import files
from nightbench.checkpoints.source import Source
from nightbench.envs.environment import Environment
from nightbench.errors import BadInput, CheckpointFailure
from nightbench.gpu.controls import LOCKED_CLOCK
from nightbench.gpu.selection import Selection
from nightbench.masking import mask_file
from nightbench.results.record import UNFINISHED_STATUSES, CaseRecord, Metric, Reading
from nightbench.results.store import OpenRun, slug, timestamp
from nightbench.results.table import headline
from nightbench.runner.context import CaseContext
from nightbench.runner.evidence import Evidence
from nightbench.runner.placement import Placement
from nightbench.runtime import Runtime
from nightbench.workloads.base import Case, Measurement, ModelRef, Suite


def pending_record(case: Case) -> CaseRecord:
    return CaseRecord(
        suite=case.suite.name,
        name=case.name,
        workload=case.suite.file.workload,
        workload_version=case.workload.version,
        params=case.params,
        status="pending",
        error=None,
        metrics={},
    )


@dataclasses.dataclass(frozen=True)
class CaseRunner:
    run: OpenRun
    environment: Environment
    placement: Placement
    sources: Mapping[ModelRef, Source]
    runtime: Runtime

    def run_unfinished(self, cases: list[Case]) -> None:
        for index, case in enumerate(cases):
            if self.run.record["cases"][index]["status"] in UNFINISHED_STATUSES:
                self.runtime.console.say(f"[{index + 1}/{len(cases)}] {case.title}")
                record = self.run_case(index, case)[0]
                self.runtime.console.say(f"  {record['status']} in {record['seconds']:.1f} s: {headline(record)}")

    def run_case(self, index: int, case: Case, pair: int | None = None) -> list[CaseRecord]:
        """Stores and returns the case's entry, then those of its parts."""
        folder = Path("cases", f"{index + 1:03}-{slug(case.title)}")
        device = self.placement.device_for(case)
        record = pending_record(case)
        record.update({"started": timestamp(), "device": device})
        if pair is not None:
            record["pair"] = pair
        if device == "cpu" and (what := case.workload.needs_gpu(case)):
            record.update({"status": "skipped", "error": f"{what} needs a CUDA GPU", "seconds": 0.0})
            self.run.store_case(index, record)
            return [record]
        record["log"] = str(folder / "log.txt")
        if not pair:  # a repeat that is cut short leaves nothing to resume
            self.run.store_case(index, record)
        start = time.monotonic()
        context = self._context(case, self.run.folder / folder, device)
        try:
            measurement = _finite(case.workload.measure(case, context))
        except (BadInput, CheckpointFailure) as failure:
            measurement = Measurement("failed", str(failure))
        finally:
            _tidy(context.out)
        telemetry, flags = context.evidence.finish()
        record.update({"status": measurement.status, "error": measurement.error, "flags": flags})
        parts = [_part_record(record, index, reading) for reading in measurement.parts]
        record.update({"metrics": measurement.metrics, "details": measurement.details, "telemetry": telemetry})
        record["seconds"] = round(time.monotonic() - start, 3)
        for entry in (record, *parts):
            _apply_metric_options(entry, case.suite)
        self.run.store_case(index, record, parts)
        return [record, *parts]

    def _context(self, case: Case, folder: Path, device: str) -> CaseContext:
        # An interrupted attempt's log stays; its output must not pass for this attempt's.
        files.remove(folder / "out")
        (folder / "out").mkdir(parents=True)
        (folder / "log.txt").touch()
        interpreter = self.environment.interpreter.with_variables(self.placement.variables(device))
        selection = self.placement.selection if device == "cuda" else Selection()
        locked = {gpu["uuid"]: gpu.get("tuning", {}).get(LOCKED_CLOCK) for gpu in self.run.record["machine"]["gpus"]}
        return CaseContext(
            runtime=self.runtime,
            interpreter=interpreter,
            device=device,
            sources=self.sources,
            checkout=self.environment.checkout_for(case.suite),
            out=folder / "out",
            log=folder / "log.txt",
            timeout=case.timeout,
            entries=self.run.record["cases"],
            evidence=Evidence(selection, locked, self.runtime.guard.guardian_pid, interpreter.container is not None),
        )


def _part_record(whole: CaseRecord, index: int, reading: Reading) -> CaseRecord:
    part = whole.copy()
    part["name"] = reading.name if whole["name"] == whole["suite"] else f"{whole['name']}/{reading.name}"
    part.update({"params": whole["params"] | reading.params, "part_of": index, "metrics": reading.metrics})
    part.update({"status": reading.status, "error": reading.error, "details": {"unread": reading.unread}})
    return part


def _apply_metric_options(record: CaseRecord, suite: Suite) -> None:
    for pattern, options in suite.file.metrics.items():
        for name, metric in record["metrics"].items():
            if name == pattern or fnmatch.fnmatchcase(name, pattern):
                metric.update(cast(Metric, options.model_dump(exclude_none=True)))


def _finite(measurement: Measurement) -> Measurement:
    for name, metric in measurement.metrics.items():
        if not metric["samples"] or not all(map(math.isfinite, metric["samples"])):
            return Measurement("failed", f"the metric '{name}' is empty or not a finite number")
    return measurement


def _tidy(out: Path) -> None:
    """Output files are uploaded with the run, so they are masked like its logs."""
    found = list(out.rglob("*"))
    for path in found:
        if path.is_file() and not path.is_symlink():
            mask_file(path)
    if not found and out.is_dir():
        out.rmdir()
