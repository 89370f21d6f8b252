"""The machine, as a run records it."""

import platform
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from nightbench.base.cpus import usable_cpus
from nightbench.model.driver import UNTUNED, Driver, Gpu
from nightbench.model.run import GpuRecord, MachineRecord


def cpu_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe_machine(gpus: Sequence[Gpu], driver: Driver) -> MachineRecord:
    cards = {gpu.uuid: gpu for gpu in gpus}  # two MIG instances of a card are one card
    return MachineRecord(
        host=socket.gethostname(),
        platform=platform.platform(),
        cpu=cpu_model(),
        cpu_count=len(usable_cpus()),
        memory_bytes=psutil.virtual_memory().total,
        gpus=[GpuRecord.model_validate(gpu, from_attributes=True) for gpu in cards.values()],
        driver=driver.inventory().driver if gpus else None,
        clock_policy=UNTUNED,
    )
