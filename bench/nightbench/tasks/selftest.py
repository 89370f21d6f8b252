"""The `selftest` task."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, GpuFailure, carrying
from nightbench.tasks.options import Value
from nightbench.tasks.shared import Device, Installer, Results, Tuning

if TYPE_CHECKING:
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Selftest(Device, Installer, Tuning, Results):
    """Prove that the timers, the flags and the shipped workloads work on this machine.

    Example: selftest --env pinned --tune require
    """

    env: Value = Value("The env spec to check (default: pinned).")
    python: Value = Value("Check this interpreter as it is, instead of building an environment.")
    tune: Value = Value("`require` also locks the clock, checks it under load, and restores it (default: off).")

    def check(self, settings: Settings) -> None:
        if self.env and self.python:
            raise BadInput("give --env, which builds an environment, or --python, which uses one as it is; not both")
        if (self.clock or self.app_clocks or self.power_limit) and self.tune != "require":
            raise BadInput("selftest sets a clock or a power limit only with `--tune require`. Add that")


def selftest(options: Selftest, call: Call) -> object:
    from nightbench.investigate.selftest.checks import CHECKS
    from nightbench.investigate.selftest.running import RESULTS, CheckStatus, trials_on
    from nightbench.machine.selection import select_gpus
    from nightbench.measure.plan import check_machine_fits
    from nightbench.measure.request import Request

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
