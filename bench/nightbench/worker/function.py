"""Job: the `function` workload. It times what the user's function returns: alone, beside a baseline, or on ranks."""

from __future__ import annotations

import importlib.util
import json
import math
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import compiling, evidence, sampling, timing
from .checking import check_leaves, copied_leaves
from .protocol import Problem, Skip
from .timers import Timer, kernel_timer, wall_timer
from .timing import metric

_FOLDER_VARIABLE = "NIGHTBENCH_RANKS"
_REASON_SECONDS = 3.0  # when a rank fails, the others see a closed connection a moment before its reason is written
_DONE = 0
_KEYS = ("run", "reference", "rtol", "reset", "flops", "bytes", "skip", "metrics", "teardown")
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


class Benchmark:
    """What the user's function has returned for one set of parameters, checked."""

    def __init__(self, returned: Any, name: str, stack: ExitStack) -> None:
        returned = returned if isinstance(returned, dict) else {"run": returned}
        self.given = given = {key: value for key, value in returned.items() if value is not None}
        if callable(given.get("teardown")):
            stack.callback(given["teardown"])
        if unknown := [key for key in given if key not in _KEYS]:
            raise Problem(f"{name}() returned the unknown key {unknown[0]!r}. Choose from: {', '.join(_KEYS)}")
        if given.get("skip"):
            raise Skip(str(given["skip"]))
        if not callable(given.get("run")):
            found = type(given.get("run")).__name__
            raise Problem(f"{name}() must return the callable to time, or a dict with it under 'run'; it gave {found}")
        for key, value in given.items():
            if key in ("reset", "metrics", "teardown") and not callable(value):
                raise Problem(f"{name}() gave {value!r:.80} for '{key}', which must be a function")
            if key in ("flops", "bytes", "rtol") and not (isinstance(value, (int, float)) and 0 <= value < math.inf):
                raise Problem(f"{name}() gave {value!r} for '{key}', which must be a number")
        self.work, self.reset, self.reference = given["run"], given.get("reset"), given.get("reference")

    def once(self, key: str = "run") -> Any:
        if self.reset:
            self.reset()
        return self.given[key]()

    def own_metrics(self) -> dict[str, float]:
        found = self.given["metrics"]() if "metrics" in self.given else {}
        try:
            numbers = {str(name): float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise Problem(f"'metrics' must return a dict of names and numbers; it gave {found!r:.200}") from None
        if bad := [name for name, value in numbers.items() if not math.isfinite(value)]:
            raise Problem(f"'metrics' gave {numbers[bad[0]]} for '{bad[0]}'")
        return numbers


def run(entry: Any, params: Any, options: Any, device: str, baseline: Any, processes: int | None) -> dict[str, Any]:
    """`params` are the user's own. `baseline` holds those of the case that this one takes turns with, if any."""
    arguments, out = dict(locals()), os.getcwd()  # the other ranks get the same arguments
    with ExitStack() as stack:
        ranks = stack.enter_context(Ranks(processes, device, arguments)) if processes else None
        function = _load(**entry)

        def set_up(params: Any) -> Benchmark:
            timing.seed_everything(options["seed"])  # so that every implementation gets the same inputs
            return Benchmark(function(params, device), entry["name"], stack)

        own, other = set_up(params), None
        expected = copied_leaves(own.once("reference") if callable(own.reference) else own.reference)
        output, first_seconds = timing.timed(own.once, device)
        details: dict[str, Any] = {"checked": own.reference is not None, "first_call_seconds": first_seconds}
        output = copied_leaves(output) if baseline or details["checked"] else []
        if details["checked"]:
            check_leaves(output, expected, own.given.get("rtol"), "the reference")
        # Taken before the baseline is set up, as its memory and its graphs are not this case's.
        peak = timing.peak_memory_of(own.once, device)
        compiled = compiling.compile_time_metric(first_seconds) if compiling.graphs() else {}
        if baseline:
            try:
                other = set_up(baseline)
                expected = copied_leaves(other.once())
            except Exception as error:  # as at a size that does not fit in memory. That fails only the baseline's case
                other, details["no_speedup"] = None, f"the baseline does not run: {error}"[:300]
        if other and any(leaf is not None for leaf in (*output, *expected)):
            check_leaves(output, expected, own.given.get("rtol"), "the baseline")
            details["checked"] = True
        del output, expected

        if ranks:
            timer = wall_timer(own.work, device, own.reset)
            found = ranks.lead(timer, lambda together: sampling.sample([together], options["max_seconds"]))
        else:
            timers = [kernel_timer(one.work, device, one.reset) for one in (other, own) if one]
            found = sampling.sample(timers, options["max_seconds"])
        seconds, sampled = found or ([[]], {})  # only rank 0 has samples
        if options["profile"]:
            evidence.save_trace(own.once, device, out)
        details.update(sampled, own_metrics=own.own_metrics())
        if ranks:
            ranks.lead(timer, lambda together: evidence.record(lambda: together(1), device))
        else:
            evidence.record(own.work, device, own.reset)
    # cuBLAS's workspaces are freed last, since a CUDA graph that the user captured may point into them.
    memory = metric("GB", "lower", [max(0, peak - timing.free_workspaces(device)) / 1e9])
    return {"metrics": {**_speed(own, seconds), "peak memory": memory, **compiled}, "details": details}


def _speed(own: Benchmark, seconds: list[list[float]]) -> dict[str, Any]:
    """The case's own samples come last, after its baseline's."""
    metrics = {"time": timing.milliseconds(seconds[-1])}
    if len(seconds) == 2:
        metrics["speedup"] = metric("x", "higher", (theirs / ours for theirs, ours in zip(*seconds)))
        metrics["baseline time"] = timing.milliseconds(seconds[0], better=None)  # it is judged in its own case
    for key, unit, scale in (("flops", "FLOP/s", 1), ("bytes", "GB/s", 1e9)):
        if key in own.given:
            metrics[unit] = metric(unit, "higher", (own.given[key] / scale / value for value in seconds[-1]))
    return metrics


def _load(source: str, name: str, folder: str, project: str) -> Any:
    os.chdir(folder)
    sys.path.insert(0, os.path.dirname(source) if source.endswith(".py") else folder)
    sys.path.append(project)  # last, so that the project's installed build wins over its sources
    if source.endswith(".py"):
        stem = os.path.basename(source).removesuffix(".py")
        spec: Any = importlib.util.spec_from_file_location(f"{stem}_" if stem in sys.modules else stem, source)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        # A cached .pyc is trusted by size and whole seconds, so it can hide a quick edit.
        usual, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        spec.loader.exec_module(module)
        sys.dont_write_bytecode = usual
    else:
        module = importlib.import_module(source)
    if not callable(getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise Problem(f"{source} has no function '{name}', the suite's `entry`. It has: {', '.join(own) or 'none'}")
    return getattr(module, name)
