"""Job: the `function` workload. It times what the user's function returns: alone, beside a baseline, or on ranks."""

from __future__ import annotations

import functools
import os
import statistics
import sys
from contextlib import ExitStack, closing, suppress
from typing import Any

from . import compiling, evidence, outputs, protocol, sampling, timing
from .baseline import Baseline, SetUp
from .benchmark import Benchmark
from .checking import Standard, first_call_against_reference
from .lazy import Dropped
from .memory import Memory
from .protocol import Problem
from .ranks import Ranks
from .timers import Timer, wall_timer
from .timing import metric

_LONG, _LONG_ENOUGH_FOR_ANY_COST = 10, 100  # a first call, in times a later one
_SHORTEST_FIRST_CALL_SECONDS = 0.002
_CHEAP_SET_UP_SECONDS = 0.1
_TRIALS = 2  # a pause of the machine does not meet both
# These compile each new function at its first call, or make a new module's weights then.
_OF_TORCH = ("torch._dynamo", "torch.jit", "torch.fx", "torch.cuda.graphs", "torch.nn.modules.lazy")
_COMPILERS = (*_OF_TORCH, "triton", "numba", "jax", "cupy", "tilelang", "cutlass", "helion", "warp")


def run(entry: Any, params: Any, options: Any, device: str, baseline: Any, processes: int | None) -> dict[str, Any]:
    """`params` are the user's own. `baseline` holds those of the case that this one takes turns with, if any."""
    arguments, out = dict(locals()), os.getcwd()  # the other ranks get the same arguments
    set_up: SetUp = functools.partial(Benchmark, entry, params, options["seed"], device)
    with ExitStack() as stack:
        ranks = stack.enter_context(Ranks(processes, device, arguments)) if processes else None
        if outputs.is_probed():
            probed = set_up(stack)
            return outputs.probe(lambda: probed.call(keeps_all=False)[0])
        other = trial = None
        if baseline:
            other = Baseline(functools.partial(Benchmark, entry, baseline, options["seed"], device))
            stack.enter_context(closing(other))
        own = set_up(stack)
        checks = _Checks(own, other)
        details, first_seconds = checks.details, checks.details["first_call_seconds"]
        memory = Memory(own.work, device, own.reset, checks.look)
        timer = wall_timer(own.work, device, own.reset, own.latest) if ranks else own.timer()

        sample = functools.partial(_sample, checks, memory, options["max_seconds"])
        seconds = (ranks.lead(timer, sample) if ranks else sample(timer)) or [[]]  # only rank 0 has samples
        compiled = {}
        if compiling.graphs():
            compiled = compiling.metrics(first_seconds, details, checks.compiled_in_first_call)
        details.update(own_metrics=own.own_metrics())
        checks.conclude(on_all_ranks=bool(ranks))
        memory.trace()
        if options["profile"]:
            evidence.save_trace(own.once, device, out)
        if ranks:
            ranks.lead(timer, functools.partial(_record_together, device, memory.lines))
        else:
            evidence.record(own.work, device, own.reset, memory.lines)
        metrics = _speed(own, seconds) | sampling.launch_metrics(details)
        later_seconds = statistics.median(seconds[-1] or [first_seconds])
        can_be_tried = options["tries_first_call"] and not (ranks or compiled)
        if can_be_tried and _is_suspect(first_seconds, later_seconds, own.set_up_seconds):
            trial = _FirstCallTrial(own, first_seconds, later_seconds)
    result = {"metrics": {**metrics, **memory.metrics("GB"), **compiled}, "details": details, "output": checks.output()}
    del own, checks, memory, timer, sample
    if trial:
        trial.flag_if_input_was_used_up(set_up)
    return result


def _sample(checks: _Checks, memory: Memory, max_seconds: float, timer: Timer) -> list[list[float]]:
    timers: list[Timer] = [checks.baseline, timer] if checks.baseline else [timer]
    seconds, sampled = sampling.sample(timers, max_seconds, memory.begin, checks.between_samples)
    checks.look_at_latest()
    memory.end(timer, seconds[-1], sampled)
    checks.details.update(sampled)
    return seconds


def _record_together(device: str, lines: dict[str, Any], together: Timer) -> None:
    evidence.record(lambda: together(1), device, memory=lines)


class _Checks:
    """Makes the first call, and looks at the outputs of that one and of later ones."""

    def __init__(self, own: Benchmark, baseline: Baseline | None) -> None:
        self._own, self.baseline, self._outputs = own, baseline, outputs.Outputs()
        self.details: dict[str, Any] = {}
        self._reference: Standard | None = None
        self._of_baseline: Standard | None = None
        if own.reference is None:
            output, seconds = own.call(keeps_all=bool(baseline))
            self._look_at_first(output)
        else:
            self._reference, seconds = first_call_against_reference(own, self._look_at_first)
        self.details.update(checked=bool(self._reference or self._of_baseline), first_call_seconds=seconds)
        for _ in range(outputs.COMPARED_CALLS - 1):
            self._look_at_items()

    def _look_at_items(self) -> None:
        """The timers drop an iterator's items, so those take calls of their own."""
        if self._own.yields_items:
            self.look(self._own.call(keeps_all=self.details["checked"])[0])

    def _look_at_first(self, output: object) -> None:
        """A baseline that does not run, as at a size that does not fit in memory, fails only its own case."""
        try:
            expected = self.baseline.output() if self.baseline else []
        except Problem as problem:
            self.details["no_speedup"], self.baseline = f"the baseline does not run: {problem}"[:300], None
        if self.baseline and (output is not None or any(leaf is not None for leaf in expected)):
            self._of_baseline = Standard("the baseline", self._own, expected, self.baseline.output)
            self._of_baseline.require(output)
        self.compiled_in_first_call = self._own.compiled_in_last_call
        self._outputs.add(output, is_proven=self._own.reference is not None)

    def look(self, output: object) -> None:
        if not isinstance(output, Dropped):
            self._outputs.add(output)
            for standard in filter(None, (self._reference, self._of_baseline)):
                standard.note(output)

    def look_at_latest(self) -> None:
        for output in self._own.latest:
            self.look(output)

    def between_samples(self) -> None:
        if self._own.latest:
            self._outputs.now_and_then(self.look_at_latest)

    def conclude(self, on_all_ranks: bool) -> None:
        if on_all_ranks:
            self.look_at_latest()
        self._own.latest.clear()
        self._look_at_items()
        if self._reference:
            self._reference.conclude(is_in_step=True, on_all_ranks=on_all_ranks)
        if self._of_baseline:
            self._of_baseline.conclude(is_in_step=False, on_all_ranks=False)

    def output(self) -> dict[str, Any] | None:
        found = self._outputs.as_json()
        return found and {**found, "rtol": self._own.given.get("rtol")}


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


def _is_suspect(first_seconds: float, later_seconds: float, set_up_seconds: float) -> bool:
    factor = _LONG if set_up_seconds < _CHEAP_SET_UP_SECONDS else _LONG_ENOUGH_FOR_ANY_COST
    return first_seconds >= max(factor * later_seconds, _SHORTEST_FIRST_CALL_SECONDS)


def _watched_call(benchmark: Benchmark) -> tuple[float, bool]:
    """Its seconds, and whether it entered a compiler. Watching slows it, so compare it only with another such call."""
    modules = set()
    sys.setprofile(lambda frame, event, argument: modules.add(frame.f_globals.get("__name__")))
    try:
        seconds = benchmark.call(keeps_all=False)[1]
    finally:
        sys.setprofile(None)
    return seconds, any(str(module).startswith(_COMPILERS) for module in modules)


class _FirstCallTrial:
    """Tells a first call that used its input up from one that only started a library or a compiler.

    Both are far longer than the later calls. But only the former is long again when the case is set up afresh.
    """

    def __init__(self, used: Benchmark, first_seconds: float, later_seconds: float) -> None:
        self._first, self._later = first_seconds, later_seconds
        watched_seconds, self._compiles = _watched_call(used)
        self._least = max(_LONG * watched_seconds, _SHORTEST_FIRST_CALL_SECONDS, first_seconds / _LONG)

    def flag_if_input_was_used_up(self, set_up: SetUp) -> None:
        # As after a cache of the project's, which outlasts a set-up. No operation on a tensor is so quick.
        left_nothing_to_do = self._first >= 0.01 and self._later < 1e-6
        if left_nothing_to_do or (not self._compiles and all(self._is_long_again(set_up) for _ in range(_TRIALS))):
            protocol.flags["first-call"] = (
                f"the first call has work that later ones lack: {self._first * 1e3:.3g} ms against "
                f"{self._later * 1e3:.3g} ms. Restore its input in `reset`, or warm it up in the set-up"
            )

    def _is_long_again(self, set_up: SetUp) -> bool:
        with suppress(Exception), ExitStack() as stack:  # a set-up that cannot be made twice shows nothing
            seconds, compiles = _watched_call(set_up(stack))
            return seconds >= self._least and not compiles
        return False
