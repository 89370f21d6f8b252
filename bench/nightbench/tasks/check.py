"""The `check` task."""

from nightbench.base.errors import carrying
from nightbench.guard.runtime import Runtime
from nightbench.history.notes import save_acceptances
from nightbench.investigate.checking import add_causes
from nightbench.judge.night import Night
from nightbench.measure.upload import send_unsent
from nightbench.model.incident import Kind
from nightbench.report.incidents import check_document, check_markdown, show_check
from nightbench.tasks.chain import Call
from nightbench.tasks.exit_codes import raise_for_verdicts
from nightbench.tasks.flags import Check


def check(options: Check, call: Call) -> object:
    runtime, found = call.runtime, options.judge(call)
    night = found.night
    if isinstance(options.accept, str):
        night.show_only(options.accept)
    if options.plan and (doing := [name for name in ("confirm", "accept") if name in options.given()]):
        series = [change.verdict.series for incident in night.standing for change in incident.standing]
        series += [
            f"{judged.line.history.series(None)} (overdue)" for judged in night.overdue() if options.accept is True
        ]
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
            _accept(night, options.accept is True, runtime)
        else:
            raise_for_verdicts(found.verdicts_to_answer_for, runtime.settings.fail_on)
        found.require_an_answer()
    return document


def _accept(night: Night, is_all: bool, runtime: Runtime) -> None:
    if acceptances := night.to_accept(is_all):
        save_acceptances(acceptances, runtime)
    send_unsent(runtime)
    retired = sum(acceptance.kind is Kind.OVERDUE for acceptance in acceptances)
    series = {(found.series, found.branch) for found in acceptances if found.kind is not Kind.OVERDUE}
    runtime.console.line(f"Accepted: {len(series)}" + (f". Retired until they run again: {retired}" if retired else ""))
