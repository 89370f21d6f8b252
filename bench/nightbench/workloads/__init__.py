"""The host's half of each workload. A new one is a file here and a line below."""

from nightbench.workloads.base import Workload
from nightbench.workloads.command import CommandWorkload
from nightbench.workloads.dynamo import DynamoWorkload
from nightbench.workloads.function import FunctionWorkload
from nightbench.workloads.harness import AsvWorkload, PytestBenchmarkWorkload
from nightbench.workloads.kernels import KernelsWorkload
from nightbench.workloads.llama import LlamaWorkload
from nightbench.workloads.llm_perf import LlmPerfWorkload
from nightbench.workloads.micro import MicroWorkload
from nightbench.workloads.serving import ServingWorkload
from nightbench.workloads.torchbench import TorchBenchDynamoWorkload, TorchBenchWorkload

WORKLOADS: dict[str, Workload] = {
    "llama": LlamaWorkload(),
    "micro": MicroWorkload(),
    "llm-perf": LlmPerfWorkload(),
    "dynamo": DynamoWorkload(),
    "torchbench": TorchBenchWorkload(),
    "torchbench-dynamo": TorchBenchDynamoWorkload(),
    "command": CommandWorkload(),
    "function": FunctionWorkload(),
    "serving": ServingWorkload(),
    "kernels": KernelsWorkload(),
    "pytest-benchmark": PytestBenchmarkWorkload(),
    "asv": AsvWorkload(),
}
