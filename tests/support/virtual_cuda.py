"""A stand-in for torch.cuda in virtual time: a host's clock, a GPU's clock, and kernels of known length.

A launch costs the host some time, and its kernel starts when both the host and the GPU have got that far.
"""

import gc
import time
import types

import torch

from nightbench.worker import sampling, timers, timing

EPOCH = 1_800_000_000.0


class VirtualCuda:
    def __init__(self, monkeypatch, launch=4e-6, flush=89e-6, hertz=1.7e9, capability=(9, 0), device="cuda"):
        self.host = self.gpu = 0.0
        self.launch_seconds, self.total_bytes = launch, 80 << 30
        self.allocated = self.peak = self.workspace = 0
        self._monkeypatch = monkeypatch
        functions = {
            "Event": lambda enable_timing=False: _Event(self),
            "synchronize": self.synchronize,
            "_sleep": lambda cycles: self.launch(cycles / hertz),
            "is_initialized": lambda: True,
            "get_device_capability": lambda device=None: capability,
            "get_rng_state": lambda: torch.zeros(16, dtype=torch.uint8),
            "empty_cache": lambda: None,
            "reset_peak_memory_stats": lambda: setattr(self, "peak", self.allocated),
            "memory_allocated": lambda: self.allocated,
            "max_memory_allocated": lambda: self.peak,
            "max_memory_reserved": lambda: self.peak,
            "mem_get_info": lambda: (self.total_bytes - self.peak, self.total_bytes),
        }
        for name, function in functions.items():
            monkeypatch.setattr(getattr(torch, device), name, function, raising=device == "cuda")
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self._free_workspace, raising=False)
        monkeypatch.setattr(timers, "flush_buffer", lambda: types.SimpleNamespace(zero_=lambda: self.launch(flush)))
        monkeypatch.setattr(timing, "queueing", timing.Queueing())
        for name in ("collect", "freeze"):
            monkeypatch.setattr(gc, name, lambda *_: 0)
        self.keep_time_in(sampling, timers, timing)

    def keep_time_in(self, *modules):
        """Gives these modules the virtual host's clock as their `time`."""
        clocks = {"perf_counter": lambda: self.host, "monotonic": lambda: self.host, "time": lambda: EPOCH + self.host}
        clocks |= dict.fromkeys(("thread_time", "process_time"), lambda: self.host)
        for module in modules:
            self._monkeypatch.setattr(
                module, "time", types.SimpleNamespace(**vars(time) | clocks | {"sleep": self.spend})
            )

    def spend(self, seconds):
        """Work on the host."""
        self.host += seconds

    def launch(self, seconds):
        self.spend(self.launch_seconds)
        self.gpu = max(self.host, self.gpu) + seconds

    def synchronize(self, device=None):
        self.host = self.gpu = max(self.host, self.gpu)

    def call(self, kernel, host=0.0, kernels=1, waits=False):
        """A callable that works on the host before each kernel. One that `waits` ends as `.item()` does."""

        def work():
            for _ in range(kernels):
                self.spend(host)
                self.launch(kernel)
            if waits:
                self.synchronize()

        return work

    def allocate(self, size):
        """A negative size frees."""
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def use_cublas(self, workspace=32 << 20):
        self.allocate(workspace - self.workspace)
        self.workspace = workspace

    def _free_workspace(self):
        self.use_cublas(0)


class _Event:
    def __init__(self, cuda):
        self._cuda, self._at = cuda, None

    def record(self):
        self._cuda.launch(0.0)
        self._at = self._cuda.gpu

    def query(self):
        return self._at <= self._cuda.host

    def synchronize(self):
        self._cuda.host = max(self._cuda.host, self._at)

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._at - self._at) * 1e3
