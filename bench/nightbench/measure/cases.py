"""Runs the cases of one run, each in a process of its own, and stores each as it ends."""

import itertools
import json
import math
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput, CheckpointFailure
from nightbench.base.files import slug
from nightbench.base.masking import MASK, mask, mask_file
from nightbench.base.secrets import looks_secret
from nightbench.envs.environment import Interpreter
from nightbench.history import evidence
from nightbench.history.store import OpenRun, timestamp
from nightbench.measure.own_code.loaded import Role, Witness
from nightbench.measure.servers import Servers, by_server
from nightbench.measure.sides import Side
from nightbench.model.metrics import CACHED_COMPILE_TIME, COMPILE_TIME, OUTPUT
from nightbench.model.run import CaseRecord, Metric, Reading, Status
from nightbench.model.verdict import any_matches
from nightbench.model.work import as_output, take_work_from_metrics
from nightbench.report.table import headline
from nightbench.specs.documents import as_text
from nightbench.workloads.base import Case, CaseContext, Measurement, Paused, RunJob, Suite
from nightbench.workloads.server import Server, server_key

_MOST_ATTEMPTS = 3
_ALWAYS_PAUSED = f"it was stopped or held up in each of {_MOST_ATTEMPTS} attempts, and a pause is not its time"
_INDUCTOR, _TRITON = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"


def pending_record(case: Case) -> CaseRecord:
    record = CaseRecord(
        suite=case.suite.name,
        name=case.name,
        workload=case.suite.file.workload,
        workload_version=case.version,
        params={key: MASK if looks_secret(key, as_text(value)) else value for key, value in case.params.items()},
        status=Status.PENDING,
        error=None,
        metrics={},
    )
    if pinning := case.suite.file.model_dump(include={"cpus", "numa_node"}, exclude_none=True):
        record.pinning = " ".join(f"{key}={value}" for key, value in pinning.items())
    return record


@dataclass(frozen=True)
class CaseRunner:
    run: OpenRun
    side: Side
    witness: Witness
    servers: Servers = field(default_factory=Servers)  # shared with the other side

    def run_unfinished(self) -> None:
        cases, console = self.side.plan.cases, self.side.runtime.console
        if any(case.status.is_unfinished for case in self.run.record.cases):
            variant = self.run.record.variant
            console.step(f"Cases, {variant} variant" if variant else "Cases")
        groups = by_server(range(len(cases)), lambda index: server_key(cases[index]))
        for number, index in enumerate(itertools.chain(*groups), 1):
            if self.run.record.cases[index].status.is_unfinished:
                console.say(f"[{number}/{len(cases)}] {(case := cases[index]).title}")
                self.store(index, self.attempt(index, case))
                record = self.run.record.cases[index]
                console.say(f"  {record.status} in {record.seconds:.1f} s: {headline(record)}".removesuffix(": "))
        self.servers.stop()

    def store(self, index: int, entries: list[CaseRecord]) -> None:
        self.run.store_case(index, entries[0], entries[1:])

    def attempt(
        self,
        index: int,
        case: Case,
        pair: int | None = None,
        with_evidence: bool = True,
        is_cold: bool = False,
        run_in_turns: RunJob | None = None,
    ) -> list[CaseRecord]:
        """Returns the case's entry, then those of its parts."""
        folder = Path("cases", f"{index + 1:03}-{slug(mask(case.title))}")
        device = self.side.placement.device_for(case)
        record = pending_record(case)
        record.started, record.device = timestamp(), case.params["arch"] if case.workload.only_compiles else device
        if pair is not None:
            record.pair = pair
        if device != "cuda" and (what := case.workload.needs_gpu(case)):
            record.status, record.error, record.seconds = Status.SKIPPED, f"{what} needs a CUDA GPU", 0.0
            return [record]
        record.log = str(folder / "log.txt")
        if not pair:  # a repeat that is cut short leaves nothing to resume
            self.run.store_case(index, record)
        caches = self._fresh_caches(device, is_cold) if pair is not None else []
        with self._variables_for(self.run.folder / folder, caches, with_evidence) as variables:
            for _ in range(_MOST_ATTEMPTS):
                before = self.servers.start_seconds
                context = self._context(case, self.run.folder / folder, variables, caches, is_repeat=bool(pair))
                start = time.monotonic() - (self.servers.start_seconds - before)  # without any wait for the GPU
                try:
                    measurement = _measure(case, replace(context, run_in_turns=run_in_turns))
                except Paused:
                    self.side.runtime.console.say(f"{case.title} was paused, so it is measured again")
                    measurement = Measurement(Status.FAILED, _ALWAYS_PAUSED)
                else:
                    if context.server and self.servers.makes_room_for(context.server):
                        continue
                    may_retry = measurement.status.has_failed and variables != variables | evidence.NONE_WANTED
                    if not (may_retry and evidence.may_have_broken_the_case(context.log.parent)):
                        break
                    variables |= evidence.NONE_WANTED
                run_in_turns = None
        if pair and COMPILE_TIME in measurement.metrics and caches == [_INDUCTOR]:
            measurement.metrics[CACHED_COMPILE_TIME] = measurement.metrics.pop(COMPILE_TIME)
        if _TRITON in caches:
            measurement.details["cold"] = True
        entries = self._entries(record, index, case, context, measurement)
        record.seconds = round(time.monotonic() - start, 3)
        return entries

    def _entries(
        self, record: CaseRecord, index: int, case: Case, context: CaseContext, measurement: Measurement
    ) -> list[CaseRecord]:
        """Fills in the record of a case that has run, and adds those of its parts."""
        if threads := measurement.details.pop("threads", None):
            record.threads = threads
        if context.server:
            measurement.details["server_log"] = str(context.server.log.relative_to(self.run.folder))
        if measurement.output:
            record.output = measurement.output
        record.status, record.error, record.details = measurement.status, measurement.error, measurement.details
        telemetry = context.watch.finish(record)
        record.flags = measurement.flags if record.is_only_compiled else record.flags | measurement.flags
        if measurement.status is Status.OK and (code := self.witness.record(case, context)):
            record.code = code
        elif measurement.status is Status.FAILED:
            self.witness.explain_failure(case)
        entries = [record, *(_part_record(record, index, reading) for reading in measurement.parts)]
        record.metrics, record.telemetry = measurement.metrics, telemetry
        for entry in entries:
            _apply_metric_options(entry, case.suite)
        return entries

    @contextmanager
    def _variables_for(self, folder: Path, caches: list[str], with_evidence: bool) -> Iterator[dict[str, str]]:
        runtime = self.side.runtime
        variables = evidence.variables(folder) if with_evidence and runtime.settings.evidence else {}
        folders = {name: runtime.guard.scratch_folder("cache") for name in caches}
        try:
            yield variables | {name: str(path) for name, path in folders.items()}
        finally:
            evidence.keep(folder)
        for path in folders.values():
            files.remove(path)

    def probe(self, case: Case, **task: int) -> Measurement:
        """Makes only the first calls, in a process that leaves no entry. worker/probing.py has the tasks."""
        folder = self.side.runtime.guard.scratch_folder("probe")
        context = self._context(case, folder, {}, [], is_repeat=True, probe=task)
        try:
            return _measure(case, replace(context, minds_stops=False))
        except Paused:
            return self.probe(case, **task)
        finally:
            self.servers.stop()
            files.remove(folder)

    def _new_server(self, case: Case, caches: list[str], is_repeat: bool) -> Server:
        side, runtime, logs = self.side, self.side.runtime, self.run.folder / "servers"
        out = logs / f"{len(list(logs.glob('*'))) + 1:03}-{slug(mask(case.suite.name))}" / "out"
        out.mkdir(parents=True)
        scratch = runtime.guard.scratch_folder("server")
        interpreter = self._interpreter(case, {name: str(scratch / name) for name in caches}, "server", is_repeat)
        server = Server(case, interpreter, side.places_for(case, out), side.placement.cards_for(case).gpus, runtime)
        server.until_stopped.callback(files.remove, scratch)
        server.until_stopped.callback(_tidy, out)
        if not is_repeat:
            runtime.console.say(f"starting the server of {side.label}" if side.label else "starting the server")
        return server

    def _fresh_caches(self, device: str, is_cold: bool) -> list[str]:
        """The variables of the compile caches that a process of a comparison finds empty."""
        named = [glob for glob in self.side.runtime.settings.judged_metrics if glob.startswith("compile")]
        if is_cold or any_matches([COMPILE_TIME], named):
            return [_INDUCTOR, _TRITON]
        # Inductor's keeps the winner of an autotuning, whose luck would repeat in every pair.
        return [_INDUCTOR] if device == "cuda" else []

    def _interpreter(self, case: Case, variables: dict[str, str], role: Role, is_repeat: bool) -> Interpreter:
        variables = case.workload.variables(case) | self.side.placement.variables(case) | variables
        return self.witness.watching(case, self.side.interpreter_for(case, variables), role, is_repeat)

    def _context(
        self, case: Case, folder: Path, variables: dict[str, str], caches: list[str], is_repeat: bool, **more: object
    ) -> CaseContext:
        """Starts the case's server if it needs one, and waits for its cards."""
        server = self.servers.for_case(self.run.folder, case, partial(self._new_server, case, caches, is_repeat))
        if options := case.suite.file.options_for(OUTPUT) | more:
            variables = variables | {"NIGHTBENCH_OUTPUT": json.dumps(options)}
        # An interrupted attempt's log stays; its output must not pass for this attempt's.
        files.remove(folder / "out")
        (folder / "out").mkdir(parents=True)
        (folder / "log.txt").touch()
        return CaseContext(
            runtime=self.side.runtime,
            interpreter=self._interpreter(case, variables, "case", is_repeat),
            device=self.side.placement.device_for(case),
            sources=self.side.sources,
            checkout=self.side.environment.checkout_for(case.suite.checkout),
            out=folder / "out",
            log=folder / "log.txt",
            timeout=case.timeout,
            entries=self.run.record.cases,
            watch=self.side.placement.watch(case, self.side.runtime),
            is_repeat=is_repeat,
            server=server,
            load_generator=self.servers.load_generators.get(case.suite.name),
        )


def _measure(case: Case, context: CaseContext) -> Measurement:
    try:
        measure = partial(case.workload.measure, case, context)
        measurement = context.server.serve(case, measure) if context.server else measure()
    except (BadInput, CheckpointFailure) as failure:
        return Measurement(Status.FAILED, str(failure))
    finally:
        _tidy(context.out)
    for name, metric in measurement.metrics.items():
        if not metric.samples or not all(map(math.isfinite, metric.samples)):
            return Measurement(Status.FAILED, f"the metric '{name}' is empty or not a finite number")
    return measurement


def _part_record(whole: CaseRecord, index: int, reading: Reading) -> CaseRecord:
    part = whole.model_copy()
    part.name = reading.name if whole.name == whole.suite else f"{whole.name}/{reading.name}"
    part.params, part.part_of, part.metrics = whole.params | reading.params, index, reading.metrics
    part.status, part.error, part.details = reading.status, reading.error, {"unread": reading.unread}
    if reading.work or whole.output:
        part.output = as_output(reading.work)
    if whole.status.has_failed:
        part.flags = whole.flags | {"incomplete": "the process that reported it has failed"}
    return part


def _apply_metric_options(record: CaseRecord, suite: Suite) -> None:
    for name, metric in record.metrics.items():
        for key, value in suite.file.options_for(name).items():
            if key in Metric.model_fields:
                setattr(metric, key, None if (key, value) == ("better", "none") else value)
    take_work_from_metrics(record)
    if record.output and (options := suite.file.options_for(OUTPUT)):
        record.output.rtol = options.get("rtol", record.output.rtol)
        if options.get("better") == "none":
            record.output = None


def _tidy(out: Path) -> None:
    """Output files are uploaded with the run, so they are masked like its logs. Nothing outside `out` changes."""
    if out.is_symlink() or not out.is_dir():
        return
    for folder, _, names in os.walk(out):
        for path in (Path(folder, name) for name in names):
            about = path.lstat()
            if stat.S_ISREG(about.st_mode) and os.access(path, os.R_OK):
                if about.st_nlink > 1:
                    _replace_by_copy(path)
                mask_file(path)
    if not any(out.iterdir()):
        out.rmdir()


def _replace_by_copy(path: Path) -> None:
    """A hard link shares its bytes with a file that may be the user's."""
    path.parent.chmod(path.parent.stat().st_mode | stat.S_IWUSR)
    copy = files.partial_name(path)
    try:
        shutil.copyfile(path, copy)
        copy.replace(path)
    except OSError:
        path.unlink()  # unmasked, it must not be uploaded
        raise
    finally:
        copy.unlink(missing_ok=True)
