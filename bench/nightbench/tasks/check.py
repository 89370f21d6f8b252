"""The `check` task."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nightbench.base.errors import BadInput, carrying
from nightbench.tasks.history import History, judge_newest, with_causes
from nightbench.tasks.options import Switch
from nightbench.tasks.shared import Budget, FailOn, Format

if TYPE_CHECKING:
    from nightbench.guard.runtime import Runtime
    from nightbench.judge.night import Checked
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Check(History, Budget, FailOn, Format):
    """Judge the newest runs against their history.

    Example: check --last 3
    """

    confirm: Switch = Switch("Rebuild the earlier environment, and measure the suspects in pairs.")
    accept: Switch = Switch("Acknowledge what is reported, so that it does not alert again.")

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if self.csv and (self.confirm or self.accept):
            raise BadInput("--confirm and --accept need stored runs, and a CSV has none")


def check(options: Check, call: Call) -> object:
    from nightbench.report.incidents import check_markdown, show_check
    from nightbench.tasks.exit_codes import raise_for_verdicts

    runtime = call.runtime
    checker, checks = judge_newest(options, runtime)
    if options.plan and (doing := ["confirm"] * options.confirm + ["accept"] * options.accept):
        series = [*_acceptances(checks), *(checker.retirements() if options.accept else ())]
        return call.show_plan({" and ".join(doing): series or ["nothing"]})
    if options.confirm:
        from nightbench.investigate.confirming import confirm

        checks = confirm(checks, runtime)
    checks = with_causes(checks, checker, runtime)
    verdicts, incidents = [checked.verdict for checked in checks], checker.incidents(checks)
    show_check(verdicts, incidents, runtime.console)
    if options.format == "markdown":
        runtime.console.text_document(check_markdown(verdicts, incidents))
    document = {"verdicts": [v.as_json() for v in verdicts], "incidents": [i.as_json() for i in incidents]}
    with carrying(document):
        if options.accept:
            _accept(_acceptances(checks), checker.retirements(), runtime)
        else:
            raise_for_verdicts(verdicts, runtime.settings.fail_on)
    return document


def _acceptances(checks: list[Checked]) -> dict[str, dict[str, Any]]:
    """A series' newest shift covers those before it."""
    alerts = (alert for checked in checks for alert in (*checked.older, checked))
    return {alert.verdict.series: alert.acceptance for alert in alerts if alert.acceptance}


def _accept(entries: dict[str, dict[str, Any]], retired: dict[str, dict[str, Any]], runtime: Runtime) -> None:
    from nightbench.history.accepted import save_accepted
    from nightbench.history.access import share

    if entries or retired:
        share([save_accepted(entries | retired, runtime.settings.results)], runtime)
    runtime.console.line(
        f"Accepted: {len(entries)}" + f". Retired until they run again: {len(retired)}" * bool(retired)
    )
