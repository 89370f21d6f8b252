"""Gathers what the machine did during one case."""

from collections.abc import Mapping, Sequence
from typing import Any

from nightbench.machine.load import LoadWatch
from nightbench.machine.sampling import GpuSampler


class MachineWatch:
    def __init__(self, samplers: Sequence[GpuSampler], load: LoadWatch, on_first_gpu: bool) -> None:
        self._samplers, self._load = samplers, load
        self.on_first_gpu = on_first_gpu  # of those that the driver lists to the case

    def sample(self) -> None:
        for sampler in self._samplers:
            sampler.sample()

    def finish(self, details: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the telemetry and the flags. `details` are what the case says of itself."""
        cpu, busy = self._load.finish()
        if not self._samplers:
            return {"cpu": cpu}, busy
        finished = [sampler.finish(details.get("timed") or ()) for sampler in self._samplers]
        flags = {name: reason for _, found in finished for name, reason in found.items()}
        # A busy host slows a GPU case only if the GPU has to wait for it.
        flags |= busy if details.get("host_bound") else {}
        return {"cpu": cpu, "gpus": [telemetry for telemetry, _ in finished]}, flags


def clock_of(telemetry: Mapping[str, Any]) -> float | None:
    """The SM clock while the case was timed. Of several cards, the slowest counts."""
    return min(filter(None, (card.get("timed_sm_mhz") for card in telemetry.get("gpus", ()))), default=None)
