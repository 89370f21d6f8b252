"""Decides what to set on a GPU, and says why. Changes nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nightbench.errors import GpuFailure
from nightbench.gpu import nvml
from nightbench.gpu.controls import APP_CLOCKS, LOCKED_CLOCK, POWER_LIMIT
from nightbench.gpu.nvml import Gpu
from nightbench.specs.settings import Clocks

_SUSTAINABLE_SHARE = 0.75


@dataclass
class Targets:
    settings: dict[str, Any] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)


def choose_targets(gpu: Gpu, asked: Clocks) -> Targets:
    targets = Targets()
    if asked.power_limit:
        targets.settings[POWER_LIMIT] = _power_limit(gpu, asked.power_limit)
    memory_steps = nvml.ask(gpu.uuid, "GetSupportedMemoryClocks") or []
    if asked.app_clocks:
        memory = _snap("memory clock", asked.app_clocks[0], memory_steps, targets)
        sm = _snap("application clock", asked.app_clocks[1], _sm_steps(gpu, memory), targets)
        targets.settings[APP_CLOCKS] = [memory, sm]
    steps = _sm_steps(gpu, max(memory_steps)) if memory_steps else []
    if asked.clock:
        targets.settings[LOCKED_CLOCK] = _snap("clock", asked.clock, steps, targets)
    elif not asked.app_clocks:
        targets.settings[LOCKED_CLOCK] = _sustainable_clock(gpu, steps, targets)
    return targets


def _sm_steps(gpu: Gpu, memory_clock: int) -> list[int]:
    return nvml.ask(gpu.uuid, "GetSupportedGraphicsClocks", memory_clock) or []


def nearest_step(wanted: float, steps: list[int]) -> int:
    """Of two equally near, the lower: it is the easier to hold."""
    return min(steps, key=lambda step: (abs(step - wanted), step))


def _snap(what: str, wanted: int, steps: list[int], targets: Targets) -> int:
    if not steps:
        targets.reasons.append(f"the card lists no steps, so the {what} of {wanted} MHz is passed on as it is")
        return wanted
    step = nearest_step(wanted, steps)
    if step != wanted:
        targets.reasons.append(
            f"{wanted} MHz is not one of the card's {what} steps: snapped to the nearest, {step} MHz"
        )
    return step


def _sustainable_clock(gpu: Gpu, steps: list[int], targets: Targets) -> int:
    highest = max(steps) if steps else nvml.ask(gpu.uuid, "GetMaxClockInfo", nvml.SM)
    default = nvml.ask(gpu.uuid, "GetDefaultApplicationsClock", nvml.GRAPHICS)
    if default and highest and default < highest:
        clock = nearest_step(default, steps or [default])
        targets.reasons.append(
            f"chose {clock} MHz: the card's default application clock, below its {highest} MHz boost"
        )
    elif highest:
        clock = nearest_step(highest * _SUSTAINABLE_SHARE, steps or [int(highest * _SUSTAINABLE_SHARE)])
        targets.reasons.append(
            f"chose {clock} MHz: {_SUSTAINABLE_SHARE:.0%} of the {highest} MHz boost, as the card reports no lower "
            "default and a boost clock drops under load"
        )
    else:
        raise GpuFailure(f"{gpu} reports no clocks to choose from. Give one with --clock")
    return clock


def _power_limit(gpu: Gpu, watts: int) -> int:
    limits = nvml.ask(gpu.uuid, "GetPowerManagementLimitConstraints")
    if limits and not limits[0] <= watts * 1000 <= limits[1]:
        raise GpuFailure(f"{gpu} takes a power limit of {limits[0] / 1000:g} to {limits[1] / 1000:g} W, not {watts}")
    return watts * 1000


def describe(settings: dict[str, Any]) -> str:
    texts: dict[str, Callable[[Any], str]] = {
        POWER_LIMIT: lambda milliwatts: f"{milliwatts / 1000:g} W",
        APP_CLOCKS: lambda pair: f"{pair[0]},{pair[1]} MHz",
        LOCKED_CLOCK: lambda clock: f"{clock} MHz",
    }
    return ", ".join(f"{name} {text(settings[name])}" for name, text in texts.items() if name in settings)
