"""Chooses a task's GPUs, and takes them for it alone. Cases get their UUIDs, so the tuned card is the measured card."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import takewhile

from nightbench.base.errors import BadInput, GpuFailure
from nightbench.guard.journal import boot_id
from nightbench.guard.runtime import Runtime
from nightbench.machine import locks
from nightbench.machine.leftovers import finish_leftovers
from nightbench.machine.other_processes import BUSY, Neighbours, Patience
from nightbench.model.driver import Driver, Gpu

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Selection:
    gpus: list[Gpu] = field(default_factory=list)
    why_none: str = field(default="", compare=False)
    is_hidden: bool = field(default=False, compare=False)  # if it has none: there are cards, but not for this run
    # Where no card was named: the others of the same model, any of which may take the place of one of `gpus`.
    spares: list[Gpu] = field(default_factory=list)
    # A command may measure a server that holds memory on a card, so that is no reason to go to another.
    may_be_a_client: bool = False

    @staticmethod
    def union(parts: Sequence["Selection"]) -> "Selection":
        gpus = list(dict.fromkeys(gpu for part in parts for gpu in part.gpus))
        return Selection(gpus) if gpus or not parts else parts[-1]

    def within(self, gpus: Sequence[Gpu]) -> "Selection":
        """The same number of cards without spares, preferring those that are among `gpus`."""
        own = sorted((*self.gpus, *self.spares), key=lambda gpu: gpu not in gpus)
        return Selection(own[: len(self.gpus)]) if self.spares else self

    @property
    def names(self) -> list[str]:
        """The UUIDs by which CUDA knows the cards or MIG instances."""
        return [gpu.instance or gpu.uuid for gpu in self.gpus]

    @property
    def has_mig(self) -> bool:
        return any(gpu.instance for gpu in self.gpus)

    def variables(self, driver: Driver) -> dict[str, str]:
        return driver.variables(self.names) if self.gpus else {}


def _find(name: str, driver: Driver) -> Gpu | None:
    gpus = driver.inventory().gpus
    if name.startswith("MIG-"):
        found = [replace(gpu, instance=name, is_partitioned=True) for gpu in gpus if gpu.uuid == driver.card_of(name)]
    elif name.isdecimal():
        found = [gpu for gpu in gpus if gpu.index == int(name)]
    else:
        found = [gpu for gpu in gpus if name.startswith("GPU-") and gpu.uuid.startswith(name)]
    return found[0] if len(found) == 1 else None


def _named(names: Sequence[str], driver: Driver, where: str, also: str = "") -> Iterator[Gpu]:
    for name in names:
        if not (found := _find(name, driver)):
            kind = GpuFailure if name.isdecimal() or name.startswith(("GPU-", "MIG-")) else BadInput
            choices = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in driver.inventory().gpus)
            raise kind(f"{where}: there is no GPU '{name}'. Give {also}indexes or UUIDs from: {choices}")
        yield found


def named_in(variable: str, where: str, driver: Driver) -> Selection:
    """The cards in a file's CUDA_VISIBLE_DEVICES. Empty, or -1, is the usual way to hide them all."""
    names = [] if variable.strip() in ("", "-1") else [name.strip() for name in variable.split(",")]
    gpus = dict.fromkeys(_named(names, driver, f"{where} {VISIBLE}"))
    return Selection(list(gpus), f"{where} hides every GPU", is_hidden=True)


def _visible(runtime: Runtime) -> list[Gpu]:
    gpus = runtime.driver.inventory().gpus
    if VISIBLE not in os.environ:
        return gpus
    names = [name.strip() for name in os.environ[VISIBLE].split(",")]
    mixed_models = len({gpu.name for gpu in gpus}) > 1
    if mixed_models and any(map(str.isdecimal, names)) and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        runtime.console.warn(f"the indexes in {VISIBLE} were read in nvidia-smi's order; UUIDs leave no doubt")
    # CUDA stops at the first entry that names no device.
    return list(filter(None, takewhile(bool, (_find(name, runtime.driver) for name in names))))


def select_gpus(runtime: Runtime, count: int | None = None) -> Selection:
    """`--gpus`, else the Nth visible one for `--device cuda:N`, else all visible ones or any `count` like the first."""
    settings = runtime.settings
    if settings.device == "cpu":
        return Selection(why_none="the device is cpu")
    if not (inventory := runtime.driver.inventory()).gpus:
        if settings.gpus:
            raise GpuFailure(f"--gpus {','.join(settings.gpus)}: {inventory.why_none}")
        return Selection(why_none=inventory.why_none)
    is_named = settings.gpus not in ([], ["all"])
    named = _named(settings.gpus, runtime.driver, "--gpus", "`all`, or ") if is_named else _visible(runtime)
    chosen = list(dict.fromkeys(named))
    if index := settings.device.partition(":")[2]:
        if int(index) >= len(chosen):
            raise GpuFailure(f"--device {settings.device}: only {len(chosen)} GPUs are visible")
        return Selection([chosen[int(index)]])
    if not chosen:
        return Selection(why_none=f"{VISIBLE}={os.environ[VISIBLE]!r} hides every GPU", is_hidden=True)
    if count is None or settings.gpus:
        return Selection(chosen)
    if chosen[0].is_partitioned:
        return Selection(chosen[:1])
    alike = [gpu for gpu in chosen if gpu.name == chosen[0].name and not gpu.is_partitioned]
    return Selection(alike[:count], spares=alike[count:])


@contextmanager
def exclusive(selection: Selection, runtime: Runtime, wait_for_work: bool = True) -> Iterator[Selection]:
    """Yields the cards that it took: locked, rid of what a dead run left, and with no one else computing on them.

    It takes all or none, so that two runs cannot each wait for the other. A MIG instance is not locked.
    """
    if selection.has_mig or not selection.gpus:
        yield selection
        return
    with ExitStack() as held:
        taken = _take(selection, runtime, wait_for_work, held)
        uuids = {gpu.uuid for gpu in taken}
        outcome = finish_leftovers(runtime.guard, runtime.settings.state_dir, lambda e: e.data.get("uuid") in uuids)
        # A later replay of those entries would undo this run's own tuning, or restore the wrong values.
        outcome.raise_if_incomplete()
        yield Selection(taken)


@contextmanager
def holding(names: Mapping[str, str], runtime: Runtime, way_out: str) -> Iterator[None]:
    """Takes what no driver knows, such as cores: all or none. `names` gives each one's lock, by its title."""
    patience = Patience(runtime, way_out)
    files = {title: f"{name}-{boot_id()}" for title, name in names.items()}  # machines may share the folder
    with ExitStack() as held:
        while True:
            tried = {title: locks.DeviceLock(runtime.settings.lock_dir, file, held) for title, file in files.items()}
            obstacles = [f"{title} is in use by {lock.holder}" for title, lock in tried.items() if lock.holder]
            if not obstacles:
                break
            held.close()
            patience.wait(obstacles[0], may_be_settling=False)
        yield


def _take(selection: Selection, runtime: Runtime, wait_for_work: bool, held: ExitStack) -> list[Gpu]:
    patience = Patience(runtime)
    while True:
        taken, obstacles = {}, {}
        for gpu in _in_order_of_preference(selection, runtime):
            lock = locks.DeviceLock(runtime.settings.lock_dir, gpu.uuid, held)
            if lock.holder:
                obstacles[gpu] = f"is in use by {lock.holder}"
            elif wait_for_work and (other := Neighbours(gpu, runtime.driver).between_cases()) and other.computes:
                obstacles[gpu] = BUSY
                lock.release()
            else:
                taken[gpu] = lock.descriptor
            if len(taken) == len(selection.gpus):
                for descriptor in taken.values():
                    runtime.guard.hold(descriptor)
                return list(taken)
        held.close()
        text = "; ".join(sorted(f"{gpu} {obstacle}" for gpu, obstacle in obstacles.items()))
        patience.wait(text, may_be_settling=BUSY in obstacles.values())


def _in_order_of_preference(selection: Selection, runtime: Runtime) -> list[Gpu]:
    cards, lock_dir = [*selection.gpus, *selection.spares], runtime.settings.lock_dir
    if not selection.spares:
        return cards
    # Other clocks are another series. So a chain stays on the cards that it tuned, and no run moves to a card that
    # `tune-gpu` left otherwise than the first.
    notes = {gpu: locks.standing_tuning(lock_dir, gpu.uuid) for gpu in cards}
    lasting = {gpu: note.settings for gpu, note in notes.items() if note and not note.ends_with_chain}
    tuned_here = [gpu for gpu in cards if locks.is_held_here(lock_dir, gpu.uuid)]
    alike = [gpu for gpu in cards if lasting.get(gpu) == lasting.get(cards[0])]
    cards = next(choice for choice in (tuned_here, alike, cards) if len(choice) >= len(selection.gpus))
    if selection.may_be_a_client:
        return sorted(cards, key=lambda gpu: not Neighbours(gpu, runtime.driver).has_ours())
    return sorted(cards, key=lambda gpu: Neighbours(gpu, runtime.driver).between_cases() is not None)
