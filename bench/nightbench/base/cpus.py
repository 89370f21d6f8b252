"""The CPUs that this process may run on, and what the kernel says of them."""

import os
from contextlib import suppress


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_info(*keys: str) -> str:
    """The first value that /proc/cpuinfo has under one of `keys`. Empty where the system does not say."""
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(keys)), "")
    return ""
