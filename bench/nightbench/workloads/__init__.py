"""The host's half of each workload. A new one is a file here and a line below."""

from nightbench.workloads.base import Workload
from nightbench.workloads.command import CommandWorkload
from nightbench.workloads.llama import LlamaWorkload

WORKLOADS: dict[str, Workload] = {
    "llama": LlamaWorkload(),
    "command": CommandWorkload(),
}
