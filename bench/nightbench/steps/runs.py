"""The run records of one chain: new, or reopened by `--resume`."""

import dataclasses
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nightbench import files
from nightbench.analysis.verdict import Verdict
from nightbench.checkpoints.source import Source
from nightbench.envs.environment import setup_log
from nightbench.errors import BadInput, RunFailure, failing_as
from nightbench.gpu import nvml
from nightbench.gpu.tuning import UNTUNED, Tuning
from nightbench.plan import Plan
from nightbench.report.markdown import runs_summary
from nightbench.report.verdicts import show_verdicts
from nightbench.results import store
from nightbench.results.ci import describe_ci
from nightbench.results.machine import describe_machine
from nightbench.results.record import FORMAT, RunRecord
from nightbench.results.source import describe_source
from nightbench.results.store import OpenRun
from nightbench.results.table import show_runs
from nightbench.runner.cases import pending_record
from nightbench.runtime import Runtime
from nightbench.steps import resume
from nightbench.steps.variants import Variant
from nightbench.workloads.base import ModelRef


@dataclasses.dataclass
class Runs:
    plan: Plan
    flags: dict[str, Any]
    runtime: Runtime
    resuming: Path | None = None
    purpose: str | None = None
    opened: list[OpenRun] = dataclasses.field(default_factory=list)
    _shown: bool = False

    @property
    def resumed_variant(self) -> str | None:
        return store.read_run(self.resuming)["variant"] if self.resuming else None

    @property
    def folders(self) -> list[Path]:
        return [run.folder for run in self.opened]

    def records(self) -> list[RunRecord]:
        return [store.read_run(folder) for folder in self.folders]

    def open(self, variants: list[Variant], sources: dict[ModelRef, Source], group: str | None = None) -> None:
        source = describe_source(self.runtime)
        with failing_as(RunFailure, f"store results in {self.runtime.settings.results}"):
            for variant in variants:
                record = self._new_record(variant, sources, source)
                record["group"] = group = group or record["id"]
                if self.purpose:
                    record["purpose"] = self.purpose
                if self.resuming:
                    self._open(self.resuming, resume.continued(store.read_run(self.resuming), record))
                else:
                    self._create(record, variant)
        # Said now, as a cancelled job may leave no time for it later.
        self.runtime.console.step_output("runs", list(map(str, self.folders)))

    def _create(self, record: RunRecord, variant: Variant) -> None:
        results = self.runtime.settings.results
        store.make_results_folder(results)
        folder = results / record["id"]
        # Until it has its record, the folder is rubbish.
        unborn = self.runtime.guard.remove_at_end(folder)
        folder.mkdir()
        files.write_atomically(folder / "lock", variant.lock)
        with suppress(FileNotFoundError):
            shutil.copyfile(setup_log(variant.environment.folder), folder / "setup.log")
        self._open(folder, record)
        unborn.finish()

    def _open(self, folder: Path, record: RunRecord) -> None:
        self.runtime.guard.record("run", folder=str(folder))
        self.opened.append(OpenRun(folder, record))

    def _new_record(self, variant: Variant, sources: dict[ModelRef, Source], source: dict[str, Any]) -> RunRecord:
        environment = variant.environment
        return RunRecord(
            format=FORMAT,
            id=store.new_id("-".join(filter(None, (environment.name, environment.variant)))),
            group="",
            variant=environment.variant,
            status="running",
            error=None,
            started=store.timestamp(),
            finished=None,
            request=self.plan.stored_request(self.flags),
            environment=_describe_environment(variant, sources),
            machine=describe_machine() | _describe_gpus(variant),
            source=source,
            ci=describe_ci(),
            warnings=list(self.runtime.console.warnings),
            cases=[pending_record(case) for case in self.plan.cases],
        )

    def note_tuning(self, tuning: Tuning) -> None:
        for run in self.opened:
            resume.check_clock_policy(run.record, tuning.policy)
            run.record["machine"]["clock_policy"] = tuning.policy
            for gpu in run.record["machine"]["gpus"]:
                gpu["tuning"] = tuning.settings.get(gpu["uuid"], {})
            run.add_warnings(self.runtime.console.warnings)
            with failing_as(RunFailure, f"store the results in {run.folder}"):
                run.save()

    def release(self, ending: BaseException | None) -> None:
        """Leave what is unfinished to the cleanup, which marks it as interrupted."""
        for run in self.opened:
            if ending and run.record["status"] == "running":
                run.record["error"] = str(ending) or type(ending).__name__
                with suppress(OSError):
                    run.save()
            run.release()

    def show(self, verdicts: Sequence[Verdict] = ()) -> None:
        if self.opened and not self._shown:
            self._shown = True
            with suppress(BadInput):
                show_runs(self.records(), self.folders, self.runtime.console)
                self.runtime.console.summarise(runs_summary(self.records()))
            if verdicts:
                show_verdicts(verdicts, self.runtime.console)


def _describe_environment(variant: Variant, sources: dict[ModelRef, Source]) -> dict[str, Any]:
    environment = variant.environment
    container = environment.interpreter.container
    return {
        "name": environment.name,
        "python": environment.inventory.python,
        "packages": environment.inventory.packages,
        "origins": environment.inventory.origins,
        "torch": variant.placement.torch and {k: v for k, v in variant.placement.torch.items() if k != "file"},
        "from": environment.spec.file.base if environment.spec else None,
        "image_id": container.image_id if container else None,
        "swapped": environment.swapped,
        "checkouts": [{"repo": c.spec.repo, "ref": c.spec.ref, "commit": c.commit} for c in environment.checkouts],
        "checkpoints": {ref.model: source.commit for ref, source in sources.items()},
    }


def _describe_gpus(variant: Variant) -> dict[str, Any]:
    gpus = variant.placement.selection.gpus
    driver = nvml.inventory().driver if gpus else None
    return {"gpus": [dataclasses.asdict(gpu) for gpu in gpus], "driver": driver, "clock_policy": UNTUNED}
