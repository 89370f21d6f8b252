"""The driver in use. NVIDIA's is the only one so far."""

from nightbench.machine.nvml import Nvidia
from nightbench.model.driver import Driver

driver: Driver = Nvidia()
