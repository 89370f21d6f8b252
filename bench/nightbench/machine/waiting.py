"""Waits for a GPU, for as long as --gpu-wait allows."""

import time

from nightbench.base.errors import GpuFailure
from nightbench.guard.runtime import Runtime

POLL_SECONDS = 0.1


class Patience:
    def __init__(self, runtime: Runtime) -> None:
        self._console, self._seconds = runtime.console, runtime.settings.gpu_wait
        self._start = time.monotonic()
        self._announced: set[str] = set()

    def wait(self, obstacle: str, grace_seconds: float = 0) -> None:
        """Pauses for a moment, or gives up. Within `grace_seconds` it does so in silence, and never gives up."""
        waited = time.monotonic() - self._start
        if waited >= max(self._seconds, grace_seconds):
            raise GpuFailure(
                f"{obstacle}; gave up after {self._seconds:g} s. Raise --gpu-wait, or choose another with --gpus"
            )
        if waited >= grace_seconds and obstacle not in self._announced:
            self._console.say(f"waiting up to {self._seconds - waited:.0f} s: {obstacle}")
            self._announced.add(obstacle)
        time.sleep(POLL_SECONDS)
