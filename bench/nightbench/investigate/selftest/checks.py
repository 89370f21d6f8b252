"""Each check returns what it found, or raises `Failed` or `Skipped`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict

from nightbench.investigate.selftest.running import Check, Failed, Skipped, Trials
from nightbench.machine.other_processes import IDLE_PERCENT, Neighbours
from nightbench.machine.tuning import tuned
from nightbench.machine.watch import GpuSampler, judge_speed
from nightbench.measure.measure import earlier_runs
from nightbench.model.driver import APP_CLOCKS, PERSISTENCE, POWER_LIMIT, Driver, Gpu, NotAvailable, Tuning, Value
from nightbench.model.run import CaseRecord

_LOAD_SECONDS = 3
_FAR_ABOVE = 1.3
_TOLERANCE, _TOLERANCE_SECONDS = 0.1, 3e-6
_TOKENS_SHARE = (0.8, 1.01)  # of `generate`'s wall time, which also has its set-up


class _AnotherRun(Neighbours):
    """Sees the card as a run would to which our processes are strangers."""

    def _is_ours(self, pid: int) -> bool | None:
        return None if super()._is_ours(pid) is None else False

    def _unknown_may_be_ours(self) -> bool:
        return False


class _Load:
    """Keeps the card busy for a moment, and watches it."""

    def __init__(self, trials: Trials, tuning: Tuning) -> None:
        gpu, driver = trials.card(), trials.runtime.driver
        self.sampler = GpuSampler(Neighbours(gpu, driver, trials.placement.in_container is not None), tuning)
        other, seen = _AnotherRun(gpu, driver), []

        def look() -> None:
            self.sampler.sample()
            seen.append((self.sampler.moments[-1], other.usage(), other.between_cases()))

        result = trials.job("gpu_load", look, seconds=_LOAD_SECONDS)
        self.pid, self.timed = result["pid"], result["timed"]
        [(start, end)] = self.timed
        if not (seen := [entry for entry in seen if start <= entry[0].at <= end]):
            raise Failed("no sample fell within the load. The worker's clock may differ from this machine's")
        self.flags = self.sampler.finish(self.timed)
        self.as_seen_by_others = [neighbour for _, _, neighbour in seen if neighbour]
        moment, self.usage, _ = seen[len(seen) * 3 // 4]  # utilisation has caught up by then
        self.sensors = moment.sensors

    def clock(self) -> float:
        if not self.sampler.clock_mhz:
            raise Failed("no clock was sampled under load, so `throttled` is never raised")
        return self.sampler.clock_mhz


def _settings(gpu: Gpu, driver: Driver) -> dict[str, Value]:
    found = {}
    for setting in (PERSISTENCE, POWER_LIMIT, APP_CLOCKS):
        with suppress(NotAvailable):
            found[setting] = driver.read(gpu.uuid, setting)
    return found


def readings(trials: Trials) -> str:
    gpu, driver = trials.card(), trials.runtime.driver
    limits, idle, usage = driver.limits(gpu.uuid), driver.sensors(gpu.uuid), Neighbours(gpu, driver).usage()
    found = {"idle": asdict(idle) | asdict(usage), "boost_mhz": limits.boost_mhz, "default_mhz": limits.default_mhz}
    trials.readings["driver"] = found = found | {"settings": _settings(gpu, driver), "errors": driver.errors()}
    unanswered = "; ".join(f"{call}: {error}" for call, error in driver.errors().items())
    lacks = f". Not answered: {unanswered}" if unanswered else ""
    if idle.sm_mhz is None:
        raise Failed(f"{gpu} does not report its SM clock, so throttling cannot be judged{lacks}")
    if trials.device != "cuda":
        return f"{idle.sm_mhz} MHz when idle. Not read under load: {trials.placement.selection.why_none}{lacks}"
    load = _Load(trials, Tuning())
    found |= {"under load": asdict(load.sensors) | asdict(load.usage), "our pid": load.pid, "errors": driver.errors()}
    if (percent := load.usage.percent) is not None and percent <= IDLE_PERCENT:
        raise Failed(f"{gpu} was {percent}% busy under load, so the work may have run on another card")
    pids = ", ".join(str(process.pid) for process in load.usage.processes) or "nothing"
    return f"{idle.sm_mhz} MHz when idle, {load.sensors.sm_mhz} under load; lists our pid {load.pid} as {pids}{lacks}"


def flags(trials: Trials) -> str:
    gpu = trials.card()
    trials.require_cuda()
    load = _Load(trials, trials.placement.tunings.get(gpu, Tuning()))
    # A healthy card may slow down under this load. Then `throttled` is right.
    if wrong := [f"{name}: {why}" for name, why in load.flags.items() if name != "throttled"]:
        raise Failed(f"a case alone was flagged {'; '.join(wrong)}")
    if not load.as_seen_by_others:
        raise Failed("another run would not notice a process on this card, so `shared` is never raised")
    if not judge_speed(load.sampler.moments, load.timed, round(_FAR_ABOVE * load.clock()), None)[1]:
        raise Failed(f"{load.clock():.0f} MHz under a much higher lock would not be flagged `throttled`")
    waits = "waited for" if any(seen.computes for seen in load.as_seen_by_others) else "flagged, but not waited for"
    clock = load.flags.get("throttled") or f"steady at {load.clock():.0f} MHz"
    return f"a case alone is not `shared`; another's work is {waits}; `throttled` follows the clock ({clock})"


def clock_lock(trials: Trials) -> str:
    gpu = trials.card()
    if not trials.may_tune:
        raise Skipped("no GPU setting is changed without `--tune require`")
    runtime = trials.runtime.with_settings(tune="require")
    before = _settings(gpu, runtime.driver)
    with tuned(trials.cards, runtime, earlier_runs(runtime)) as (_, tunings):
        load = _Load(trials, tunings[gpu]) if trials.device == "cuda" else None
    after = _settings(gpu, runtime.driver)
    if after != before or any(entry.kind == "gpu" for entry in runtime.guard.entries_of_task()):
        raise Failed(f"{gpu} was not restored: it had {before}, and has {after}. Run `cleanup`")
    if not load:
        raise Skipped(f"set and restored {tunings[gpu]}, but with no load: {trials.placement.selection.why_none}")
    if trouble := load.flags.get("unlocked") or load.flags.get("throttled"):
        raise Failed(trouble)
    return f"set {tunings[gpu]}, read {load.clock():.0f} MHz under load, and restored"


def timer(trials: Trials) -> str:
    readings = trials.readings["timer"] = trials.job("timer_check", device=trials.device)["readings"]

    def excess(reading: Mapping[str, float]) -> float:
        allowed = max(_TOLERANCE * reading["reference"], _TOLERANCE_SECONDS)
        return abs(reading["read"] - reading["reference"]) / allowed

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
        return _with_flags(f"decodes {case.metrics['tok/s'].median:.0f} tokens/s, eagerly", case)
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
    times = [case.metrics["time"].median for case in cases]
    text = f"a linear layer takes {' and '.join(f'{time * 1e3:.1f}' for time in times)} us"
    if len(times) > 1:
        text += f" after two cold compilations: autotuning's luck is {max(times) / min(times) - 1:.1%}"
    return _with_flags(text, cases[-1])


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
        if (joules := case.metrics["decode energy"].median) <= 0:
            raise Failed("the card's energy counter did not rise")
        text += f"; decoding took {joules:.2g} J"
    elif trials.device == "cuda":
        text += "; the card gives no energy reading"
    return _with_flags(text, case)


def _with_flags(text: str, case: CaseRecord) -> str:
    return "; ".join([text, *(f"flagged {name}: {reason}" for name, reason in case.flags.items())])


CHECKS = [
    Check("driver", 20, readings),
    Check("flags", 20, flags),
    Check("clock lock", 20, clock_lock),
    Check("timer", 25, timer),
    Check("quantized kernels", 15, quantized_kernels),
    Check("llama", 80, llama),
    Check("micro", 80, micro),
    Check("llm-perf", 45, llm_perf),
    Check("dynamo", 95, dynamo),
]
