"""The `bench` task."""

import dataclasses
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from nightbench.cli.lifecycle import Call
from nightbench.errors import BadInput
from nightbench.guard import signals
from nightbench.guard.leftovers import finish_earlier_cleanups
from nightbench.pipeline import run_chain
from nightbench.plan import BenchRequest, make_plan
from nightbench.publish.history import stored_run
from nightbench.results.store import read_run
from nightbench.specs.documents import is_path
from nightbench.specs.settings import load_settings
from nightbench.steps.resume import resumed_request
from nightbench.steps.runs import Runs
from nightbench.steps.upload import checked_destinations, history_destinations

# Settings that bear on the numbers. `--resume` takes them from the run, unless they are given again.
_REMEMBERED = ("device", "installer", "tune", "gpus", "clock", "app_clocks", "power_limit")


def complete_flags(flags: dict[str, Any]) -> dict[str, Any]:
    if not flags["resume"]:
        return flags
    settings = load_settings(flags)
    folder = stored_run(flags["resume"], settings)
    request = read_run(folder)["request"]
    if not request:
        raise BadInput(f"the run {folder.name} was read from another tool's output, so there is nothing to resume")
    flags = flags | {name: value for name, value in request["flags"].items() if not flags.get(name)}
    flags |= {
        "resume": str(folder),
        "results": settings.remote_results or str(folder.parent),
        "upload": settings.upload,
    }
    flags |= {name: _absolute(flags[name]) for name in ("env", "python")} | {
        "suite": list(map(_absolute, flags["suite"]))
    }
    # The run's relative paths start where it was started.
    with suppress(OSError):
        os.chdir(request["cwd"])
    return flags


def _absolute(name: str | None) -> str | None:
    return os.path.abspath(name) if name and is_path(name) and os.path.exists(name) else name


def bench(call: Call) -> None:
    flags, runtime = call.flags, call.runtime
    request = BenchRequest.from_flags(flags)
    resuming = Path(flags["resume"]) if flags["resume"] else None
    resumed = read_run(resuming) if resuming else None
    plan = make_plan(resumed_request(resumed, request) if resumed else request, runtime)
    destinations = checked_destinations(runtime.settings.upload, flags, runtime) + history_destinations(runtime)
    for destination in destinations:
        destination.check_workloads({case.suite.file.workload for case in plan.cases})
    plan = dataclasses.replace(plan, destinations=destinations)
    if call.only_plans:
        from nightbench.steps.preview import preview_chain

        call.show_plan(preview_chain(plan, resumed, runtime))
        return
    finish_earlier_cleanups(runtime.guard, runtime.settings.state_dir, runtime.console)
    runs = Runs(plan, {name: flags[name] for name in _REMEMBERED if flags[name]}, runtime, resuming)
    ending = None
    try:
        run_chain(plan, runs, runtime)
    except BaseException as error:
        ending = error
        raise
    finally:
        with signals.deferred():
            runs.release(ending)
            runs.show()
            if runs.opened:
                records = runs.records()
                runtime.console.document(records[0] if len(records) == 1 else records)
