"""The `explain` task."""

from nightbench.base.errors import BadInput, RunFailure, carrying, suggest
from nightbench.investigate.explaining import explain_runs
from nightbench.investigate.filing import write_report
from nightbench.measure.request import Stored
from nightbench.model.verdict import Verdict, any_matches
from nightbench.report.explanations import describe_cases
from nightbench.tasks.chain import Call
from nightbench.tasks.compare import comparison_of
from nightbench.tasks.exit_codes import raise_for_verdicts
from nightbench.tasks.flags import Explain


def explain(options: Explain, call: Call) -> object:
    comparison, runtime = comparison_of(options, call), call.runtime
    planned = {"report": [f"write it to {options.folder}"]} if options.folder else {}
    if isinstance(comparison, dict):
        return call.show_plan(comparison | planned)
    # Stored runs have all their cases, whatever --only says.
    verdicts = [verdict for verdict in comparison.verdicts if any_matches(_names_of(verdict), options.only or ["*"])]
    if comparison.verdicts and not verdicts:
        names = [verdict.case for verdict in comparison.verdicts[:50]]
        raise BadInput(f"--only '{options.only[0]}' matches no case. {suggest(options.only[0], names)}")
    base, head = map(Stored, comparison.folders, (comparison.base, comparison.head))
    found = explain_runs(base, head, verdicts, runtime)
    with carrying(found.as_json()) as document:
        if not found.cases:
            raise RunFailure("there is nothing to explain: no case ran with a metric that has a direction")
        runtime.console.line("\n".join(describe_cases(found.cases)))
        if planned and options.plan:
            return call.show_plan(planned)
        if options.folder:
            document["report"] = str(write_report(options.folder, base, head, found.cases, runtime))
            runtime.console.line(f"\nThe report is in {document['report']}")
        raise_for_verdicts(verdicts, runtime.settings.fail_on if options.fail_on else ())
    return document


def _names_of(verdict: Verdict) -> list[str]:
    """A part goes by the name of its whole too."""
    whole = verdict.case.partition("/")[0]
    return [verdict.suite, verdict.case, whole, f"{verdict.suite}/{verdict.case}", f"{verdict.suite}/{whole}"]
