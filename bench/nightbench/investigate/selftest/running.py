"""Makes the environment ready, and runs the checks one after the other, each within its time."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.errors import GpuFailure, RunFailure, failing_as
from nightbench.base.masking import mask_document
from nightbench.envs.recipe import Needs
from nightbench.envs.swap import BASE
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.investigate.selftest import checks
from nightbench.investigate.selftest.checks import Failed, Skipped, Trials, device_of
from nightbench.machine.selection import Selection, exclusive
from nightbench.measure.cases import CaseRunner
from nightbench.measure.measure import on_the_machine
from nightbench.measure.request import Request
from nightbench.measure.runs import Runs
from nightbench.measure.sides import Side, prepare
from nightbench.measure.workbench import Workbench
from nightbench.model.run import MachineRecord

FOLDER, RESULTS = "selftest", "selftest.json"


@dataclass(frozen=True)
class Check:
    name: str
    seconds: float  # it also gets what the checks before it have left over
    run: Callable[[Trials], str]


def all_checks(tune: bool) -> list[Check]:
    return [
        Check("driver", 20, checks.readings),
        Check("flags", 20, checks.flags),
        Check("clock lock", 20, partial(checks.clock_lock, is_asked=tune)),
        Check("timer", 25, checks.timer),
        Check("quantized kernels", 15, checks.quantized_kernels),
        Check("llama", 80, checks.llama),
        Check("micro", 80, checks.micro),
        Check("llm-perf", 45, checks.llm_perf),
        Check("dynamo", 95, checks.dynamo),
    ]


@dataclass
class SelfTest:
    runtime: Runtime
    results: list[dict[str, str]] = field(default_factory=list)
    subject: dict[str, Any] = field(default_factory=dict)  # the machine and the torch that were checked
    folder: Path | None = None

    def run(self, request: Request, chosen: list[Check]) -> None:
        side = self._prepared(request)
        results = self.runtime.settings.results
        # One folder down, where no history finds it.
        runs = Runs(self.runtime.with_settings(results=results / FOLDER), purpose=FOLDER)
        self.runtime.console.step("Checks")
        with failing_as(RunFailure, f"store the results in {results}"):
            store.make_results_folder(results)
            with runs.of([side]), exclusive(self._cards(side), self.runtime) as taken, on_the_machine([side]) as placed:
                [run] = runs.opened
                self.folder, trials = run.folder, Trials(CaseRunner(run, placed[0]), taken)
                self.subject = _subject(run.record.machine, side, taken)
                trials.deadline = time.monotonic()
                for check in chosen:
                    self._make(check, trials)
                run.finish(self.runtime.console.warnings)

    def _prepared(self, request: Request) -> Side:
        """The environment is the one that the spec's own suites get, so nothing more is installed."""
        scratch = self.runtime.guard.scratch_folder(FOLDER)
        runtime = self.runtime.with_settings(tune="off", evidence=False, checkpoint_dir=scratch / "checkpoints")
        packages = [] if request.python else Workbench(runtime).plan(request).needs.packages
        ours = dataclasses.replace(request, suites=checks.write_suites(scratch), variant=BASE)
        plan = dataclasses.replace(Workbench(runtime).plan(ours), needs=Needs(packages, [], None))
        [side] = prepare(plan, runtime.settings)
        installed, device = side.environment.inventory.packages, device_of(side.placement)
        cases = [
            case
            for case in side.plan.cases
            if case.suite.name.endswith(device) and all(name in installed for name in case.workload.packages(case))
        ]
        # Once the card is taken, waiting for it would break the promise of a quick answer.
        runtime = side.plan.runtime.with_settings(gpu_wait=0)
        return dataclasses.replace(
            side, plan=dataclasses.replace(side.plan, cases=cases, runnable=cases, runtime=runtime)
        )

    @staticmethod
    def _cards(side: Side) -> Selection:
        """A driver can be checked even where torch cannot use its card."""
        planned, placed = side.plan.selection, side.placement.selection
        return planned if planned.gpus else placed

    def _make(self, check: Check, trials: Trials) -> None:
        trials.deadline += check.seconds
        start = time.monotonic()
        try:
            status, detail = "ok", check.run(trials)
        except Skipped as reason:
            status, detail = "skipped", str(reason)
        except (Failed, GpuFailure) as failure:
            status, detail = "failed", str(failure)
        self.results.append({"name": check.name, "status": status, "detail": " ".join(detail.split())})
        document = {"checks": self.results, "subject": self.subject, "readings": trials.readings}
        files.write_json(trials.runner.run.folder / RESULTS, mask_document(document))
        self.runtime.console.say(f"{check.name}: {status} in {time.monotonic() - start:.1f} s")


def _subject(machine: MachineRecord, side: Side, taken: Selection) -> dict[str, Any]:
    torch, inventory = side.placement.torch or {}, side.environment.inventory
    versions = {name: inventory.packages.get(name) for name in ("triton", "transformers")}
    return {
        "GPU": taken.gpus[0].name if taken.gpus else torch.get("device_name"),
        "driver": machine.driver,
        "CPU": machine.cpu,
        "system": machine.platform,
        "Python": inventory.python,
        "torch": torch.get("version"),
        **versions,
    }
