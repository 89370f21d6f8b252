"""The `bench` task."""

from contextlib import suppress

from nightbench.base import signals
from nightbench.base.errors import BadInput, EnvironmentFailure, Failure, Interrupted, carrying
from nightbench.measure.measure import measure
from nightbench.measure.preview import preview_chain
from nightbench.measure.resume import resumed_request
from nightbench.measure.runs import Runs, store_unbuilt
from nightbench.measure.sides import prepare
from nightbench.measure.upload import checked_destinations, history_destinations, upload_runs
from nightbench.measure.workbench import Workbench
from nightbench.model.verdict import with_mutes
from nightbench.report.markdown import runs_summary
from nightbench.report.table import show_runs
from nightbench.report.verdicts import show_verdicts
from nightbench.tasks.chain import Call
from nightbench.tasks.exit_codes import raise_for_failed_cases, raise_for_verdicts
from nightbench.tasks.flags import Bench


def bench(options: Bench, call: Call) -> object:
    runtime, request = call.runtime, options.request()
    if resuming := call.runs_named(options.resume)[-1] if options.resume else None:
        request = resumed_request(resuming, request)
        if not runtime.settings.remote_results:
            if resuming.parent != runtime.settings.results:
                call.chain.defaults["results"] = str(resuming.parent)  # later tasks must judge the resumed run
            runtime = runtime.with_settings(results=resuming.parent)
    plan = Workbench(runtime).plan(request)
    destinations = checked_destinations(runtime.settings.upload, options.given(), runtime)
    destinations += history_destinations(runtime)
    for destination in destinations:
        destination.check_workloads(plan.workloads)
    if options.plan:
        return call.show_plan(preview_chain(plan, resuming, destinations))

    try:
        sides, runs = prepare(plan), Runs(runtime, resuming=resuming)
    except EnvironmentFailure as failure:
        if not resuming:
            call.chain.measured += store_unbuilt(plan, failure, destinations)
        raise
    try:
        verdicts = with_mutes(measure(sides, runs), runtime.settings.mute)
    except (Failure, Interrupted) as ending:
        ending.result = _show(runs, call)
        raise
    with carrying(_show(runs, call)) as document:
        if verdicts:
            show_verdicts(verdicts, runtime.console)
        if sides[0].failed_swap:
            call.chain.measured += store_unbuilt(plan, sides[0].failed_swap, destinations, beside=runs.folders[0].name)
        upload_runs(runs.folders, destinations, runtime)
        if sides[0].failed_swap:
            raise sides[0].failed_swap
        raise_for_failed_cases(runs.records())
        raise_for_verdicts(verdicts, runtime.settings.fail_on)
    return document


def _show(runs: Runs, call: Call) -> object:
    call.chain.made = runs.folders
    if not runs.resuming:
        call.chain.measured += [folder.name for folder in runs.folders]
    with signals.deferred(), suppress(BadInput):
        if records := runs.records():
            show_runs(records, runs.folders, call.runtime.console)
            call.runtime.console.summarise(runs_summary(records))
            return records[0].as_json() if len(records) == 1 else [record.as_json() for record in records]
    return None
