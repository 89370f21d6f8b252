"""The `bench` task."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, EnvironmentFailure, Failure, Interrupted, carrying
from nightbench.tasks.options import Switch, Value
from nightbench.tasks.shared import Date, FailOn, Measuring, Offline, Uploads

if TYPE_CHECKING:
    from nightbench.measure.request import Request
    from nightbench.measure.runs import Runs
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Bench(Date, Offline, Measuring, Uploads, FailOn):
    """Build, download, convert, tune, measure, upload and clean up.

    Example: bench --env pinned --suite llama
    """

    makes_runs = True

    env: Value = Value("The env spec to build: a name, a file or a run's lock (default: pinned).")
    resume: Value = Value("Finish the cases that this run left: its id, its folder, or `latest`.")
    skip_finished: Switch = Switch("Skip cases that a stored run finished with the same packages and hardware.")
    shard: Value = Value("I/N: run the I-th of N parts of the cases.")
    machine: Value = Value("The machine's name in a matrix, for `merge`.")
    job_id: Value = Value("v3: the CI job's number (default: one derived from the run).")

    def request(self) -> Request:
        return dataclasses.replace(
            super().request(), date=self.date, skip_finished=self.skip_finished, shard=self.shard, machine=self.machine
        )

    def check_files(self, settings: Settings) -> None:
        from nightbench.formats.destination import Destination
        from nightbench.measure.plan import load_request

        for url in settings.upload:
            Destination.parse(url, self.given())
        if not self.resume:
            load_request(self.request(), settings.root)


def bench(options: Bench, call: Call) -> object:
    from nightbench.measure.measure import measure
    from nightbench.measure.preview import preview_chain
    from nightbench.measure.resume import resumed_request
    from nightbench.measure.runs import Runs, store_unbuilt
    from nightbench.measure.sides import prepare
    from nightbench.measure.upload import checked_destinations, history_destinations, upload_runs
    from nightbench.measure.workbench import Workbench
    from nightbench.model.verdict import with_mutes
    from nightbench.report.verdicts import show_verdicts
    from nightbench.tasks.exit_codes import raise_for_failed_cases, raise_for_verdicts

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
        sides, runs = prepare(plan, runtime.settings), Runs(runtime, resuming=resuming)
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
    from nightbench.base import signals
    from nightbench.report.markdown import runs_summary
    from nightbench.report.table import show_runs

    call.chain.made = runs.folders
    if not runs.resuming:
        call.chain.measured += [folder.name for folder in runs.folders]
    with signals.deferred(), suppress(BadInput):
        if records := runs.records():
            show_runs(records, runs.folders, call.runtime.console)
            call.runtime.console.summarise(runs_summary(records))
            return records[0].as_json() if len(records) == 1 else [record.as_json() for record in records]
    return None
