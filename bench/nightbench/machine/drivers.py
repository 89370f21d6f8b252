"""The driver in use. NVIDIA's is the only one so far."""

from nightbench.machine.driver import Driver
from nightbench.machine.nvidia import Nvidia

driver: Driver = Nvidia()
