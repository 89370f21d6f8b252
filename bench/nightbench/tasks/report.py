"""The `report` task."""

from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput, NoRuns, failing_as
from nightbench.base.masking import mask
from nightbench.guard.runtime import Runtime
from nightbench.history.access import open_history
from nightbench.investigate.checking import LEFT_OUT, add_causes
from nightbench.investigate.past_comparisons import Sides, describe_comparisons, find_comparisons
from nightbench.judge.incidents import hold_back_dismissed
from nightbench.judge.night import Night, Rules
from nightbench.judge.where import Where
from nightbench.model.series import Histories
from nightbench.report.incidents import check_markdown
from nightbench.report.page.document import render_page
from nightbench.report.values import has_run
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Report


def report(options: Report, call: Call) -> object:
    runtime, kind, stored, comparisons = call.runtime, options.kind, 0, []
    if kind == "html" and not options.csv:
        with open_history(runtime) as index:
            stored, comparisons = len(index.runs()), find_comparisons(index)
    try:
        night = options.judge(call, whole=True).night
    except NoRuns:
        if not comparisons:
            raise
        night = Night(Histories([], []), Rules(0, runtime.settings.min_change, where=Where(options.where)), None)
    out = Path(options.out or "report.html").expanduser().absolute() if options.out or kind == "html" else None
    if options.plan:
        return call.show_plan({"report": [f"write {len(night.checks)} verdicts as {kind} to {out or 'the terminal'}"]})
    text = _text(kind, night, comparisons, runtime)
    if out:
        with failing_as(BadInput, "write the report"):
            files.write_where_named(out, text)
    runtime.console.line(f"The report is in {out}" if out else text)
    if night.runs and stored > len(night.runs):
        runtime.console.line(f"It shows {len(night.runs)} of {stored} runs in its history: {LEFT_OUT}.")
    return {"path": out and str(out), "format": kind, **({} if out else {"text": text})}


def _text(kind: str, night: Night, comparisons: list[Sides], runtime: Runtime) -> str:
    add_causes(night, runtime)
    hold_back_dismissed(night)
    if kind == "markdown":
        return mask(check_markdown(night))
    bisections = filter(None, (incident.findings.bisection for incident in night.shown))
    cited = {bisection.explanation.head for bisection in bisections if bisection.explanation}
    comparisons = [sides for sides in comparisons if has_run(night.rules.where, sides[1])]
    return render_page(night, describe_comparisons(comparisons, cited, runtime), runtime)
