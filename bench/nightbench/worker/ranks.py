"""The processes of a `function` case that runs on several ranks."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .protocol import Problem
from .timers import Timer

_FOLDER_VARIABLE = "NIGHTBENCH_RANKS"
_REASON_SECONDS = 3.0  # when a rank fails, the others see a closed connection a moment before its reason is written
_DONE = 0
T = TypeVar("T")


class Ranks:
    """The processes of a case that has several. The worker is rank 0: it starts the others, and says when to call."""

    def __init__(self, count: int, device: str, arguments: dict[str, Any]) -> None:
        if device == "cuda" and (gpus := torch.cuda.device_count()) < count:
            raise Problem(f"{count} processes need a GPU each, and {gpus} are in use. Give --gpus")
        self._count, self._device, self._arguments = count, device, arguments
        self._rank = int(os.environ["RANK"]) if _FOLDER_VARIABLE in os.environ else 0
        self._others: dict[int, subprocess.Popen[bytes]] = {}
        self._is_leaving = False

    def __enter__(self) -> Ranks:
        if self._rank == 0:
            self._start_the_others()
        if self._device == "cuda":
            torch.cuda.set_device(self._rank)
        elif "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // self._count))
        store, backend = f"file://{os.environ[_FOLDER_VARIABLE]}/store", "nccl" if self._device == "cuda" else "gloo"
        dist.init_process_group(backend, init_method=store, rank=self._rank, world_size=self._count)
        self._control = dist.new_group(backend="gloo")  # waiting in it leaves the GPU idle
        return self

    def _start_the_others(self) -> None:
        self._folder, size = tempfile.mkdtemp(prefix=".ranks-", dir=os.getcwd()), str(self._count)
        os.environ.update({_FOLDER_VARIABLE: self._folder, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size})
        os.environ.update(RANK="0", LOCAL_RANK="0")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", next(n for _, n in socket.if_nameindex() if n.startswith("lo")))
        for rank in range(1, self._count):
            path, reply = Path(self._folder, f"{rank}.request"), f"{self._folder}/{rank}.json"
            path.write_text(json.dumps({"job": "function", "arguments": self._arguments, "reply": reply}))
            argv = [sys.executable, str(Path(__file__).with_name("main.py")), str(path)]
            variables = os.environ | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            self._others[rank] = subprocess.Popen(argv, cwd=self._folder, env=variables)
        threading.Thread(target=self._watch, daemon=True).start()

    def _failure(self) -> str | None:
        for rank, process in self._others.items():
            has_ended, reply = process.poll() is not None, Path(self._folder, f"{rank}.json")
            if reply.exists() and (error := json.loads(reply.read_bytes())["error"]):
                return f"rank {rank}: {error}"
            if has_ended and not reply.exists():
                return f"rank {rank} died with the exit code {process.returncode}"
        return None

    def _watch(self) -> None:
        """Ends the process if another rank fails: rank 0 may be waiting inside NCCL, where no exception reaches it."""
        failure = None
        while not (self._is_leaving or (failure := self._failure())):
            time.sleep(0.25)
        time.sleep(_REASON_SECONDS)
        if not self._is_leaving:
            print(" ".join(str(failure).split()), file=sys.stderr, flush=True)
            os._exit(1)

    def lead(self, own: Timer, leader: Callable[[Timer], T]) -> T | None:
        """Rank 0 calls `leader` with a timer that runs `own` on all ranks, and reads the slowest. The others obey."""

        def together(calls: int) -> float:
            order = torch.tensor([calls])
            dist.broadcast(order, 0, group=self._control)
            if int(order) == _DONE:
                return -1.0
            seconds = torch.tensor([own(int(order))], dtype=torch.float64)
            dist.all_reduce(seconds, dist.ReduceOp.MAX, group=self._control)
            return float(seconds)

        result = None if self._rank else leader(together)
        while together(_DONE) >= 0:
            pass
        return result

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            dist.barrier(group=self._control)
            dist.destroy_process_group()
        if self._rank:
            return
        self._is_leaving, failure, deadline = True, None, time.monotonic() + _REASON_SECONDS
        # A closed connection is a RuntimeError. The reason is then another rank's.
        while isinstance(error, RuntimeError) and not (failure := self._failure()) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in self._others.values():
            process.kill()
            process.wait()
        shutil.rmtree(self._folder)
        if failure:
            raise RuntimeError(failure) from error
