"""The `explain` task."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, RunFailure, carrying
from nightbench.tasks.compare import TwoSides, comparison_of
from nightbench.tasks.options import Commas, Value

if TYPE_CHECKING:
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
    from nightbench.investigate.explaining import chosen, document_of, explain_runs
    from nightbench.measure.request import Stored
    from nightbench.report.explanations import explanations_text
    from nightbench.tasks.exit_codes import raise_for_verdicts

    comparison, runtime = comparison_of(options, call), call.runtime
    if isinstance(comparison, dict):
        return call.show_plan(comparison | ({"report": [f"write it to {options.folder}"]} if options.out else {}))
    base, head = map(Stored, comparison.folders, (comparison.base, comparison.head))
    verdicts = chosen(comparison.verdicts, options.only)
    explanations = explain_runs(base, head, verdicts, runtime)
    with carrying(document_of(base, head, explanations)) as document:
        if not explanations:
            raise RunFailure("there is nothing to explain: no case ran with a metric that has a direction")
        runtime.console.line(explanations_text(document["cases"]))
        if options.folder and options.plan:
            return call.show_plan({"report": [f"write it to {options.folder}"]})
        if options.folder:
            from nightbench.investigate.filing import write_report

            document["report"] = str(write_report(options.folder, base, head, explanations, runtime))
            runtime.console.line(f"\nThe report is in {document['report']}")
        raise_for_verdicts(verdicts, runtime.settings.fail_on if options.fail_on else ())
    return document
