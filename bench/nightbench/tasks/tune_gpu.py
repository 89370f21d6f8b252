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
    from nightbench.machine.selection import select_gpus
    from nightbench.machine.tuning import describe_plan, plan_tuning, tune_and_hold
    from nightbench.measure.measure import earlier_runs
    from nightbench.tasks.chain import guard_apart

    runtime, earlier = call.runtime, earlier_runs(call.runtime)
    selection = select_gpus(runtime)
    if call.is_followed and options.gpus:
        call.chain.defaults["gpus"] = options.gpus  # the tuned card is the measured card
    if options.plan:
        return call.show_plan({"tune": describe_plan(plan_tuning(selection, runtime, earlier))})
    if call.is_followed:
        plan = tune_and_hold(selection, runtime, earlier, ends_with_chain=True)
    else:
        # In a journal of its own, as the chain's is undone at its end.
        with guard_apart(runtime.settings.state_dir, runtime.driver) as guard:
            plan = tune_and_hold(selection, dataclasses.replace(runtime, guard=guard), earlier, ends_with_chain=False)
    runtime.console.line(f"This lasts until {'the chain ends' if call.is_followed else '`reset-gpu` or `cleanup`'}.")
    return {"gpus": {gpu.uuid: tuning.settings for gpu, tuning in plan.items()}}
