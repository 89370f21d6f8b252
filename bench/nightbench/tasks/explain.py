"""The `explain` task."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, RunFailure, carrying, suggest
from nightbench.tasks.compare import TwoSides, comparison_of
from nightbench.tasks.options import Commas, Value

if TYPE_CHECKING:
    from nightbench.model.verdict import Verdict
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Explain(TwoSides):
    """Say why one side is slower than another.

    Example: explain --base date:2026-12-01 --head date:yesterday --env nightly-cpu --suite micro
    """

    out: Value = Value("A folder for a report to file upstream, with locks, traces and a script.")
    fail_on: Commas = Commas("The verdicts that exit 9 (default: none).")

    @property
    def folder(self) -> Path | None:
        return Path(self.out).expanduser().absolute() if self.out else None

    def check(self, settings: Settings) -> None:
        from nightbench.base.files import nearest_existing

        super().check(settings)
        if self.folder and not (existing := nearest_existing(self.folder)).is_dir():
            raise BadInput(f"--out takes a folder, and {existing} is a file")


def explain(options: Explain, call: Call) -> object:
    from nightbench.investigate.explaining import explain_runs
    from nightbench.investigate.filing import write_report
    from nightbench.measure.request import Stored
    from nightbench.model.verdict import any_matches
    from nightbench.report.explanations import describe_cases
    from nightbench.tasks.exit_codes import raise_for_verdicts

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
