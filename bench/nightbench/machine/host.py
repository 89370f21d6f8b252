"""The machine, as a run records it."""

import platform
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from nightbench.base.cpus import usable_cpus


def cpu_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe_machine() -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "platform": platform.platform(),
        "cpu": cpu_model(),
        "cpu_count": len(usable_cpus()),
        "memory_bytes": psutil.virtual_memory().total,
    }
