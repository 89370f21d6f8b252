"""The run records of one chain: new, reopened by `--resume`, or of an environment that did not build."""

import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nightbench.base import files, signals
from nightbench.base.errors import EnvironmentFailure, Failure, GpuFailure, RunFailure, failing_as
from nightbench.envs.environment import setup_log
from nightbench.envs.package_commits import without_credentials
from nightbench.envs.swap import BASE, SWAPPED
from nightbench.formats.destination import Destination
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.ci_job import describe_ci
from nightbench.history.store import OpenRun
from nightbench.machine.host import describe_machine
from nightbench.machine.selection import Selection
from nightbench.machine.tuning import clock_policy
from nightbench.measure.cases import pending_record
from nightbench.measure.plan import Plan
from nightbench.measure.resume import continued, variables_digest
from nightbench.measure.sides import Side
from nightbench.measure.source import describe_source
from nightbench.measure.upload import upload_runs
from nightbench.model.conditions import Conditions
from nightbench.model.driver import Tuning
from nightbench.model.run import (
    FORMAT,
    CheckoutRecord,
    EnvironmentRecord,
    JudgedBy,
    RequestRecord,
    Run,
    RunStatus,
    Status,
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
        record = _new_record(side.plan, _describe_environment(side), side.placement.selection, variant)
        record.group = self.opened[0].record.id if self.opened else record.id
        if self.purpose:
            record.purpose = self.purpose
        settings = self.runtime.settings
        record.request.judged = JudgedBy(min_change=settings.min_change, metrics=settings.judged_metrics)
        if folder := self.adding_pairs[len(self.opened)] if self.adding_pairs else self.resuming:
            self._open(folder, continued(store.read_run(folder), record))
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

    def note_cards(self, sides: Sequence[Side]) -> None:
        """Each run's record learns which cards it got, and how they are tuned."""
        for run, side in zip(self.opened, sides, strict=True):
            record, placement = run.record, side.placement
            before, policy = record.machine.clock_policy, clock_policy(placement.tunings)
            if policy != before and any(not case.status.is_unfinished for case in record.cases):
                raise GpuFailure(f"cannot resume {record.id}: its clocks were '{before}', and are now '{policy}'")
            tunings = {gpu.uuid: tuning for gpu, tuning in placement.tunings.items()}
            record.machine.gpus = describe_machine(placement.selection.gpus, placement.driver).gpus
            record.machine.clock_policy = policy
            for card in record.machine.gpus:
                tuning = tunings.get(card.uuid, Tuning())
                card.tuning, card.clock_is_default = tuning.settings, tuning.clock_is_default
                card.was_any_free = bool(side.plan.selection.spares)
            run.add_warnings(self.runtime.console.warnings)
            run.save()


def _new_record(plan: Plan, environment: EnvironmentRecord, selection: Selection, variant: str | None) -> Run:
    request, runtime = plan.request, plan.runtime
    asked = RequestRecord(
        **dataclasses.replace(request, date=str(plan.needs.day) if plan.needs.day else None).as_asked(),
        cwd=str(request.cwd),
        flags={name: value for name, value in runtime.settings.flags.items() if name in Conditions.model_fields},
        conditions=runtime.settings.stored(),
        definitions=plan.definitions,
        variables=variables_digest(own_code=any(case.workload.parameters is None for case in plan.cases)),
        label=request.label,
        commit=request.commit,
        repeats=request.repeats.run.id if request.repeats else None,
    )
    if plan.package:
        asked.package = without_credentials(plan.package)
    return Run(
        format=FORMAT,
        id=store.new_id(f"{environment.name}-{variant}" if variant else environment.name),
        group="",
        variant=variant,
        status=RunStatus.RUNNING,
        error=None,
        started=store.timestamp(),
        finished=None,
        request=asked,
        environment=environment,
        machine=describe_machine(selection.gpus, runtime.driver),
        source=describe_source(runtime),
        ci=describe_ci(),
        warnings=list(runtime.console.warnings),
        cases=[pending_record(case) for case in plan.cases],
    )


def _describe_environment(side: Side) -> EnvironmentRecord:
    environment = side.environment
    inventory, container = environment.inventory, environment.interpreter.container
    return EnvironmentRecord(
        name=environment.name,
        python=inventory.python,
        prefix=inventory.prefix,
        packages=inventory.packages,
        origins=inventory.origins,
        torch=side.placement.torch,
        base=environment.spec.file.base if environment.spec else None,
        image_id=container.image_id if container else None,
        swapped=environment.swapped,
        checkouts=[CheckoutRecord(repo=c.spec.repo, ref=c.spec.ref, commit=c.commit) for c in environment.checkouts],
        checkpoints={ref.model: source.commit for ref, source in side.sources.items()},
    )


def store_unbuilt(
    plan: Plan, failure: EnvironmentFailure, destinations: Sequence[Destination], beside: str | None = None
) -> list[str]:
    """Stores a night that does not build as failed runs, so that it is not mistaken for a quiet one. Returns their ids.

    `beside` is the run of a swap's first variant, where only the second did not build.
    """
    runtime, name = plan.runtime, plan.spec.name if plan.spec else "python"
    variants = [BASE, SWAPPED] if plan.spec and plan.spec.swap_install else [None]
    environment = EnvironmentRecord(name=name, python=None, packages={}, torch=None)
    error, folders = f"the environment did not build: {failure}", []
    try:
        with failing_as(RunFailure, f"store results in {runtime.settings.results}"):
            for variant in [SWAPPED] if beside else variants:
                record = _new_record(plan, environment, plan.selection, variant)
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
