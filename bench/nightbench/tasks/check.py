"""The `check` task."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, carrying
from nightbench.tasks.history import History
from nightbench.tasks.options import Switch
from nightbench.tasks.shared import Budget, FailOn, Format

if TYPE_CHECKING:
    from nightbench.guard.runtime import Runtime
    from nightbench.judge.night import Night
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
    from nightbench.investigate.checking import add_causes
    from nightbench.report.incidents import check_document, check_markdown, show_check
    from nightbench.tasks.exit_codes import raise_for_verdicts

    runtime, found = call.runtime, options.judge(call)
    night = found.night
    if options.plan and (doing := [name for name in ("confirm", "accept") if name in options.given()]):
        series = [change.verdict.series for incident in night.standing for change in incident.standing]
        series += [f"{judged.line.history.series(None)} (overdue)" for judged in night.overdue() if options.accept]
        return call.show_plan({" and ".join(doing): series or ["nothing"]})
    if options.confirm:
        from nightbench.investigate.confirming import confirm

        confirm(night, runtime)
    add_causes(night, runtime)
    show_check(night, runtime.console)
    if options.format == "markdown":
        runtime.console.text_document(check_markdown(night))
    with carrying(check_document(night)) as document:
        if options.accept:
            _accept(night, runtime)
        else:
            raise_for_verdicts(found.verdicts_to_answer_for, runtime.settings.fail_on)
        found.require_an_answer()
    return document


def _accept(night: Night, runtime: Runtime) -> None:
    from nightbench.history.notes import save_acceptances
    from nightbench.measure.upload import send_unsent
    from nightbench.model.incident import Kind

    if acceptances := night.to_accept():
        save_acceptances(acceptances, runtime)
    send_unsent(runtime)
    retired = sum(acceptance.kind is Kind.OVERDUE for acceptance in acceptances)
    series = {(found.series, found.branch) for found in acceptances if found.kind is not Kind.OVERDUE}
    runtime.console.line(f"Accepted: {len(series)}" + (f". Retired until they run again: {retired}" if retired else ""))
