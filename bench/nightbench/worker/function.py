"""Job: the `function` workload. It times what the user's function returns: alone, beside a baseline, or on ranks."""

from __future__ import annotations

import functools
import os
import statistics
from contextlib import ExitStack, closing
from typing import Any

from . import compiling, evidence, first_call, protocol, sampling, timing
from .baseline import Baseline, SetUp
from .benchmark import Benchmark
from .checking import check_leaves, copied_leaves
from .protocol import Problem
from .ranks import Ranks
from .timers import wall_timer
from .timing import metric


def run(entry: Any, params: Any, options: Any, device: str, baseline: Any, processes: int | None) -> dict[str, Any]:
    """`params` are the user's own. `baseline` holds those of the case that this one takes turns with, if any."""
    arguments, out = dict(locals()), os.getcwd()  # the other ranks get the same arguments
    set_up: SetUp = functools.partial(Benchmark, entry, params, options["seed"], device)
    with ExitStack() as stack:
        ranks = stack.enter_context(Ranks(processes, device, arguments)) if processes else None
        other = None
        if baseline:
            other = Baseline(functools.partial(Benchmark, entry, baseline, options["seed"], device))
            stack.enter_context(closing(other))
        own = set_up(stack)
        output, details = _first_call(own, keeps_output=bool(other))
        first_seconds = details["first_call_seconds"]
        peak = timing.peak_memory_of(own.once, device)
        compiled = compiling.compile_time_metric(first_seconds) if compiling.graphs() else {}
        if other and not _agrees(other, output, own, details):
            other = None
        del output

        if ranks:
            timer = wall_timer(own.work, device, own.reset)
            found = ranks.lead(timer, lambda together: sampling.sample([together], options["max_seconds"]))
        else:
            found = sampling.sample([other, own.timer()] if other else [own.timer()], options["max_seconds"])
        seconds, sampled = found or ([[]], {})  # only rank 0 has samples
        if options["profile"]:
            evidence.save_trace(own.once, device, out)
        details.update(sampled, own_metrics=own.own_metrics())
        if ranks:
            ranks.lead(timer, lambda together: evidence.record(lambda: together(1), device))
        else:
            evidence.record(own.work, device, own.reset)
        metrics, trial, later_seconds = _speed(own, seconds), None, statistics.median(seconds[-1] or [first_seconds])
        can_be_tried = options["tries_first_call"] and not (ranks or compiled)
        if can_be_tried and first_call.is_suspect(first_seconds, later_seconds, own.set_up_seconds):
            trial = first_call.Trial(own, first_seconds)
    # cuBLAS's workspaces are freed last, since a CUDA graph that the user captured may point into them.
    memory = metric("GB", "lower", [max(0, peak - timing.free_workspaces(device)) / 1e9])
    del own
    if trial and (first_call.left_nothing_to_do(first_seconds, later_seconds) or trial.is_long_again(set_up)):
        protocol.flags["first-call"] = (
            f"the first call has work that later ones lack: {first_seconds * 1e3:.3g} ms against "
            f"{later_seconds * 1e3:.3g} ms. Restore its input in `reset`, or warm it up in the set-up"
        )
    return {"metrics": {**metrics, "peak memory": memory, **compiled}, "details": details}


def _first_call(own: Benchmark, keeps_output: bool) -> tuple[list[Any], dict[str, Any]]:
    """Checks it against the reference, if there is one. Returns its output and the case's details."""
    expected, has_reference = copied_leaves(own.expected()), own.reference is not None
    output, seconds = own.call(keeps_output or has_reference)
    leaves = copied_leaves(output) if keeps_output or has_reference else []
    if has_reference:
        check_leaves(leaves, expected, own.given.get("rtol"), "the reference")
    return leaves, {"checked": has_reference, "first_call_seconds": seconds}


def _agrees(baseline: Baseline, output: list[Any], own: Benchmark, details: dict[str, Any]) -> bool:
    """False if the baseline does not run, as at a size that does not fit in memory. That fails only its own case."""
    try:
        expected = baseline.output()
    except Problem as problem:
        details["no_speedup"] = f"the baseline does not run: {problem}"[:300]
        return False
    if any(leaf is not None for leaf in (*output, *expected)):
        check_leaves(output, expected, own.given.get("rtol"), "the baseline")
        details["checked"] = True
    return True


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
