"""The `tune-gpu` task."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from nightbench.tasks.shared import Tuning

if TYPE_CHECKING:
    from nightbench.tasks.chain import Call


class TuneGpu(Tuning):
    """Lock GPU clocks: until the chain ends if other tasks follow, else until reset-gpu or cleanup.

    Example: tune-gpu --gpus 0 --clock 1275
    """


def tune_gpu(options: TuneGpu, call: Call) -> object:
    from nightbench.machine.default_clock import describe
    from nightbench.machine.selection import select_gpus
    from nightbench.machine.tuning import plan_tuning, tune_and_hold
    from nightbench.measure.measure import earlier_runs
    from nightbench.tasks.chain import guard_apart

    runtime, earlier = call.runtime, earlier_runs(call.runtime)
    selection = select_gpus(runtime.settings, runtime.console, all_visible=True)
    if call.is_followed and options.gpus:
        call.chain.defaults["gpus"] = options.gpus  # the tuned card is the measured card
    if options.plan:
        lines = [
            "; ".join([f"set {gpu} to persistence mode, {describe(targets.settings)}", *targets.reasons])
            for gpu, targets in plan_tuning(selection, runtime, earlier).items()
        ]
        return call.show_plan({"tune": lines})
    if call.is_followed:
        tuning = tune_and_hold(selection, runtime, earlier, ends_with_chain=True)
    else:
        # In a journal of its own, as the chain's is undone at its end.
        with guard_apart(runtime.settings.state_dir) as guard:
            tuning = tune_and_hold(selection, dataclasses.replace(runtime, guard=guard), earlier, ends_with_chain=False)
    runtime.console.line(f"This lasts until {'the chain ends' if call.is_followed else '`reset-gpu` or `cleanup`'}.")
    return {"gpus": tuning.settings}
