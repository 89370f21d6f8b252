"""Which GPUs a task uses. Cases are then given their UUIDs, so the tuned card is the measured card."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nightbench.base.console import Console
from nightbench.base.errors import BadInput, GpuFailure
from nightbench.guard.runtime import Runtime
from nightbench.machine import locks
from nightbench.machine.drivers import driver
from nightbench.machine.leftovers import finish_leftovers
from nightbench.machine.other_processes import SETTLE_SECONDS, Company, Patience, busy_text
from nightbench.model.driver import Gpu
from nightbench.specs.settings import Settings

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Selection:
    gpus: list[Gpu] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # for CUDA: a GPU's UUID, or a MIG instance's
    why_none: str = ""
    is_hidden: bool = False  # there are cards, but not for this run
    # Where no card was named: the others of the same model, any of which may take the place of one of `gpus`.
    spares: list[Gpu] = field(default_factory=list)
    # A command may measure a server that holds memory on a card, so that is no reason to go to another.
    may_be_a_client: bool = False

    @staticmethod
    def of(gpus: Sequence[Gpu]) -> "Selection":
        return Selection(list(gpus), [gpu.uuid for gpu in gpus])

    @staticmethod
    def union(parts: Sequence["Selection"]) -> "Selection":
        gpus = list(dict.fromkeys(gpu for part in parts for gpu in part.gpus))
        names = list(dict.fromkeys(name for part in parts for name in part.names))
        return Selection(gpus, names) if gpus or not parts else parts[-1]

    def within(self, gpus: Sequence[Gpu]) -> "Selection":
        """Settles on these cards, as far as it may."""
        if not self.spares:
            return self
        own = sorted((*self.gpus, *self.spares), key=lambda gpu: gpu not in gpus)
        return Selection.of(own[: len(self.gpus)])

    @property
    def reachable(self) -> list[str]:
        """The names of all cards that a case may be given."""
        return [*self.names, *(gpu.uuid for gpu in self.spares)]

    @property
    def has_mig(self) -> bool:
        return any(name.startswith("MIG-") for name in self.names)

    @property
    def capability(self) -> tuple[int, int] | None:
        """Of the first card, which is the one that our workloads use."""
        return self.gpus[0].capability if self.gpus else None

    def instance_of(self, gpu: Gpu) -> str | None:
        return next((name for name in self.names if name.startswith("MIG-") and driver.card_of(name) == gpu.uuid), None)

    def variables(self) -> dict[str, str]:
        return driver.variables(self.names) if self.names else {}


def _find(name: str, gpus: list[Gpu]) -> tuple[Gpu, str] | None:
    if name.startswith("MIG-"):
        parent = driver.card_of(name)
        return next(((gpu, name) for gpu in gpus if gpu.uuid == parent), None)
    if name.isdecimal():
        found = [gpu for gpu in gpus if gpu.index == int(name)]
    else:
        found = [gpu for gpu in gpus if name.startswith("GPU-") and gpu.uuid.startswith(name)]
    return (found[0], found[0].uuid) if len(found) == 1 else None


def _visible(gpus: list[Gpu], console: Console) -> list[tuple[Gpu, str]]:
    variable = os.environ.get(VISIBLE)
    if variable is None:
        return [(gpu, gpu.uuid) for gpu in gpus]
    visible: list[tuple[Gpu, str]] = []
    names = [name.strip() for name in variable.split(",")]
    for name in names:
        # CUDA stops at the first entry that names no device.
        if (found := _find(name, gpus)) is None:
            break
        visible.append(found)
    mixed_models = len({gpu.name for gpu in gpus}) > 1
    if mixed_models and any(map(str.isdecimal, names)) and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        console.warn("the indexes in CUDA_VISIBLE_DEVICES were read in nvidia-smi's order; UUIDs leave no doubt")
    return visible


def select_gpus(settings: Settings, console: Console, all_visible: bool, count: int = 1) -> Selection:
    """`--gpus`, else the Nth visible one for `--device cuda:N`, else all visible ones or any `count` like the first."""
    if settings.device == "cpu":
        return Selection(why_none="the device is cpu")
    inventory = driver.inventory()
    if not inventory.gpus:
        if settings.gpus:
            raise GpuFailure(f"--gpus {','.join(settings.gpus)}: {inventory.why_none}")
        return Selection(why_none=inventory.why_none)
    chosen = _visible(inventory.gpus, console)
    if settings.gpus and settings.gpus != ["all"]:
        chosen = [_named(name, inventory.gpus) for name in settings.gpus]
    if index := settings.device.partition(":")[2]:
        if int(index) >= len(chosen):
            raise GpuFailure(f"--device {settings.device}: only {len(chosen)} GPUs are visible")
        chosen = [chosen[int(index)]]
    elif chosen and not (all_visible or settings.gpus):
        return _any_of(chosen, count)
    return _selection(chosen, f"{VISIBLE}={os.environ.get(VISIBLE)!r} hides every GPU")


def _selection(chosen: list[tuple[Gpu, str]], why_hidden: str) -> Selection:
    if not chosen:
        return Selection(why_none=why_hidden, is_hidden=True)
    return Selection.union([Selection([gpu], [name]) for gpu, name in chosen])


def _any_of(visible: list[tuple[Gpu, str]], count: int) -> Selection:
    first = visible[0][0]
    if driver.is_partitioned(first.uuid):
        return _selection(visible[:1], "")
    alike = [
        *dict.fromkeys(gpu for gpu, _ in visible if gpu.name == first.name and not driver.is_partitioned(gpu.uuid))
    ]
    return Selection(alike[:count], [gpu.uuid for gpu in alike[:count]], spares=alike[count:])


def named_in(variable: str, where: str) -> Selection:
    """The cards in a file's CUDA_VISIBLE_DEVICES. Empty, or -1, is the usual way to hide them all."""
    gpus = driver.inventory().gpus
    names = [] if variable.strip() in ("", "-1") else [name.strip() for name in variable.split(",")]
    return _selection([_named(name, gpus, f"{where} {VISIBLE}") for name in names], f"{where} hides every GPU")


def _named(name: str, gpus: list[Gpu], where: str = "--gpus") -> tuple[Gpu, str]:
    if found := _find(name, gpus):
        return found
    kind = GpuFailure if name.isdecimal() or name.startswith(("GPU-", "MIG-")) else BadInput
    choices = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in gpus)
    raise kind(
        f"{where}: there is no GPU '{name}'. Give {'`all`, or ' * (where == '--gpus')}indexes or UUIDs from: {choices}"
    )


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
