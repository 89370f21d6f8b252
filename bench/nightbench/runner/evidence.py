"""Gathers what the machine did during one case."""

from collections.abc import Mapping
from typing import Any

import psutil

from nightbench.gpu.sampling import GpuSampler
from nightbench.gpu.selection import Selection
from nightbench.runner.load import LoadWatch


class Evidence:
    def __init__(
        self, selection: Selection, locked_clocks: Mapping[str, int | None], guardian_pid: int, in_container: bool
    ) -> None:
        self._guardian_pid, self._in_container = guardian_pid, in_container
        self._samplers = [
            GpuSampler(gpu, self._is_ours, selection.instance_of(gpu), locked_clocks.get(gpu.uuid))
            for gpu in selection.gpus
        ]
        self._load = LoadWatch()
        self.case_cpu_seconds = 0.0

    def _is_ours(self, pid: int) -> bool | None:
        if self._in_container:
            return None
        try:
            return self._guardian_pid in (parent.pid for parent in psutil.Process(pid).parents())
        except psutil.Error:
            return None  # already gone, or NVML speaks of another pid namespace

    def sample(self) -> None:
        for sampler in self._samplers:
            sampler.sample()

    def finish(self) -> tuple[dict[str, Any], dict[str, str]]:
        cpu, busy = self._load.finish(None if self._in_container else self.case_cpu_seconds)
        if not self._samplers:
            return {"cpu": cpu}, busy
        finished = [sampler.finish() for sampler in self._samplers]
        flags = {name: reason for _, found in finished for name, reason in found.items()}
        return {"cpu": cpu, "gpus": [telemetry for telemetry, _ in finished]}, flags
