"""The `cleanup` task."""

from collections.abc import Callable

from nightbench.base import signals
from nightbench.base.errors import carrying
from nightbench.guard.journal import Entry
from nightbench.machine.leftovers import finish_leftovers, leftover_entries
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Cleanup
from nightbench.tasks.options import Options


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
