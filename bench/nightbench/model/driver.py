"""All that nightbench asks of a GPU's driver. A reading that a card lacks is None, never zero."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nightbench.base.errors import GpuFailure

# The settings. Clocks are in MHz, application clocks are [memory, SM], and the power limit is in milliwatts.
PERSISTENCE, POWER_LIMIT = "persistence mode", "power limit"
APP_CLOCKS, LOCKED_CLOCK = "application clocks", "locked clock"
Value = int | list[int]
# The one slowdown that a healthy card shows.
POWER_CAP = "power cap"
UNTUNED = "untuned"  # the clock policy of a run that set nothing

RunSudo = Callable[[Sequence[str]], tuple[int, str]]  # gives the exit code and the output


class Refused(GpuFailure):
    """The change was turned down, so nothing changed."""


class NotAvailable(Refused):
    """This card or driver has no such setting."""


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str  # as the runtime knows the card
    name: str
    memory_bytes: int | None
    capability: tuple[int, int] | None = None  # NVIDIA's compute capability
    is_partitioned: bool = False  # it is in MIG mode
    instance: str | None = None  # the UUID of the partition that a run uses, which has its own memory and processes

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"


@dataclass(frozen=True)
class Inventory:
    gpus: list[Gpu] = field(default_factory=list)
    driver: str | None = None
    cuda_major: int | None = None
    why_none: str = "NVML shows no GPU"


@dataclass(frozen=True)
class Limits:
    steps: dict[int, list[int]]  # the SM clocks that go with each memory clock
    boost_mhz: int | None
    default_mhz: int | None
    milliwatts: Sequence[int] | None  # the lowest and the highest power limit


@dataclass
class Tuning:
    """What is set on one card, or is to be."""

    settings: dict[str, Value] = field(default_factory=dict)
    clock_is_default: bool = False  # no one asked for this clock
    user: str | None = None  # who left it so with `tune-gpu`
    ends_with_chain: bool = False
    reasons: list[str] = field(default_factory=list)

    @property
    def sm_mhz(self) -> int | None:
        value = self.settings.get(LOCKED_CLOCK) or self.settings.get(APP_CLOCKS)
        return value[1] if isinstance(value, list) else value

    def __str__(self) -> str:
        """The clock policy is made of this, and is part of a series' key. So the wording must stay."""
        texts = []
        for name in (POWER_LIMIT, APP_CLOCKS, LOCKED_CLOCK):
            if isinstance(value := self.settings.get(name), list):
                texts.append(f"{name} {value[0]},{value[1]} MHz")
            elif value:
                texts.append(f"{name} {value / 1000:g} W" if name == POWER_LIMIT else f"{name} {value} MHz")
        return ", ".join(texts)


@dataclass(frozen=True)
class Sensors:
    sm_mhz: int | None = None
    memory_mhz: int | None = None
    temperature_c: int | None = None
    power_w: float | None = None
    reasons: int | None = None  # the driver's own bits, which are only stored
    slowdowns: tuple[str, ...] = ()
    braked: bool = False  # the hardware skips cycles, whatever the clock reads
    idle: bool = False
    lost: bool = False


@dataclass(frozen=True)
class Process:
    pid: int  # may repeat, and may belong to another pid namespace
    memory_bytes: int | None


@dataclass(frozen=True)
class Usage:
    processes: list[Process]  # those that compute
    percent: int | None
    memory_bytes: int | None
    idle_bytes: int  # the most of `memory_bytes` that an unused card shows
    desktop_bytes: int


class Driver:
    """A machine without GPUs. A vendor's driver overrides what it can answer."""

    def inventory(self) -> Inventory:
        return Inventory()

    def variables(self, names: Sequence[str]) -> dict[str, str]:
        """What shows a process only these cards, each named by its UUID or its index."""
        return {}

    def card_of(self, partition: str) -> str | None:
        return None

    def limits(self, uuid: str) -> Limits:
        return Limits({}, None, None, None)

    def sensors(self, uuid: str) -> Sensors:
        return Sensors()

    def usage(self, uuid: str) -> Usage:
        """Of a card or a partition."""
        return Usage([], None, None, 0, 0)

    def errors(self) -> dict[str, str]:
        """Why readings were None so far, by the driver's call."""
        return {}

    def read(self, uuid: str, setting: str) -> Value:
        """The locked clock is never read."""
        raise NotAvailable("the driver has no such setting")

    def change(self, uuid: str, setting: str, value: Value | None, run: RunSudo) -> None:
        """Raises Refused if nothing changed. A locked clock of None unlocks."""
        raise NotAvailable("the driver has no such setting")
