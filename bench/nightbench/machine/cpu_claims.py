"""Lets runs that measure on the same CPUs notice each other, however little load they make.

A file that all users share has a byte for each CPU. A run holds a shared lock on those of its CPUs, and raises each by
one as it starts. So a case learns of a run that is there, and also of one that came and went.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from nightbench.base.cpus import usable_cpus
from nightbench.base.errors import GpuFailure
from nightbench.guard.journal import boot_id
from nightbench.guard.runtime import Runtime
from nightbench.machine.locks import open_shared


class CpuClaim:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._cpus = descriptor, usable_cpus()
        for cpu, count in zip(self._cpus, self.arrivals(), strict=True):
            fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, cpu)
            os.pwrite(descriptor, bytes([(count + 1) % 256]), cpu)

    def arrivals(self) -> list[int]:
        """Changes whenever another run begins to measure on one of our CPUs."""
        counts = os.pread(self._descriptor, self._cpus[-1] + 1, 0).ljust(self._cpus[-1] + 1, b"\0")
        return [counts[cpu] for cpu in self._cpus]

    def is_shared(self) -> bool:
        for cpu in self._cpus:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, cpu)
            except (BlockingIOError, PermissionError):
                return True
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, cpu)
        return False


@contextmanager
def claiming_cpus(runtime: Runtime) -> Iterator[CpuClaim | None]:
    claim = None
    with ExitStack() as stack:
        # The cells of `submit` were asked to run side by side, and are judged by the load alone.
        if "SUBMITIT_EXECUTOR" not in os.environ:
            try:
                descriptor = open_shared(runtime.settings.lock_dir / f"cpus-{boot_id()}.lock")
                stack.callback(os.close, descriptor)
                claim = CpuClaim(descriptor)
            except (OSError, GpuFailure) as error:
                runtime.console.warn(f"another run on these CPUs may go unnoticed: {error}")
        yield claim
