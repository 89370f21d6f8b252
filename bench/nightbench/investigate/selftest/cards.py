"""The checks of a card's driver: what it reports, whether the flags follow from that, and whether a lock holds."""

import dataclasses
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nightbench.investigate.selftest.trials import Failed, Skipped, Trials
from nightbench.machine import family, throttling
from nightbench.machine.drivers import driver
from nightbench.machine.other_processes import IDLE_PERCENT, Company, Sign
from nightbench.machine.sampling import GpuSampler
from nightbench.machine.targets import describe
from nightbench.machine.tuning import tuned
from nightbench.measure.clock_history import earlier_runs
from nightbench.model.driver import APP_CLOCKS, PERSISTENCE, POWER_LIMIT, Gpu, NotAvailable

_LOAD_SECONDS = 3
_FAR_ABOVE = 1.3


class _AnotherRun(Company):
    """Sees the card as a run would to which our processes are strangers."""

    def _is_ours(self, pid: int) -> bool | None:
        return None if family.is_ours(pid) is None else False

    def _unknown_may_be_ours(self) -> bool:
        return False


@dataclass(frozen=True)
class _Load:
    pid: int
    timed: list[list[float]]
    moments: list[throttling.Moment]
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
    if not throttling.judge(load.moments, load.timed, round(_FAR_ABOVE * load.clock), None).throttled:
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
