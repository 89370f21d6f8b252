"""The cores and the NUMA node that a suite pins its cases to, and taking those cores for one run alone."""

import re
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path

from nightbench.base.cpus import usable_cpus
from nightbench.base.errors import BadInput
from nightbench.guard.command import Pinning
from nightbench.guard.processes import SET_MEMPOLICY
from nightbench.guard.runtime import Runtime
from nightbench.machine.selection import holding

NODES = Path("/sys/devices/system/node")


def parse_cpus(text: str) -> list[int]:
    """Parse a list of cores as `taskset -c` takes it: `0-3,8`, or `0-15:2` for every second."""
    cpus: set[int] = set()
    for part in re.split(r"\s*,\s*|\s+", re.sub(r"\s*([-:])\s*", r"\1", text.strip())):
        found = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4})(?::([1-9][0-9]{0,3}))?)?", part)
        if not (found and (span := range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)))):
            raise ValueError(f'expected cores such as "0-3,8", not {text!r}')
        cpus.update(span)
    return sorted(cpus)


def spell_cpus(cpus: Collection[int]) -> str:
    firsts, lasts = ([cpu for cpu in sorted(cpus) if cpu + step not in cpus] for step in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def pinning_for(cpus: str | None, numa_node: int | None, where: object) -> Pinning:
    """Check a suite's `cpus` and `numa_node`. A node alone means those of its cores that we may use."""
    if cpus is None and numa_node is None:
        return Pinning()
    if not NODES.parent.is_dir():
        raise BadInput(f"{where}: 'cpus' and 'numa_node' need Linux")
    usable = set(usable_cpus())
    chosen = set(parse_cpus(cpus)) if cpus else usable
    if lacking := chosen - usable:
        raise BadInput(f"{where}: 'cpus' names {spell_cpus(lacking)}, and this run may only use {spell_cpus(usable)}")
    if numa_node is not None:
        if not (SET_MEMPOLICY and (listing := NODES / f"node{numa_node}" / "cpulist").is_file()):
            nodes = ", ".join(sorted(path.name.removeprefix("node") for path in NODES.glob("node[0-9]*")))
            raise BadInput(f"{where}: there is no NUMA node {numa_node}. This machine has: {nodes or 'none'}")
        of_node = listing.read_text().strip()  # empty for one that only has memory
        if not (cpus or (chosen := usable.intersection(parse_cpus(of_node) if of_node else ()))):
            raise BadInput(f"{where}: this run may use no core of NUMA node {numa_node}. Name some in 'cpus'")
    return Pinning(tuple(sorted(chosen)), numa_node)


def exclusive_cores(cpus: Collection[int], runtime: Runtime) -> AbstractContextManager[None]:
    names = {f"core {cpu}": f"core-{cpu}" for cpu in sorted(cpus)}
    return holding(names, runtime, "name other `cpus` in the suite")
