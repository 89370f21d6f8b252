"""The `selftest` task."""

from nightbench.base.errors import GpuFailure, carrying
from nightbench.investigate.selftest.checks import CHECKS
from nightbench.investigate.selftest.running import RESULTS, CheckStatus, trials_on
from nightbench.machine.selection import select_gpus
from nightbench.measure.plan import check_machine_fits
from nightbench.measure.request import Request
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Selftest


def selftest(options: Selftest, call: Call) -> object:
    if options.plan:
        return call.show_plan({"checks": [f"{c.name}: {c.seconds:g} s, plus any time left over" for c in CHECKS]})
    # Only the flag may change a GPU: a project's `tune` setting is meant for its nightly runs.
    runtime, console = call.runtime.with_settings(tune=options.tune or "off"), call.runtime.console
    check_machine_fits(None, select_gpus(runtime), runtime)
    with trials_on(Request(options.env, options.python), runtime) as trials, carrying({"checks": trials.results}):
        try:
            for check in CHECKS:
                trials.make(check)
        finally:
            console.line()
            console.line(", ".join(f"{name} {value}" for name, value in trials.subject.items() if value))
            console.table(("check", "status", "detail"), [list(result.values()) for result in trials.results])
            console.line(f"The logs, and all readings in {RESULTS}, are in {trials.runner.run.folder}")
    with carrying({"checks": trials.results}) as document:
        if failed := [result["name"] for result in trials.results if result["status"] == CheckStatus.FAILED]:
            raise GpuFailure(f"these checks failed: {', '.join(failed)}")
    return document
