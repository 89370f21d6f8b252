"""The tasks that change the machine or put it back: `tune-gpu`, `reset-gpu` and `cleanup`."""

import dataclasses
import os
from collections.abc import Callable

from nightbench.base import signals
from nightbench.base.errors import carrying
from nightbench.guard.journal import Entry
from nightbench.machine.leftovers import finish_leftovers, leftover_entries
from nightbench.machine.locks import standing_tuning
from nightbench.machine.selection import select_gpus
from nightbench.machine.tuning import describe_plan, plan_tuning, tune_and_hold
from nightbench.measure.measure import earlier_runs
from nightbench.tasks.chain import Call, guard_apart
from nightbench.tasks.flags import Cleanup, ResetGpu, TuneGpu
from nightbench.tasks.options import Options


def tune_gpu(options: TuneGpu, call: Call) -> object:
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


def reset_gpu(options: ResetGpu, call: Call) -> object:
    settings, console = call.runtime.settings, call.runtime.console
    chosen = select_gpus(call.runtime).gpus
    narrowed = call.runtime.driver.inventory().gpus and (settings.gpus or "CUDA_VISIBLE_DEVICES" in os.environ)
    uuids = {gpu.uuid for gpu in chosen}
    document = undo_leftovers(options, call, lambda e: e.kind == "gpu" and (not narrowed or e.data["uuid"] in uuids))
    for gpu in [] if options.plan else chosen:
        if note := standing_tuning(settings.lock_dir, gpu.uuid):
            console.warn(f"{gpu} stays tuned: {note.user} did that, and only their journal can undo it")
    return document


def cleanup(options: Cleanup, call: Call) -> object:
    return undo_leftovers(options, call, lambda _: True)


def undo_leftovers(options: Options, call: Call, wanted: Callable[[Entry], bool]) -> object:
    guard, console, state_dir = call.runtime.guard, call.runtime.console, call.runtime.settings.state_dir
    if options.plan:
        steps = [guard.table.describe(entry) for entry in leftover_entries(state_dir) if wanted(entry)]
        return call.show_plan({"undo": steps or ["nothing"]})
    with signals.deferred():
        assert guard.journal
        # First what an earlier `tune-gpu` of this chain has set, as it is the newest.
        outcome = guard.undo([entry for entry in guard.journal.entries() if entry.kind == "gpu" and wanted(entry)])
        outcome.extend(finish_leftovers(guard, state_dir, wanted, standing=True))
        for step in outcome.undone:
            console.line(f"done: {step}")
        left = outcome.failed + outcome.postponed
        if not outcome.undone and not left:
            console.line("Nothing to undo.")
        with carrying({"undone": outcome.undone, "left": left}) as document:
            outcome.raise_if_incomplete()
    return document
