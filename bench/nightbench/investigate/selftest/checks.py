"""The checks of a card's driver: what it reports, whether the flags follow from that, and whether a lock holds."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from nightbench.checkpoints.tiny import save_tiny_llama
from nightbench.envs.jobs import Job
from nightbench.guard.runtime import Runtime
from nightbench.machine.default_clock import describe
from nightbench.machine.drivers import driver
from nightbench.machine.other_processes import IDLE_PERCENT, Company, Sign, is_ours
from nightbench.machine.selection import Selection
from nightbench.machine.tuning import tuned
from nightbench.machine.watch import GpuSampler, Moment, judge
from nightbench.measure.cases import CaseRunner
from nightbench.measure.measure import earlier_runs
from nightbench.measure.placement import Placement
from nightbench.model.driver import APP_CLOCKS, PERSISTENCE, POWER_LIMIT, Gpu, NotAvailable
from nightbench.model.run import CaseRecord

_SHORTEST_LIMIT = 1.0


class Failed(Exception):
    """The machine's numbers cannot be trusted in this respect."""


class Skipped(Exception):
    """The check does not apply here."""


@dataclass
class Trials:
    runner: CaseRunner
    cards: Selection  # as the driver shows them, whether or not torch can use them
    deadline: float = 0.0  # of the check that is running
    readings: dict[str, Any] = field(default_factory=dict)  # saved beside the results

    @property
    def runtime(self) -> Runtime:
        return self.runner.side.plan.runtime

    @property
    def placement(self) -> Placement:
        return self.runner.side.placement

    @property
    def device(self) -> str:
        return device_of(self.placement)

    def require_cuda(self) -> None:
        if self.device != "cuda":
            raise Skipped(f"needs a CUDA GPU, and {self.placement.selection.why_none}")

    def _seconds_left(self) -> float:
        return max(_SHORTEST_LIMIT, round(self.deadline - time.monotonic()))

    def job(self, name: str, tick: Callable[[], None] = lambda: None, **arguments: Any) -> dict[str, Any]:
        guard, seconds = self.runtime.guard, self._seconds_left()
        interpreter = self.runner.side.environment.interpreter.with_variables(self.placement.variables(self.device))
        job, log = Job.create(guard, name, arguments), Path(self.runner.run.folder, f"{name}.log")
        finished = interpreter.run(
            guard, job.argv(interpreter.python), {}, guard.scratch, log=log, timeout=seconds, tick=tick
        )
        if not (reply := job.take_reply()):
            raise Failed(_out_of_time(seconds) if finished.timed_out else f"the process {finished.ending}. See {log}")
        _raise_unless_ok(reply["status"], reply["error"])
        return dict(reply["result"])

    def cases(self, workload: str) -> list[CaseRecord]:
        side, records = self.runner.side, []
        for index, case in enumerate(side.plan.cases):
            if case.suite.file.workload == workload:
                seconds = self._seconds_left()
                entries = self.runner.attempt(index, dataclasses.replace(case, timeout=seconds))
                self.runner.store(index, entries)
                status = entries[0].status
                _raise_unless_ok(status, _out_of_time(seconds) if status == "timeout" else entries[0].error)
                records.append(entries[0])
        if not records:
            raise Skipped(f"{side.environment.name} lacks transformers. Add it to the environment to check this")
        return records


def device_of(placement: Placement) -> str:
    """Where the shipped workloads run."""
    return "cuda" if placement.torch and placement.torch["device"] == "cuda" else "cpu"


def _out_of_time(seconds: float) -> str:
    return f"stopped at its limit of {seconds:g} s. The machine may be busy, or the check may hang"


def _raise_unless_ok(status: str, error: str | None) -> None:
    if status != "ok":
        raise (Skipped if status == "skipped" else Failed)(error or status)


_LOAD_SECONDS = 3
_FAR_ABOVE = 1.3


class _AnotherRun(Company):
    """Sees the card as a run would to which our processes are strangers."""

    def _is_ours(self, pid: int) -> bool | None:
        return None if is_ours(pid) is None else False

    def _unknown_may_be_ours(self) -> bool:
        return False


@dataclass(frozen=True)
class _Load:
    pid: int
    timed: list[list[float]]
    moments: list[Moment]
    signs: list[Sign]  # that another run would have seen
    reading: dict[str, Any]  # the last one under load
    clock: float | None
    flags: dict[str, str]


def _card(trials: Trials) -> tuple[Gpu, str | None]:
    if not trials.cards.gpus:
        raise Skipped(f"needs an NVIDIA GPU, and {trials.cards.why_none}")
    return trials.cards.gpus[0], trials.cards.instance_of(trials.cards.gpus[0])


def _reading(gpu: Gpu, instance: str | None) -> dict[str, Any]:
    return dataclasses.asdict(driver.sensors(gpu.uuid)) | dataclasses.asdict(driver.usage(instance or gpu.uuid))


def _under_load(trials: Trials, tuning: dict[str, Any]) -> _Load:
    gpu, instance = _card(trials)
    company = Company(gpu, instance, trials.placement.in_container is not None)
    sampler, other = GpuSampler(company, company.settled(), tuning), _AnotherRun(gpu, instance)
    seen: list[tuple[float, Sign | None, dict[str, Any]]] = []

    def look() -> None:
        sampler.sample()
        seen.append((time.time(), other.between_cases(), _reading(gpu, instance)))

    result = trials.job("gpu_load", look, seconds=_LOAD_SECONDS)
    [(start, end)] = result["timed"]
    if not (seen := [entry for entry in seen if start <= entry[0] <= end]):
        raise Failed("no sample fell within the load. The worker's clock may differ from this machine's")
    telemetry, flags = sampler.finish(result["timed"])
    signs = [sign for _, sign, _ in seen if sign]
    reading = seen[len(seen) * 3 // 4][2]  # utilisation has caught up by then
    return _Load(result["pid"], result["timed"], sampler.moments, signs, reading, telemetry["timed_sm_mhz"], flags)


def _settings(gpu: Gpu) -> dict[str, Any]:
    found = {}
    for setting in (PERSISTENCE, POWER_LIMIT, APP_CLOCKS):
        with suppress(NotAvailable):
            found[setting] = driver.read(gpu.uuid, setting)
    return found


def readings(trials: Trials) -> str:
    gpu, instance = _card(trials)
    limits = driver.limits(gpu.uuid)
    found = {"idle": _reading(gpu, instance), "boost_mhz": limits.boost_mhz, "default_mhz": limits.default_mhz}
    trials.readings["driver"] = found | {"settings": _settings(gpu), "errors": driver.errors()}
    unanswered = "; ".join(f"{call}: {error}" for call, error in driver.errors().items())
    lacks = f". Not answered: {unanswered}" if unanswered else ""
    if (idle := _reading(gpu, instance))["sm_mhz"] is None:
        raise Failed(f"{gpu} does not report its SM clock, so throttling cannot be judged{lacks}")
    if trials.device != "cuda":
        return f"{idle['sm_mhz']} MHz when idle. Not read under load: {trials.placement.selection.why_none}{lacks}"
    load = _under_load(trials, {})
    trials.readings["driver"] |= {"under load": load.reading, "our pid": load.pid, "errors": driver.errors()}
    if (percent := load.reading["percent"]) is not None and percent <= IDLE_PERCENT:
        raise Failed(f"{gpu} was {percent}% busy under load, so the work may have run on another card")
    pids = ", ".join(str(process["pid"]) for process in load.reading["processes"]) or "nothing"
    clocks = f"{idle['sm_mhz']} MHz when idle, {load.reading['sm_mhz']} under load"
    return f"{clocks}; lists our pid {load.pid} as {pids}{lacks}"


def flags(trials: Trials) -> str:
    gpu, _ = _card(trials)
    trials.require_cuda()
    load = _under_load(trials, trials.placement.tuning.settings.get(gpu.uuid, {}))
    # A healthy card may slow down under this load. Then `throttled` is right.
    if wrong := [f"{name}: {why}" for name, why in load.flags.items() if name != "throttled"]:
        raise Failed(f"a case alone was flagged {'; '.join(wrong)}")
    if not load.signs:
        raise Failed("another run would not notice a process on this card, so `shared` is never raised")
    if not load.clock:
        raise Failed("no clock was sampled under load, so `throttled` is never raised")
    if not judge(load.moments, load.timed, round(_FAR_ABOVE * load.clock), None).throttled:
        raise Failed(f"{load.clock:.0f} MHz under a much higher lock would not be flagged `throttled`")
    waits = "waited for" if any(sign.computes for sign in load.signs) else "flagged, but not waited for"
    clock = load.flags.get("throttled") or f"steady at {load.clock:.0f} MHz"
    return f"a case alone is not `shared`; another's work is {waits}; `throttled` follows the clock ({clock})"


def clock_lock(trials: Trials, is_asked: bool) -> str:
    gpu, _ = _card(trials)
    if not is_asked:
        raise Skipped("no GPU setting is changed without `--tune require`")
    runtime, before, load = trials.runtime.with_settings(tune="require"), _settings(gpu), None
    with tuned(trials.cards, runtime, earlier_runs(runtime)) as (_, tuning):
        settings = tuning.settings[gpu.uuid]
        if trials.device == "cuda":
            load = _under_load(trials, settings)
    if (after := _settings(gpu)) != before or any(entry.kind == "gpu" for entry in runtime.guard.entries_of_task()):
        raise Failed(f"{gpu} was not restored: it had {before}, and has {after}. Run `cleanup`")
    if not load:
        raise Skipped(f"set and restored {describe(settings)}, but with no load: {trials.placement.selection.why_none}")
    if trouble := load.flags.get("unlocked") or load.flags.get("throttled"):
        raise Failed(trouble)
    if not load.clock:
        raise Failed("no clock was sampled under load")
    return f"set {describe(settings)}, read {load.clock:.0f} MHz under load, and restored"


_TOLERANCE, _TOLERANCE_SECONDS = 0.1, 3e-6
_TOKENS_SHARE = (0.8, 1.01)  # of `generate`'s wall time, which also has its set-up
_GENERATION = {"model": "./model", "prompt_length": 8, "max_new_tokens": 16}
_DYNAMO = {"model": "distilgpt2", "layers": 1, "batch_size": 1, "sequence_length": 16, "max_seconds": 1}
# A CPU takes most of a minute for each compilation, so it gets fewer.
_SUITES: dict[str, dict[str, dict[str, Any]]] = {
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


def write_suites(folder: Path) -> list[str]:
    """For both devices, as only the environment's torch can say which it will be. Each name ends in its device."""
    save_tiny_llama(folder / "model")
    paths = []
    for device, suites in _SUITES.items():
        for workload, content in suites.items():
            paths.append(folder / f"{workload}-{device}.toml")
            paths[-1].write_text(tomli_w.dumps({"workload": workload, **content}), encoding="utf-8")
    return list(map(str, paths))


def timer(trials: Trials) -> str:
    readings = trials.readings["timer"] = trials.job("timer_check", device=trials.device)["readings"]
    return judge_timer(readings)


def judge_timer(readings: list[dict[str, Any]]) -> str:
    def excess(reading: dict[str, Any]) -> float:
        allowed = max(_TOLERANCE * reading["reference"], _TOLERANCE_SECONDS)
        return float(abs(reading["read"] - reading["reference"]) / allowed)

    worst = max(readings, key=excess)
    text = f"{worst['what']} of {worst['reference'] * 1e6:.1f} us read {worst['read'] * 1e6:.1f} us"
    if not excess(worst) <= 1:
        raise Failed(f"{text}, which is off by more than {_TOLERANCE:.0%}")
    return f"{len(readings)} readings are within {_TOLERANCE:.0%} or 3 us. At worst, {text}"


def quantized_kernels(trials: Trials) -> str:
    trials.require_cuda()
    kernels = trials.readings["quantized kernels"] = trials.job("quantized_kernels", device="cuda")["kernels"]
    for kernel in kernels:
        if kernel["error"] and not kernel["skipped"]:
            raise Failed(f"{kernel['name']} fails, and its cases would not be skipped: {kernel['error']}")
        if kernel["skipped"] and not kernel["error"]:
            raise Failed(f"{kernel['name']} works, and its cases would be skipped: {kernel['skipped']}")
    failing = ", ".join(kernel["name"] for kernel in kernels if kernel["error"])
    return f"cases are skipped exactly where a kernel fails ({failing or 'nowhere'})"


def llama(trials: Trials) -> str:
    [case] = trials.cases("llama")
    if trials.device != "cuda":
        return _with_flags(f"decodes {_median(case, 'tok/s'):.0f} tokens/s, eagerly", case)
    details = case.details
    if lost := case.flags.get("no-cuda-graphs"):
        raise Failed(lost)
    if (launches := details["graph_launches_per_token"]) != 1:
        raise Failed(f"decoding launched {launches:g} CUDA graphs per token, not 1")
    return _with_flags(
        f"one CUDA graph per token; agrees with eager to {details['agreement_with_eager_db']:.0f} dB", case
    )


def micro(trials: Trials) -> str:
    cases = trials.cases("micro")
    times = [_median(case, "time") for case in cases]
    text = f"a linear layer takes {' and '.join(f'{time * 1e3:.1f}' for time in times)} us"
    luck = f" after two cold compilations: autotuning's luck is {max(times) / min(times) - 1:.1%}"
    return _with_flags(text + luck * (len(times) > 1), cases[-1])


def dynamo(trials: Trials) -> str:
    [case] = trials.cases("dynamo")
    errors = case.details.get("errors_against_float64") or {}
    texts = [f"{name} {error['compiled']:.1e} (eager {error['eager']:.1e})" for name, error in errors.items()]
    verdict = case.details.get("unchecked") or "compiled agrees with eager"
    return _with_flags(verdict + (f". Errors against float64: {', '.join(texts)}" if texts else ""), case)


def llm_perf(trials: Trials) -> str:
    [case] = trials.cases("llm-perf")
    share = case.details["token_times_over_wall_time"]
    text = f"the tokens' times sum to {share:.0%} of the wall time"
    if not _TOKENS_SHARE[0] <= share <= _TOKENS_SHARE[1]:
        raise Failed(text)
    if "decode energy" in case.metrics:
        if (joules := _median(case, "decode energy")) <= 0:
            raise Failed("the card's energy counter did not rise")
        text += f"; decoding took {joules:.2g} J"
    elif trials.device == "cuda":
        text += "; the card gives no energy reading"
    return _with_flags(text, case)


def _median(case: CaseRecord, metric: str) -> float:
    return statistics.median(case.metrics[metric].samples)


def _with_flags(text: str, case: CaseRecord) -> str:
    return "; ".join([text, *(f"flagged {name}: {reason}" for name, reason in case.flags.items())])
