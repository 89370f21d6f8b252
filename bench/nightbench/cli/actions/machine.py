"""The `tune-gpu`, `reset-gpu` and `cleanup` tasks."""

import os
from collections.abc import Callable

from nightbench.cli.lifecycle import Call
from nightbench.gpu import nvml
from nightbench.gpu.locks import standing_tuning
from nightbench.gpu.selection import select_gpus
from nightbench.gpu.targets import describe
from nightbench.gpu.tuning import plan_tuning, tune_until_reset
from nightbench.guard import signals, undo
from nightbench.guard.journal import Entry
from nightbench.guard.leftovers import finish_leftovers, leftover_entries


def tune_gpu(call: Call) -> None:
    runtime = call.runtime
    selection = select_gpus(runtime.settings, runtime.console, all_visible=True)
    if call.only_plans:
        lines = [
            "; ".join([f"set {gpu} to persistence mode, {describe(targets.settings)}", *targets.reasons])
            for gpu, targets in plan_tuning(selection, runtime).items()
        ]
        call.show_plan({"tune": lines})
        return
    tuning = tune_until_reset(selection, runtime)
    runtime.console.line("This lasts until `reset-gpu` or `cleanup`.")
    runtime.console.document({"gpus": tuning.settings})


def reset_gpu(call: Call) -> None:
    settings, console = call.runtime.settings, call.runtime.console
    chosen = select_gpus(settings, console, all_visible=True).gpus
    narrowed = nvml.inventory().gpus and (settings.gpus or "CUDA_VISIBLE_DEVICES" in os.environ)
    uuids = {gpu.uuid for gpu in chosen}
    _undo_leftovers(call, lambda entry: entry.kind == "gpu" and (not narrowed or entry.data["uuid"] in uuids))
    for gpu in [] if call.only_plans else chosen:
        if note := standing_tuning(settings.lock_dir, gpu.uuid):
            console.warn(f"{gpu} stays tuned: {note.get('user')} did that, and only their journal can undo it")


def cleanup(call: Call) -> None:
    _undo_leftovers(call, lambda _: True)


def _undo_leftovers(call: Call, wanted: Callable[[Entry], bool]) -> None:
    runtime = call.runtime
    if call.only_plans:
        steps = [undo.describe(entry) for entry in leftover_entries(runtime.settings.state_dir) if wanted(entry)]
        call.show_plan({"undo": steps or ["nothing"]})
        return
    with signals.deferred():
        outcome = finish_leftovers(runtime.guard, runtime.settings.state_dir, standing=True, wanted=wanted)
        for step in outcome.undone:
            runtime.console.line(f"done: {step}")
        left = outcome.failed + outcome.postponed
        if not outcome.undone and not left:
            runtime.console.line("Nothing to undo.")
        runtime.console.document({"undone": outcome.undone, "left": left})
        outcome.raise_if_incomplete()
