"""A `function` case on several ranks. The worker is rank 0: it starts the others, and tells them when to call."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import sampling
from .protocol import FORMAT, Problem

_FOLDER_VARIABLE = "NIGHTBENCH_RANKS"
# When a rank fails, the others see a closed connection a moment before its own reason is written.
_REASON_SECONDS = 3.0
_DONE = 0

T = TypeVar("T")
# Makes so many calls on every rank, and gives the slowest rank's seconds per call.
Together = Callable[[int], float]


class Ranks:
    def __init__(self, count: int, device: str, arguments: dict[str, Any]) -> None:
        self._count, self._device, self._arguments = count, device, arguments
        self._others: dict[int, subprocess.Popen[bytes]] = {}
        self._is_leaving = False
        self.rank = int(os.environ["RANK"]) if _FOLDER_VARIABLE in os.environ else 0

    def __enter__(self) -> Ranks:
        if self._device == "cuda" and torch.cuda.device_count() < self._count:
            raise Problem(
                f"{self._count} processes need a GPU each, and {torch.cuda.device_count()} are in use. Give --gpus"
            )
        if self.rank == 0:
            self._start_the_others()
        if self._device == "cuda":
            torch.cuda.set_device(self.rank)
        elif "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // self._count))
        store = f"file://{os.environ[_FOLDER_VARIABLE]}/store"
        backend = "nccl" if self._device == "cuda" else "gloo"
        dist.init_process_group(backend, init_method=store, rank=self.rank, world_size=self._count)
        self._control = dist.new_group(backend="gloo")  # waiting in it leaves the GPU idle
        return self

    def _start_the_others(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix=".ranks-", dir=os.getcwd())
        size = str(self._count)
        os.environ.update({_FOLDER_VARIABLE: self._folder.name, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size})
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        for rank in reversed(range(self._count)):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            if rank:
                request = {
                    "format": FORMAT,
                    "job": "function",
                    "arguments": self._arguments,
                    "reply": self._reply(rank),
                }
                with open(f"{self._reply(rank)}.request", "w", encoding="utf-8") as file:
                    json.dump(request, file)
                main = os.path.join(os.path.dirname(__file__), "main.py")
                self._others[rank] = subprocess.Popen([sys.executable, main, file.name], cwd=self._folder.name)
        threading.Thread(target=self._watch, daemon=True).start()

    def _reply(self, rank: int) -> str:
        return os.path.join(self._folder.name, f"{rank}.json")

    def _failure(self) -> str | None:
        for rank, process in self._others.items():
            if os.path.exists(self._reply(rank)):
                with open(self._reply(rank), encoding="utf-8") as file:
                    if error := json.load(file)["error"]:
                        return f"rank {rank}: {error}"
            elif process.poll() is not None and not os.path.exists(self._reply(rank)):
                return f"rank {rank} died with the exit code {process.returncode}"
        return None

    def _watch(self) -> None:
        """Rank 0 may be waiting for a dead rank inside NCCL, where no exception reaches it."""
        failure = None
        while not (self._is_leaving or (failure := self._failure())):
            time.sleep(0.25)
        time.sleep(_REASON_SECONDS)
        if not self._is_leaving:
            print(" ".join(str(failure).split()), file=sys.stderr, flush=True)
            os._exit(1)

    def lead(self, leader: Callable[[Together], T], work: sampling.Work, reset: sampling.Work | None) -> T | None:
        """On rank 0, `leader` gets a function that has all ranks call `work`. The others obey until it returns."""
        own_timer = sampling.wall_timer(self._device, reset)

        def together(calls: int) -> float:
            order = torch.tensor([calls])
            dist.broadcast(order, 0, group=self._control)
            if int(order) == _DONE:
                return -1.0
            seconds = torch.tensor([own_timer(work, int(order))], dtype=torch.float64)
            dist.all_reduce(seconds, dist.ReduceOp.MAX, group=self._control)
            return float(seconds)

        result = None if self.rank else leader(together)
        while together(_DONE) >= 0:
            pass
        return result

    def sample(self, work: sampling.Work, reset: sampling.Work | None, max_seconds: float) -> sampling.Samples:
        def leader(together: Together) -> sampling.Samples:
            return sampling.sample([work], lambda _, calls: together(calls), max_seconds)

        return self.lead(leader, work, reset) or sampling.Samples([[]], {})

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            dist.barrier(group=self._control)
            dist.destroy_process_group()
        if self.rank:
            return
        self._is_leaving = True
        deadline = time.monotonic() + _REASON_SECONDS * (isinstance(error, RuntimeError))
        while not (failure := self._failure()) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in self._others.values():
            process.kill()
            process.wait()
        self._folder.cleanup()
        if failure and isinstance(error, RuntimeError):
            raise RuntimeError(failure) from error
