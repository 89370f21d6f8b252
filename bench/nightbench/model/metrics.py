"""The metrics that nightbench itself gives a meaning."""

from collections.abc import Sequence

from nightbench.model.verdict import any_matches

OUTPUT = "output"
EXACT = "exact"  # the basis of a metric that has no noise
PEAK_MEMORY, HELD_MEMORY, MEMORY_GROWTH = OF_MEMORY = "peak memory", "held memory", "memory growth"
COMPILE_TIME, CACHED_COMPILE_TIME, TRACING_TIME = OF_COMPILING = "compile time", "compile time (cached)", "tracing time"
OF_KERNELS = {"registers": "", "spills": "B", "shared memory": "B", "instructions": ""}  # each with its unit
OF_SERVERS = START_UP, SERVER_MEMORY, SERVER_GPU_MEMORY = "server start-up", "server memory", "server GPU memory"
THROUGHPUT, FIRST_TOKEN, PER_TOKEN = "throughput", "time to first token", "time per token"
REQUEST_LATENCY, FAILED_REQUESTS = "request latency", "failed requests"
_FAMILIES = {name: family[0] for family in (OF_MEMORY, OF_COMPILING) for name in family}


def comes_and_goes(metric: str) -> bool:
    """A case has these as its cache and its compiler decide."""
    return metric in OF_COMPILING


def is_chosen(metric: str, globs: Sequence[str]) -> bool:
    """`peak memory` and `compile time` also stand for their relatives. No globs choose all."""
    return not globs or any_matches([metric, _FAMILIES.get(metric, metric)], globs)


def with_relatives(globs: Sequence[str]) -> list[str]:
    return [*globs, *(name for name in _FAMILIES if globs and is_chosen(name, globs))]
