"""The CPUs that this process may run on."""

import os
from contextlib import suppress


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def instruction_sets() -> list[str]:
    """What code that was compiled for this very CPU may use. Empty where the system does not say."""
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        return next((line.partition(":")[2].split() for line in lines if line.startswith(("flags", "Features"))), [])
    return []
