"""Takes GPUs for this process alone. A run that named none takes the first free ones of its model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from nightbench.guard.runtime import Runtime
from nightbench.machine import locks
from nightbench.machine.leftovers import finish_leftovers
from nightbench.machine.other_processes import SETTLE_SECONDS, Company, busy_text
from nightbench.machine.selection import Selection
from nightbench.machine.waiting import Patience
from nightbench.model.driver import Gpu


@contextmanager
def exclusive(selection: Selection, runtime: Runtime, wait_for_work: bool = True) -> Iterator[Selection]:
    """Yields the cards that it took: locked, rid of what a dead run left, and with no one else computing on them."""
    patience = Patience(runtime)
    with ExitStack() as held:
        if selection.spares:
            selection = Selection.of(_take_any(selection, runtime, patience, held))
        gpus = [] if selection.has_mig else selection.gpus
        held.enter_context(locks.holding(gpus, runtime, patience))
        if uuids := {gpu.uuid for gpu in gpus}:
            outcome = finish_leftovers(
                runtime.guard, runtime.settings.state_dir, wanted=lambda e: e.data.get("uuid") in uuids
            )
            # A later replay of those entries would undo this run's own tuning, or restore the wrong values.
            outcome.raise_if_incomplete()
        for gpu in gpus if wait_for_work else ():
            while _is_worked_on(gpu):
                patience.wait(busy_text(gpu), SETTLE_SECONDS)
        yield selection


def _is_worked_on(gpu: Gpu) -> bool:
    sign = Company(gpu).between_cases()
    return bool(sign and sign.computes)


def _take_any(selection: Selection, runtime: Runtime, patience: Patience, held: ExitStack) -> list[Gpu]:
    """All or none, so that two runs cannot each wait for the other."""
    while True:
        taken: dict[Gpu, locks.GpuLock] = {}
        obstacles, grace = [], 0.0
        with ExitStack() as attempt:
            for gpu in _in_order_of_preference(selection, runtime.settings.lock_dir):
                lock = locks.GpuLock(runtime.settings.lock_dir, gpu.uuid)
                with ExitStack() as this_card:
                    this_card.callback(lock.release)
                    if not lock.try_acquire():
                        obstacles.append(lock.obstacle(gpu))
                    elif _is_worked_on(gpu):
                        obstacles.append(busy_text(gpu))
                        grace = SETTLE_SECONDS
                    else:
                        taken[gpu] = lock
                        attempt.push(this_card.pop_all())
                if len(taken) == len(selection.gpus):
                    for lock in taken.values():
                        runtime.guard.hold(lock.descriptor)
                    held.push(attempt.pop_all())
                    return list(taken)
        patience.wait("; ".join(sorted(obstacles)), grace)


def _in_order_of_preference(selection: Selection, lock_dir: Path) -> list[Gpu]:
    cards = [*selection.gpus, *selection.spares]
    # Other clocks are another series. So a chain stays on the cards that it tuned, and no run moves to a card that
    # `tune-gpu` left otherwise than the first.
    tuned_here = [gpu for gpu in cards if locks.is_held_here(lock_dir, gpu.uuid)]
    alike = [gpu for gpu in cards if _lasting_tuning(gpu, lock_dir) == _lasting_tuning(cards[0], lock_dir)]
    cards = next(choice for choice in (tuned_here, alike, cards) if len(choice) >= len(selection.gpus))
    if selection.may_be_a_client:
        return sorted(cards, key=lambda gpu: not Company(gpu).has_ours())
    return sorted(cards, key=lambda gpu: Company(gpu).between_cases() is not None)


def _lasting_tuning(gpu: Gpu, lock_dir: Path) -> dict[str, Any] | None:
    note = locks.standing_tuning(lock_dir, gpu.uuid)
    return note["settings"] if note and not note.get("ends_with_chain") else None
