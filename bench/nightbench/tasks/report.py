"""The `report` task."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, NoRuns, failing_as, suggest
from nightbench.tasks.history import LEFT_OUT, History, judge, with_causes
from nightbench.tasks.options import Value

if TYPE_CHECKING:
    from nightbench.guard.runtime import Runtime
    from nightbench.investigate.past_comparisons import Sides
    from nightbench.judge.night import Checked, Checker
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Report(History):
    """Write the history as one HTML page, or Markdown.

    Example: report --out report.html
    """

    out: Value = Value("The file to write (default: report.html in the current folder).")
    format: Value = Value("html or markdown (default: by the file's name). Markdown with no --out is printed.")

    @property
    def kind(self) -> str:
        by_name = "markdown" if (self.out or "").lower().endswith((".md", ".markdown")) else "html"
        return "markdown" if self.format == "md" else self.format or by_name

    def check(self, settings: Settings) -> None:
        if self.kind not in ("html", "markdown"):
            raise BadInput(f"unknown format '{self.kind}'. {suggest(self.kind, ('html', 'markdown'))}")


def report(options: Report, call: Call) -> object:
    from nightbench.base import files

    runtime, kind = call.runtime, options.kind
    stored, comparisons = _stored(runtime) if kind == "html" and not options.csv else (0, [])
    try:
        checker, checks = judge(options, runtime)
    except NoRuns:
        if not comparisons:
            raise
        from nightbench.judge.night import Checker

        checker, checks = Checker([], 1, runtime.settings.min_change), []
    out = Path(options.out or "report.html").expanduser().absolute() if options.out or kind == "html" else None
    if options.plan:
        return call.show_plan({"report": [f"write {len(checks)} verdicts as {kind} to {out or 'the terminal'}"]})
    text = _text(options, checker, with_causes(checks, checker, runtime), comparisons, runtime)
    if out:
        with failing_as(BadInput, "write the report"):
            files.write_where_named(out, text)
    runtime.console.line(f"The report is in {out}" if out else text)
    if checker.runs and stored > len(checker.runs):
        runtime.console.line(f"It shows {len(checker.runs)} of {stored} runs in its history: {LEFT_OUT}.")
    return {"path": out and str(out), "format": kind, **({} if out else {"text": text})}


def _stored(runtime: Runtime) -> tuple[int, list[Sides]]:
    """The number of all runs, and the comparisons among them."""
    from nightbench.history.access import open_history
    from nightbench.investigate.past_comparisons import find_comparisons

    with open_history(runtime) as index:
        return len(index.runs()), find_comparisons(index)


def _text(options: Report, checker: Checker, checks: list[Checked], comparisons: list[Sides], runtime: Runtime) -> str:
    from nightbench.base.masking import mask
    from nightbench.history.notes import TRIAGE, Notes
    from nightbench.investigate.past_comparisons import describe_comparisons
    from nightbench.investigate.triage import Dossier, read_dossiers, standing_incidents, without_dismissed
    from nightbench.report.incidents import check_markdown
    from nightbench.report.page.document import render_page

    incidents = checker.incidents(checks)
    dossiers = list(map(Dossier, incidents)) if options.csv else read_dossiers(incidents, Notes(TRIAGE, runtime))
    checks = without_dismissed(checks, dossiers)
    if options.kind == "markdown":
        return mask(check_markdown([checked.verdict for checked in checks], standing_incidents(dossiers)))
    explanations = (dossier.bisection["explanation"] for dossier in dossiers if dossier.bisection)
    described = describe_comparisons(comparisons, {found["head"] for found in explanations if found}, runtime)
    return render_page(checker, checks, [(d.incident, d.as_json()) for d in dossiers], described, runtime)
