"""Decides what to set on a GPU, and says why. Changes nothing."""

import itertools
import math
import re
import socket
from collections.abc import Callable, Iterable

from nightbench.base.errors import GpuFailure
from nightbench.model.conditions import Clocks
from nightbench.model.driver import APP_CLOCKS, LOCKED_CLOCK, POWER_LIMIT, Driver, Gpu, Limits, NotAvailable, Tuning
from nightbench.model.run import GpuRecord, Run

# The stored runs, newest first. They are read only when they are needed.
EarlierRuns = Callable[[], Iterable[Run]]

# Default application clocks, which new drivers no longer report. The first match wins.
_BY_MODEL = {r"\bA100\b(?!.*PCIe).*80GB": 1275, r"\bA100\b(?!.*PCIe)": 1095, r"\bV100-SXM2\b": 1312, r"\bT4\b": 585}
_SUSTAINABLE_SHARE = 0.75
_SEARCHED_FOR_THIS_HOST = 50


def choose_tuning(gpu: Gpu, asked: Clocks, driver: Driver, earlier: EarlierRuns) -> Tuning:
    tuning, limits = Tuning(), driver.limits(gpu.uuid)

    def snapped(what: str, wanted: int, steps: list[int]) -> int:
        step = nearest_step(wanted, steps)
        if not steps:
            tuning.reasons.append(f"the card lists no steps, so the {what} of {wanted} MHz is passed on as it is")
        elif step != wanted:
            tuning.reasons.append(
                f"{wanted} MHz is not one of the card's {what} steps: snapped to the nearest, {step} MHz"
            )
        return step

    if watts := asked.power_limit:
        low, high = limits.milliwatts or (0, math.inf)
        if not low <= watts * 1000 <= high:
            raise GpuFailure(f"{gpu} takes a power limit of {low / 1000:g} to {high / 1000:g} W, not {watts}")
        tuning.settings[POWER_LIMIT] = watts * 1000
    if asked.clock:
        tuning.settings[LOCKED_CLOCK] = snapped("clock", asked.clock, _top_steps(limits))
    if asked.app_clocks:
        memory = snapped("memory clock", asked.app_clocks[0], list(limits.steps))
        sm = snapped("application clock", asked.app_clocks[1], limits.steps.get(memory, []))
        tuning.settings[APP_CLOCKS] = [memory, sm]
        try:
            driver.read(gpu.uuid, APP_CLOCKS)
        except NotAvailable:
            lock_instead_of_app_clocks(tuning)
    if not tuning.sm_mhz:
        clock, reason = _default_clock(gpu, limits, driver.inventory().driver, earlier)
        tuning.settings[LOCKED_CLOCK], tuning.clock_is_default = clock, True
        tuning.reasons.append(f"chose {clock} MHz: {reason}")
    return tuning


def lock_instead_of_app_clocks(tuning: Tuning) -> None:
    assert tuning.sm_mhz
    tuning.settings[LOCKED_CLOCK] = tuning.sm_mhz
    del tuning.settings[APP_CLOCKS]
    tuning.reasons.append(
        f"this card or driver has no application clocks, so the SM clock is locked at {tuning.sm_mhz} MHz instead, and "
        "the memory clock is left alone"
    )


def nearest_step(wanted: float, steps: list[int]) -> int:
    """Of two equally near, the lower: it is the easier to hold."""
    return min(steps, key=lambda step: (abs(step - wanted), step), default=int(wanted))


def _top_steps(limits: Limits) -> list[int]:
    return limits.steps[max(limits.steps)] if limits.steps else []


def _default_clock(gpu: Gpu, limits: Limits, version: str | None, earlier: EarlierRuns) -> tuple[int, str]:
    """For when the user names none: the clock, and why. Another clock is another series, so a history keeps its own."""
    steps = _top_steps(limits)
    if not (boost := max(steps, default=limits.boost_mhz)):
        raise GpuFailure(f"{gpu} reports no clocks to choose from. Give one with --clock")
    known = next((mhz for model, mhz in _BY_MODEL.items() if re.search(model, gpu.name, re.IGNORECASE)), None)
    usual = [nearest_step(mhz, steps) for mhz in (known, limits.default_mhz) if mhz and mhz < boost]
    best, *others = *usual, nearest_step(boost * _SUSTAINABLE_SHARE, steps)

    def got_by_default(run: Run, card: GpuRecord, clock: int) -> bool:
        if card.clock_is_default is not None:
            return card.clock_is_default
        # The run does not say. Any clock may have been the default of another driver, if ours reports none.
        may_be_any = not (usual or limits.default_mhz) and run.machine.driver != version
        return "clock" not in run.request.flags and (may_be_any or clock in (best, *others))

    found = (
        (clock, run.id, card.uuid == gpu.uuid or run.machine.host == socket.gethostname())
        for run in earlier()
        for card in [card for card in run.machine.gpus if card.name == gpu.name][:1]
        if isinstance(clock := (card.tuning or {}).get(LOCKED_CLOCK), int) and got_by_default(run, card, clock)
    )
    # Two runners with the same model may have begun at different clocks, so the newest run of this host comes first.
    kept = max(itertools.islice(found, _SEARCHED_FOR_THIS_HOST), key=lambda entry: entry[2], default=None)
    if kept and kept[0] != best:
        return kept[0], f"as in the run {kept[1]}, so that its series go on"
    if usual:
        return best, f"the card's default application clock, below its {boost} MHz boost"
    return best, f"{_SUSTAINABLE_SHARE:.0%} of the {boost} MHz boost, as a boost clock drops under load"
