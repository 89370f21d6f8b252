"""The run records of one chain: new, or reopened by `--resume`."""

import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nightbench.base import files, signals
from nightbench.base.errors import EnvironmentFailure, Failure, RunFailure, failing_as
from nightbench.envs.environment import setup_log
from nightbench.envs.swap import BASE, SWAPPED
from nightbench.formats.destination import Destination
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.ci_job import describe_ci
from nightbench.history.store import OpenRun
from nightbench.machine.drivers import driver
from nightbench.machine.host import describe_machine
from nightbench.machine.selection import Selection
from nightbench.machine.tuning import UNTUNED, Tuning
from nightbench.measure import resume
from nightbench.measure.cases import pending_record
from nightbench.measure.plan import Plan
from nightbench.measure.request import REMEMBERED_FLAGS
from nightbench.measure.sides import Side
from nightbench.measure.source import describe_source
from nightbench.measure.upload import upload_runs
from nightbench.model.run import (
    FORMAT,
    EnvironmentRecord,
    JudgedBy,
    MachineRecord,
    RequestRecord,
    Run,
    RunStatus,
    Status,
    without_repeats,
)


@dataclasses.dataclass
class Runs:
    runtime: Runtime
    purpose: str | None = None  # `compare` or `bisect`, whose runs are no part of the history
    resuming: Path | None = None
    adding_pairs: Sequence[Path] = ()  # the two runs of a comparison that goes on
    opened: list[OpenRun] = dataclasses.field(default_factory=list)

    @property
    def folders(self) -> list[Path]:
        return [run.folder for run in self.opened]

    def records(self) -> list[Run]:
        return [store.read_run(folder) for folder in self.folders]

    @contextmanager
    def of(self, sides: Sequence[Side]) -> Iterator[None]:
        """What is unfinished after the block is left to the cleanup, which marks it as interrupted."""
        try:
            with failing_as(RunFailure, f"store results in {self.runtime.settings.results}"):
                for side, name in zip(sides, ("base", "head"), strict=False):
                    self._begin(side, name if self.purpose else side.environment.variant)
            # Said now, as a cancelled job may leave no time for it later.
            self.runtime.console.step_output("runs", list(map(str, self.folders)))
            yield
        except BaseException as ending:
            with signals.deferred():
                for run in (run for run in self.opened if run.record.status is RunStatus.RUNNING):
                    run.record.error = str(ending) or type(ending).__name__
                    with suppress(OSError):
                        run.save()
                    run.release()
            raise

    def _begin(self, side: Side, variant: str | None) -> None:
        record = new_record(side.plan, side.environment.name, variant)
        if self.opened:
            record.group = self.opened[0].record.id
        record.environment = _describe_environment(side)
        record.machine = _describe_machine(side.placement.selection)
        if self.purpose:
            record.purpose = self.purpose
        settings = self.runtime.settings
        record.request.judged = JudgedBy(min_change=settings.min_change, metrics=settings.judged_metrics)
        if self.adding_pairs:
            folder = self.adding_pairs[len(self.opened)]
            self._open(folder, _with_more_pairs(store.read_run(folder), record))
        elif self.resuming:
            self._open(self.resuming, resume.continued(store.read_run(self.resuming), record))
        else:
            self._create(record, side)

    def _create(self, record: Run, side: Side) -> None:
        results = self.runtime.settings.results
        store.make_results_folder(results)
        folder = results / record.id
        # Until it has its record, the folder is rubbish.
        unborn = self.runtime.guard.remove_at_end(folder)
        folder.mkdir()
        files.write_atomically(folder / "lock", side.lock)
        with suppress(FileNotFoundError):
            shutil.copyfile(setup_log(side.environment.folder), folder / "setup.log")
        self._open(folder, record)
        unborn.finish()

    def _open(self, folder: Path, record: Run) -> None:
        self.runtime.guard.record("run", folder=str(folder))
        self.opened.append(OpenRun(folder, record))

    def note_tuning(self, tuning: Tuning) -> None:
        for run in self.opened:
            resume.check_clock_policy(run.record, tuning.policy)
            run.record.machine.clock_policy = tuning.policy
            for gpu in run.record.machine.gpus:
                gpu.tuning = tuning.settings.get(gpu.uuid, {})
            run.add_warnings(self.runtime.console.warnings)
            run.save()


def _with_more_pairs(earlier: Run, now: Run) -> Run:
    """As for `--resume`, nothing may have changed since the first entry of each case."""
    firsts = [entry.without("pair") for entry in without_repeats(earlier.cases)]
    record = resume.continued(earlier.model_copy(update={"cases": firsts}), now)
    record.cases = earlier.cases
    return record


def new_record(plan: Plan, name: str, variant: str | None) -> Run:
    """All that is known before the environment is built."""
    request, runtime = plan.request, plan.runtime
    flags = {name: value for name, value in runtime.settings.flags.items() if name in REMEMBERED_FLAGS}
    day = plan.needs.day and str(plan.needs.day)
    return Run(
        format=FORMAT,
        id=(run_id := store.new_id("-".join(filter(None, (name, variant))))),
        group=run_id,
        variant=variant,
        status=RunStatus.RUNNING,
        error=None,
        started=store.timestamp(),
        finished=None,
        request=RequestRecord.model_validate(
            request.as_asked()
            | {"date": day, "cwd": str(request.cwd), "flags": flags, "definitions": plan.definitions}
            | {"commit": request.commit, "repeats": request.repeats and request.repeats.run.id}
        ),
        environment=EnvironmentRecord(name=name, python=None, packages={}, torch=None),
        machine=_describe_machine(plan.selection),
        source=describe_source(runtime),
        ci=describe_ci(),
        warnings=list(runtime.console.warnings),
        cases=[pending_record(case) for case in plan.cases],
    )


def _describe_environment(side: Side) -> EnvironmentRecord:
    environment = side.environment
    container = environment.interpreter.container
    return EnvironmentRecord.model_validate(
        {
            "name": environment.name,
            "python": environment.inventory.python,
            "prefix": environment.inventory.prefix,
            "packages": environment.inventory.packages,
            "origins": environment.inventory.origins,
            "torch": side.placement.torch and {k: v for k, v in side.placement.torch.items() if k != "file"},
            "from": environment.spec.file.base if environment.spec else None,
            "image_id": container.image_id if container else None,
            "swapped": environment.swapped,
            "checkouts": [{"repo": c.spec.repo, "ref": c.spec.ref, "commit": c.commit} for c in environment.checkouts],
            "checkpoints": {ref.model: source.commit for ref, source in side.sources.items()},
        }
    )


def _describe_machine(selection: Selection) -> MachineRecord:
    gpus = selection.gpus
    version = driver.inventory().driver if gpus else None
    cards = {"gpus": [dataclasses.asdict(gpu) for gpu in gpus], "driver": version, "clock_policy": UNTUNED}
    return MachineRecord.model_validate(describe_machine() | cards)


def store_unbuilt(
    plan: Plan, failure: EnvironmentFailure, destinations: Sequence[Destination], beside: str | None = None
) -> list[str]:
    """Returns the ids. `beside` is the run of a swap's first variant, where only the second did not build."""
    runtime, name = plan.runtime, plan.spec.name if plan.spec else "python"
    variants = [SWAPPED] if beside else [BASE, SWAPPED] if plan.spec and plan.spec.swap_install else [None]
    error, folders = f"the environment did not build: {failure}", []
    try:
        with failing_as(RunFailure, f"store results in {runtime.settings.results}"):
            for variant in variants:
                record = new_record(plan, name, variant)
                beside = record.group = beside or record.id
                record.status, record.error, record.finished = RunStatus.FAILED, error, store.timestamp()
                for case in record.cases:
                    case.status, case.error = Status.FAILED, error.partition("\n")[0]
                store.write_run(record, runtime.settings.results)
                folders.append(runtime.settings.results / record.id)
        upload_runs(folders, [to for to in destinations if to.options.format == "native"], runtime)
    except Failure as lesser:
        runtime.console.warn(str(lesser))
    return [folder.name for folder in folders]
