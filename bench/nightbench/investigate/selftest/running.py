"""Makes the environment ready, and runs the checks one after the other, each within its time."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import tomli_w

from nightbench.base import files
from nightbench.base.errors import GpuFailure, RunFailure, failing_as
from nightbench.base.masking import mask_document
from nightbench.checkpoints.tiny import save_tiny_llama
from nightbench.envs.jobs import Job
from nightbench.envs.recipe import Needs
from nightbench.envs.swap import BASE
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.machine.selection import Selection, exclusive
from nightbench.measure.cases import CaseRunner
from nightbench.measure.measure import on_the_machine
from nightbench.measure.own_code.loaded import Witness
from nightbench.measure.request import Request
from nightbench.measure.runs import Runs
from nightbench.measure.sides import Side, prepare
from nightbench.measure.workbench import Workbench
from nightbench.model.driver import Gpu
from nightbench.model.run import CaseRecord, Status, TorchRecord

FOLDER, RESULTS = "selftest", "selftest.json"
_SHORTEST_LIMIT = 1.0
_GENERATION = {"model": "./model", "prompt_length": 8, "max_new_tokens": 16}
_DYNAMO = {"model": "distilgpt2", "layers": 1, "batch_size": 1, "sequence_length": 16, "max_seconds": 1}
# A CPU takes most of a minute for each compilation, so it gets fewer.
_SUITES: dict[str, dict[str, dict[str, object]]] = {
    "cuda": {
        "llama": {"params": _GENERATION | {"num_samples": 2, "compile": True, "profile": True}},
        "micro": {
            "params": {"shape": "256x1024x1024", "compile_mode": "max-autotune-no-cudagraphs", "max_seconds": 1},
            "matrix": {"seed": [1, 2]},
            "env": {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"},
        },
        "dynamo": {"params": _DYNAMO | {"mode": "training"}},
        "llm-perf": {"params": _GENERATION | {"weights": "float16", "max_seconds": 2}},
    },
    "cpu": {
        "llama": {"params": _GENERATION | {"num_samples": 2, "dtype": "float32"}},
        "micro": {"params": {"shape": "2x64x64", "dtype": "float32", "compile_mode": "eager", "max_seconds": 0.3}},
        "dynamo": {"params": _DYNAMO},
        "llm-perf": {"params": _GENERATION | {"weights": "float32", "max_seconds": 0.5}},
    },
}


class Failed(GpuFailure):
    """The machine's numbers cannot be trusted in this respect."""


class Skipped(Exception):
    """The check does not apply here."""


class CheckStatus(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True)
class Check:
    name: str
    seconds: float  # it also gets what the checks before it have left over
    run: Callable[["Trials"], str]


class Trials:
    """What a check can do: run a worker's job or a workload's cases within its time."""

    def __init__(self, runner: CaseRunner, cards: Selection, may_tune: bool) -> None:
        """`cards` are as the driver shows them, whether or not torch can use them."""
        self.runner, self.cards, self.may_tune, side = runner, cards, may_tune, runner.side
        self.runtime, self.placement, self.device = side.runtime, side.placement, _device_of(side)
        self.readings: dict[str, object] = {}  # saved beside the results
        self.results: list[dict[str, str]] = []
        self._deadline = time.monotonic()
        torch, inventory = self.placement.torch or TorchRecord(), side.environment.inventory
        machine = self.runner.run.record.machine
        self.subject = {
            "GPU": self.cards.gpus[0].name if self.cards.gpus else torch.device_name,
            "driver": machine.driver,
            "CPU": machine.cpu,
            "system": machine.platform,
            "Python": inventory.python,
            "torch": torch.version,
            **{name: inventory.packages.get(name) for name in ("triton", "transformers")},
        }

    def make(self, check: Check) -> None:
        self._deadline += check.seconds
        start = time.monotonic()
        try:
            status, detail = CheckStatus.OK, check.run(self)
        except Skipped as reason:
            status, detail = CheckStatus.SKIPPED, str(reason)
        except GpuFailure as failure:
            status, detail = CheckStatus.FAILED, str(failure)
        self.results.append({"name": check.name, "status": status.value, "detail": " ".join(detail.split())})
        document = {"checks": self.results, "subject": self.subject, "readings": self.readings}
        files.write_json(self.runner.run.folder / RESULTS, mask_document(document))
        self.runtime.console.say(f"{check.name}: {status} in {time.monotonic() - start:.1f} s")

    def card(self) -> Gpu:
        if not self.cards.gpus:
            raise Skipped(f"needs an NVIDIA GPU, and {self.cards.why_none}")
        return self.cards.gpus[0]

    def require_cuda(self) -> None:
        if self.device != "cuda":
            raise Skipped(f"needs a CUDA GPU, and {self.placement.selection.why_none}")

    def _seconds_left(self) -> float:
        return max(_SHORTEST_LIMIT, round(self._deadline - time.monotonic()))

    def job(self, name: str, tick: Callable[[], None] = lambda: None, **arguments: object) -> Any:
        """Returns the worker's result."""
        guard, seconds = self.runtime.guard, self._seconds_left()
        interpreter = self.runner.side.environment.interpreter
        cards = self.placement.selection.variables(self.runtime.driver)
        job, log = Job.create(guard, name, arguments), self.runner.run.folder / f"{name}.log"
        argv = job.argv(interpreter.python)
        finished = interpreter.run(guard, argv, cards, guard.scratch, log=log, timeout=seconds, tick=tick)
        if not (reply := job.take_reply()):
            status = Status.TIMEOUT if finished.timed_out else Status.FAILED
            reply = {"status": status, "error": f"the process {finished.ending}. See {log}"}
        _raise_unless_ok(Status(reply["status"]), reply["error"], seconds)
        return reply["result"]

    def cases(self, workload: str) -> list[CaseRecord]:
        side, records = self.runner.side, []
        for index, case in enumerate(side.plan.cases):
            if case.suite.file.workload == workload:
                seconds = self._seconds_left()
                [record] = self.runner.attempt(index, dataclasses.replace(case, timeout=seconds))
                self.runner.store(index, [record])
                _raise_unless_ok(record.status, record.error, seconds)
                records.append(record)
        if not records:
            raise Skipped(f"{side.environment.name} lacks transformers. Add it to the environment to check this")
        return records


def _raise_unless_ok(status: Status, error: str | None, seconds: float) -> None:
    if status is Status.TIMEOUT:
        raise Failed(f"stopped at its limit of {seconds:g} s. The machine may be busy, or the check may hang")
    if status is not Status.OK:
        raise (Skipped if status is Status.SKIPPED else Failed)(error or status)


def _device_of(side: Side) -> str:
    """Where the shipped workloads run."""
    return "cuda" if side.placement.device == "cuda" else "cpu"


@contextmanager
def trials_on(request: Request, runtime: Runtime) -> Iterator[Trials]:
    """Holds the card, and keeps the logs in a run one folder below the results, where no history finds it."""
    side, results = _prepared(request, runtime), runtime.settings.results
    runs = Runs(runtime.with_settings(results=results / FOLDER), purpose=FOLDER)
    runtime.console.step("Checks")
    with failing_as(RunFailure, f"store the results in {results}"):
        store.make_results_folder(results)
    # A driver can be checked even where torch cannot use its card.
    cards = side.plan.selection if side.plan.selection.gpus else side.placement.selection
    with runs.of([side]), exclusive(cards, runtime) as taken, on_the_machine([side]) as [placed]:
        runner = CaseRunner(runs.opened[0], placed, Witness(placed))
        yield Trials(runner, taken, may_tune=runtime.settings.tune == "require")
        runs.opened[0].finish(runtime.console.warnings)


def _prepared(request: Request, runtime: Runtime) -> Side:
    """The environment is the one that the spec's own suites get, so nothing more is installed."""
    scratch = runtime.guard.scratch_folder(FOLDER)
    runtime = runtime.with_settings(tune="off", evidence=False, checkpoint_dir=scratch / "checkpoints")
    packages = [] if request.python else Workbench(runtime).plan(request).needs.packages
    save_tiny_llama(scratch / "model")
    paths = []
    # For both devices, as only the environment's torch can say which it will be.
    for device, suites in _SUITES.items():
        for workload, content in suites.items():
            paths.append(scratch / f"{workload}-{device}.toml")
            paths[-1].write_text(tomli_w.dumps({"workload": workload, **content}), encoding="utf-8")
    plan = Workbench(runtime).plan(dataclasses.replace(request, suites=list(map(str, paths)), variant=BASE))
    [side] = prepare(dataclasses.replace(plan, needs=Needs(packages, [], None)))
    installed = set(side.environment.inventory.packages)
    for_device = (case for case in side.plan.cases if case.suite.name.endswith(_device_of(side)))
    cases = [case for case in for_device if installed.issuperset(case.workload.packages(case))]
    # Once the card is taken, waiting for it would break the promise of a quick answer.
    plan = dataclasses.replace(side.plan, cases=cases, runnable=cases, runtime=runtime.with_settings(gpu_wait=0))
    return dataclasses.replace(side, plan=plan)
