"""What has changed in a kernel's code."""

from nightbench.judge.causes.parts import differing
from nightbench.model.evidence import Evidence, Kernel
from nightbench.model.metrics import OF_KERNELS


def _kernel(evidence: Evidence, name: str) -> Kernel | None:
    return next((kernel for kernel in evidence.kernels if kernel.name == name), None)


def _fact(metric: str, old: int, new: int) -> str:
    unit = f"{OF_KERNELS[metric]} of " if OF_KERNELS.get(metric) else ""
    return f"{new:,} {unit}{metric} instead of {old:,}"


def other_facts(base: Evidence, head: Evidence, name: str) -> str:
    """As in `128 registers instead of 96`."""
    if not ((old := _kernel(base, name)) and (new := _kernel(head, name))):
        return ""
    return ", and ".join(_fact(metric, *both) for metric, both in differing(old.facts, new.facts).items())
