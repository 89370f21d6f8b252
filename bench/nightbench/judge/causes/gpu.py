"""Causes on a GPU's timeline: other kernels, kernels that take longer, and time in which no kernel runs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from nightbench.judge.causes.kernels import other_facts
from nightbench.judge.causes.parts import EVERY_CALL, Lead, Ledger, Part, duration, short_kernel
from nightbench.model.evidence import Idle, PartKind, Wait
from nightbench.model.verdict import CauseKind
from nightbench.stats.trace_steps import stands_out

_LEAST_PART, _LARGE_PART = 0.001, 0.02  # of the time in which the GPU is busy
_FACTOR_OF_A_LARGE_PART = 0.25  # as a power of the usual one
_COMPUTING, _FEWEST_ALIKE = (CauseKind.OPERATOR, CauseKind.KERNEL), 5  # operators
_LEAST_IDLE = 0.005  # of the step
_MOST_OF_IT, _MORE_LAUNCHES = 0.6, 1.05


def is_beyond_noise(base: Mapping[str, Sequence[float]], head: Mapping[str, Sequence[float]], name: str) -> bool:
    """By the steps of two traces. Our own evidence keeps none, and relies on the verdict."""
    return name not in base or name not in head or stands_out(base[name], head[name])


def _factor(ledger: Ledger, base: float, head: float) -> float:
    less, more = (base, head)[:: ledger.sign]
    if not less:
        return math.inf if more else 1.0
    return more / less


def other_kernels(part: Part, ledger: Ledger) -> Lead:
    """For an operator that launches other kernels than before, or another number of them."""
    base, head, seconds = part.base, part.head, ledger.extra(part)
    old, new = (next(iter(one.kernels_beyond(other)), "") for one, other in ((base, head), (head, base)))
    if not (old or new):
        name = max(part.kernels, key=lambda name: abs(head.launches.get(name, 0) - base.launches.get(name, 0)))
        before, after = (round(sum(use.launches.values()), 1) for use in (base, head))
        what = "copies" if name in part.copies else "kernels"
        text = f"launches {after:g} {what} instead of {before:g}, such as {short_kernel(name)}"
        return part.lead(f"{part.title} {text}, and takes {part.times}", seconds)
    if old and new:
        text = f"runs the kernel {short_kernel(new, old)} instead of {short_kernel(old, new)}"
    else:
        text = f"{'also' if new else 'no longer'} runs {short_kernel(new or old)}"
    lead = part.lead(f"{part.title} {text}, and takes {part.times}", seconds)
    if (new or old) in part.copies:
        return replace(lead, kind=CauseKind.COPY)
    return lead if lead.kind is CauseKind.COMMUNICATION else replace(lead, kind=CauseKind.KERNEL, name=new or old)


def slower_kernels(ledger: Ledger, least_factor: float) -> Iterator[Lead]:
    """Operators that launch the same kernels as before."""
    base, head = ledger.base, ledger.head
    if not (base.idle and head.idle and head.device != "cpu"):
        return
    busy = sum(part.base.seconds for part in ledger.parts if part.kind is PartKind.OPERATOR)

    def has_moved(old: float, new: float) -> bool:
        extra, factor = ledger.sign * (new - old), _factor(ledger, old, new)
        is_large = extra >= _LARGE_PART * busy and factor >= least_factor**_FACTOR_OF_A_LARGE_PART
        return is_large or (extra >= _LEAST_PART * busy and factor >= least_factor)

    yield from _all_alike(ledger, least_factor, _LEAST_PART * busy)
    for part in ledger.claim(lambda part: part.kernels):
        old, new = part.base.kernel_seconds, part.head.kernel_seconds
        kernel = max(part.kernels, key=lambda name: ledger.sign * (new.get(name, 0) - old.get(name, 0)))
        whole, one = (sum(old.values()), sum(new.values())), (old.get(kernel, 0), new.get(kernel, 0))
        is_mostly_one = ledger.sign * (one[1] - one[0]) >= _MOST_OF_IT * ledger.sign * (whole[1] - whole[0]) > 0
        is_longer = has_moved(*whole) or (is_mostly_one and all(one) and has_moved(*one))
        if is_longer and is_beyond_noise(base.kernels_by_step, head.kernels_by_step, part.name):
            text = _longer(part, whole, kernel if is_mostly_one else None, ledger)
            yield part.lead(text, ledger.extra(part), is_fact=abs(whole[1] - whole[0]) >= _LARGE_PART * busy)
        elif has_moved(part.base.seconds, part.head.seconds) and is_beyond_noise(base.by_step, head.by_step, part.name):
            text = f"{part.title} overlaps {'less' if ledger.is_slowdown else 'more'} with other streams"
            yield part.lead(f"{text}, and adds {part.times} to the step", ledger.extra(part))


def _all_alike(ledger: Ledger, least_factor: float, least_seconds: float) -> Iterator[Lead]:
    """One cause where nearly all kernels have moved alike. The largest operator would otherwise take the blame."""

    def factor(part: Part) -> float:
        return _factor(ledger, *(sum(use.kernel_seconds.values()) for use in (part.base, part.head)))

    computing = [part for part in ledger.open if part.kernels and part.cause_kind in _COMPUTING]
    factors = sorted(factor(part) for part in computing if min(part.base.seconds, part.head.seconds) > least_seconds)
    if len(factors) >= _FEWEST_ALIKE and factors[len(factors) // 4] >= least_factor**_FACTOR_OF_A_LARGE_PART:
        usual = factors[len(factors) // 2]
        parts = ledger.claim(lambda part: part in computing and factor(part) < usual * least_factor)
        change = f"{abs(usual**ledger.sign - 1):.0%} {'more' if ledger.is_slowdown else 'less'}"
        text = f"nearly all kernels take {change} time, as at another clock or on a shared card"
        yield Lead(CauseKind.MACHINE, "all kernels", text, ledger.extra(*parts))


def _longer(part: Part, seconds: tuple[float, float], kernel: str | None, ledger: Ledger) -> str:
    times = f"{duration(seconds[1])} instead of {duration(seconds[0])}"
    if part.name in part.kernels:
        text = f"the kernel {part.title} takes {times}"
    else:
        text = f"the {'copies' if part.copies == part.kernels else 'kernels'} of {part.title} take {times}"
        text += ledger.where(part)
        if kernel:
            text += f", {'most of the change ' if part.kernels[1:] else ''}in {short_kernel(kernel)}"
    if facts := kernel and other_facts(ledger.base, ledger.head, kernel):
        text += f", which has {facts}"
    if (hidden := seconds[1] - part.head.seconds) > 0.1 * seconds[1]:
        text += f"; other streams overlap {duration(hidden)} of that"
    return text


def idle_time(ledger: Ledger, least_factor: float) -> Iterator[Lead]:
    """New waits and more launches each account for what they can have cost. The rest is the GPU's lack of work."""
    if not ((old := ledger.base.idle) and (new := ledger.head.idle)):
        return
    step = old.seconds + sum(part.base.seconds for part in ledger.parts)
    left = max(0.0, ledger.sign * (new.seconds - old.seconds))
    for lead in _waits(old, new, ledger, left):
        left -= lead.seconds or 0
        yield lead
    if _factor(ledger, old.seconds, new.seconds) < least_factor:
        return
    if ledger.head.by_step and not stands_out(old.by_step, new.by_step):
        return
    if more := _launches(ledger, left):
        left -= more.seconds or 0
        yield more
    if left >= _LEAST_IDLE * step:
        yield _starved(old, new, ledger, left)


def _waits(old: Idle, new: Idle, ledger: Ledger, idle: float) -> Iterator[Lead]:
    """The host loses its lead in a wait, and the GPU may pay for that long after."""
    fewer, more = (old, new)[:: ledger.sign]
    known = {(wait.name, wait.within): wait for wait in fewer.waits}
    pairs = [(known.get((w.name, w.within), Wait(name=w.name, within=w.within)), w) for w in more.waits]
    for before, after in sorted(pairs, key=lambda pair: pair[0].seconds - pair[1].seconds):
        is_more = after.count > before.count and len(old.by_step) == len(new.by_step)
        if is_more or not before.count or after.count - before.count >= EVERY_CALL:
            seconds = min(idle, max(0.0, after.seconds - before.seconds, after.idle - before.idle))
            idle -= seconds
            base, head = (before, after)[:: ledger.sign]
            place = f"{after.name} inside {after.within}" if after.within else after.name
            text = f"the host waits for the GPU in {place}, {_often(head)} instead of {_often(base)}"
            yield Lead(CauseKind.WAIT, after.name, text, seconds, is_fact=True)


def _often(wait: Wait) -> str:
    count = "once" if wait.count == 1 else f"{wait.count:.3g} times"
    return f"{count} a step for {duration(wait.seconds)}" if wait.count else "never"


def _launches(ledger: Ledger, idle: float) -> Lead | None:
    fewer, more = (sum(sum(row.launches) for row in side.operators or ()) for side in (ledger.faster, ledger.slower))
    if not (idle and ledger.slower.idle and more >= max(fewer * _MORE_LAUNCHES, fewer + EVERY_CALL)):
        return None

    def gain(part: Part) -> float:
        return ledger.sign * (sum(part.head.launches.values()) - sum(part.base.launches.values()))

    part, (base, head) = max(ledger.parts, key=gain), (fewer, more)[:: ledger.sign]
    text = f"the host launches {head:,.0f} kernels and copies instead of {base:,.0f} while the GPU waits"
    text += f", and {part.title} alone {gain(part):,.0f} {'more' if ledger.is_slowdown else 'fewer'}"
    return part.lead(text, min(idle, ledger.slower.idle.seconds * (1 - fewer / more)))


def _starved(old: Idle, new: Idle, ledger: Ledger, seconds: float) -> Lead:
    extra, times = abs(new.seconds - old.seconds), f"{duration(new.seconds)} instead of {duration(old.seconds)}"
    less, more = (old, new)[:: ledger.sign]
    places = [name for name, time in more.inside.items() if time - less.inside.get(name, 0) >= _MOST_OF_IT * extra]
    innermost = min(reversed(places), key=more.inside.__getitem__, default="")
    outermost = max(places, key=more.inside.__getitem__, default="")
    place = innermost if outermost == innermost else f"{innermost}, under {outermost}"
    if ledger.head.device == "cpu":
        text = f"the time outside any operator is {times}"
        text += f", and most of the change is in {place}" if place else ""
        return Lead(CauseKind.PYTHON, innermost or "outside any operator", text, seconds)
    text = f"the GPU sits idle for {times}"
    if more.queued - less.queued >= _MOST_OF_IT * extra:
        text += ", although its next kernel has been launched. It may wait for another stream, card or process"
    else:
        text += ", waiting for the host" + (f"; most of the change is in {place}" if place else "")
    return Lead(CauseKind.IDLE, "idle GPU", text, seconds)
