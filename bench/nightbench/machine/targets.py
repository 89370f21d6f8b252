"""Decides what to set on a GPU, and says why. Changes nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nightbench.base.errors import GpuFailure
from nightbench.machine.default_clock import EarlierRuns, default_clock, nearest_step, top_steps
from nightbench.machine.drivers import driver
from nightbench.model.driver import APP_CLOCKS, LOCKED_CLOCK, POWER_LIMIT, Gpu, Limits, NotAvailable
from nightbench.specs.settings import Clocks


@dataclass
class Targets:
    settings: dict[str, Any] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    clock_is_default: bool = False

    def lock_instead_of_app_clocks(self) -> None:
        _memory, sm = self.settings.pop(APP_CLOCKS)
        clock = self.settings.setdefault(LOCKED_CLOCK, sm)
        self.reasons.append(
            f"this card or driver has no application clocks, so the SM clock is locked at {clock} MHz instead, and "
            "the memory clock is left alone"
        )


def choose_targets(gpu: Gpu, asked: Clocks, earlier: EarlierRuns) -> Targets:
    targets, limits = Targets(), driver.limits(gpu.uuid)
    if asked.power_limit:
        targets.settings[POWER_LIMIT] = _power_limit(gpu, asked.power_limit, limits)
    if asked.app_clocks:
        memory = _snap("memory clock", asked.app_clocks[0], list(limits.steps), targets)
        sm = _snap("application clock", asked.app_clocks[1], limits.steps.get(memory, []), targets)
        targets.settings[APP_CLOCKS] = [memory, sm]
    if asked.clock:
        targets.settings[LOCKED_CLOCK] = _snap("clock", asked.clock, top_steps(limits), targets)
    elif not asked.app_clocks:
        targets.settings[LOCKED_CLOCK], reason = default_clock(gpu, limits, earlier)
        targets.reasons.append(f"chose {targets.settings[LOCKED_CLOCK]} MHz: {reason}")
        targets.clock_is_default = True
    if asked.app_clocks:
        try:
            driver.read(gpu.uuid, APP_CLOCKS)
        except NotAvailable:
            targets.lock_instead_of_app_clocks()
    return targets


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


def _power_limit(gpu: Gpu, watts: int, limits: Limits) -> int:
    if limits.milliwatts:
        low, high = limits.milliwatts
        if not low <= watts * 1000 <= high:
            raise GpuFailure(f"{gpu} takes a power limit of {low / 1000:g} to {high / 1000:g} W, not {watts}")
    return watts * 1000


def describe(settings: dict[str, Any]) -> str:
    texts: dict[str, Callable[[Any], str]] = {
        POWER_LIMIT: lambda milliwatts: f"{milliwatts / 1000:g} W",
        APP_CLOCKS: lambda pair: f"{pair[0]},{pair[1]} MHz",
        LOCKED_CLOCK: lambda clock: f"{clock} MHz",
    }
    return ", ".join(f"{name} {text(settings[name])}" for name, text in texts.items() if name in settings)
