"""The clock to lock when the user names none. Another clock is another series, so a history keeps the one it has."""

import itertools
import re
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nightbench.base.errors import GpuFailure
from nightbench.machine.drivers import driver
from nightbench.model.driver import APP_CLOCKS, LOCKED_CLOCK, POWER_LIMIT, Gpu, Limits, NotAvailable
from nightbench.model.run import Run
from nightbench.specs.settings import Clocks

# The stored runs, newest first. They are read only when they are needed.
EarlierRuns = Callable[[], Iterable[Run]]

# Default application clocks, which new drivers no longer report. The first match wins.
_BY_MODEL = {r"\bA100\b(?!.*PCIe).*80GB": 1275, r"\bA100\b(?!.*PCIe)": 1095, r"\bV100-SXM2\b": 1312, r"\bT4\b": 585}
_SUSTAINABLE_SHARE = 0.75
_SEARCHED_FOR_THIS_HOST = 50


def nearest_step(wanted: float, steps: list[int]) -> int:
    """Of two equally near, the lower: it is the easier to hold."""
    return min(steps, key=lambda step: (abs(step - wanted), step))


def top_steps(limits: Limits) -> list[int]:
    return limits.steps[max(limits.steps)] if limits.steps else []


def default_clock(gpu: Gpu, limits: Limits, earlier: EarlierRuns) -> tuple[int, str]:
    """The clock, and why."""
    rules = list(_by_rule(gpu, limits))
    if not rules:
        raise GpuFailure(f"{gpu} reports no clocks to choose from. Give one with --clock")
    # With no entry in the table and no word from the driver, we cannot tell what an older driver reported.
    possible = {clock for clock, _ in rules}
    knows_all = limits.default_mhz is not None or len(rules) > 1
    found = list(itertools.islice(_defaults_in(earlier(), gpu, possible, knows_all), _SEARCHED_FOR_THIS_HOST))
    # Two runners with the same model may have begun at different clocks.
    own = [entry for entry in found if entry[2]]
    if found and (kept := (own or found)[0])[0] != rules[0][0]:
        return kept[0], f"as in the run {kept[1]}, so that its series go on"
    return rules[0]


def _by_rule(gpu: Gpu, limits: Limits) -> Iterator[tuple[int, str]]:
    """The best first."""
    steps = top_steps(limits)
    if not (boost := max(steps) if steps else limits.boost_mhz):
        return
    known = next((mhz for model, mhz in _BY_MODEL.items() if re.search(model, gpu.name, re.IGNORECASE)), None)
    for mhz in (known, limits.default_mhz):
        if mhz and mhz < boost:
            yield (
                nearest_step(mhz, steps or [mhz]),
                f"the card's default application clock, below its {boost} MHz boost",
            )
    share = boost * _SUSTAINABLE_SHARE
    reason = f"{_SUSTAINABLE_SHARE:.0%} of the {boost} MHz boost, as a boost clock drops under load"
    yield nearest_step(share, steps or [int(share)]), reason


def _defaults_in(runs: Iterable[Run], gpu: Gpu, possible: set[int], knows_all: bool) -> Iterator[tuple[int, str, bool]]:
    """Each clock that a run on this model got without asking, with the run's id and whether it ran on this host."""
    for run in runs:
        machine = run.machine
        card = next((card for card in machine.gpus if card.name == gpu.name), None)
        if not card or not isinstance(clock := (card.tuning or {}).get(LOCKED_CLOCK), int):
            continue
        if (is_default := card.clock_is_default) is None:
            # Older runs do not say, and store a clock that was asked for only if a flag did so.
            plausible = clock in possible or (not knows_all and machine.driver != driver.inventory().driver)
            is_default = plausible and "clock" not in run.request.flags
        if is_default:
            yield clock, run.id, card.uuid == gpu.uuid or machine.host == socket.gethostname()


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
