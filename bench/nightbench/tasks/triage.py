"""The `triage` task."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, carrying
from nightbench.tasks.history import History, judge_newest, with_causes
from nightbench.tasks.options import Repeated, Value
from nightbench.tasks.shared import FailOn, Format

if TYPE_CHECKING:
    from nightbench.investigate.triage import Dossier
    from nightbench.model.verdict import Verdict
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Triage(History, FailOn, Format):
    """Check the history, then confirm, bisect and explain each incident, and tell people.

    Example: triage --budget 2h --notify github
    """

    notify: Repeated = Repeated("`github`, or a URL that Apprise takes. Write a secret one as '${VARIABLE}'.")
    budget: Value = Value("How long to go on measuring, for all incidents together (default: 30m).")

    def check(self, settings: Settings) -> None:
        from nightbench.notify import open_target

        super().check(settings)
        if self.csv:
            raise BadInput("triage needs stored runs, and a CSV has none. `check --csv` judges one")
        for word in settings.notify:
            open_target(word)


def triage(options: Triage, call: Call) -> object:
    from nightbench.history.excluded import excluded_runs
    from nightbench.investigate import triage as triaging
    from nightbench.investigate.announcing import Teller
    from nightbench.investigate.endings import Endings
    from nightbench.notify import open_target
    from nightbench.tasks.exit_codes import raise_for_verdicts

    runtime, targets = call.runtime, list(map(open_target, call.runtime.settings.notify))
    checker, checks = judge_newest(options, runtime)
    checks = with_causes(checks, checker, runtime)
    work = triaging.Triage(checker.incidents(checks), runtime)
    if options.plan:
        steps = {"confirm, and bisect if it holds": work.to_confirm(), "bisect": work.to_bisect()}
        named = {title: [dossier.incident.id for dossier in dossiers] for title, dossiers in steps.items()}
        return call.show_plan(named | {"notify": [target.name for target in targets]})
    work.run()
    verdicts = [checked.verdict for checked in triaging.without_dismissed(checks, work.dossiers)]
    _show(verdicts, work.dossiers, options, call)
    # A feature branch is its author's business, unless it is asked for.
    public = [dossier for dossier in work.dossiers if options.asks_for_a_branch or not dossier.incident.branch]
    teller = Teller(public, checks, Endings(checker, set(excluded_runs(runtime.settings.results))), runtime)
    document = {
        "verdicts": [verdict.as_json() for verdict in verdicts],
        "incidents": [dossier.as_json() for dossier in work.dossiers if dossier.status != "dismissed"],
        "dismissed": [dossier.as_json() for dossier in work.dossiers if dossier.status == "dismissed"],
        "notified": teller.sent,
    }
    with carrying(document):
        teller.tell(targets)
        raise_for_verdicts(verdicts, runtime.settings.fail_on)
    return document


def _show(verdicts: list[Verdict], dossiers: list[Dossier], options: Triage, call: Call) -> None:
    from nightbench.investigate.triage import standing_incidents
    from nightbench.report.incidents import check_markdown, show_check
    from nightbench.report.triage import findings
    from nightbench.report.verdicts import wrapped

    console = call.runtime.console
    standing = standing_incidents(dossiers)
    show_check(verdicts, standing, console)
    for dossier in dossiers:
        console.line(f"\nIncident {dossier.incident.id} is {dossier.status}")
        for line in "\n".join(findings(dossier.as_json(), call.runtime.settings.results_as_flag)).splitlines():
            console.line(wrapped(line, 2))
    if options.format == "markdown":
        console.text_document(check_markdown(verdicts, standing))
