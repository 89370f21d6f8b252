"""The `compare` task."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, RunFailure, carrying
from nightbench.tasks.options import Options, Repeated, Value
from nightbench.tasks.shared import FailOn, Format, Measuring, Metrics, MinChange

if TYPE_CHECKING:
    from nightbench.model.run import Run
    from nightbench.model.verdict import Verdict


class Notifying(Options):
    notify: Repeated = Repeated("`github` keeps one comment on the pull request. An Apprise URL gets only bad news.")

    def check_targets(self) -> None:
        from nightbench.notify import open_target

        for word in self.notify:
            if open_target(word).name == "GitHub":
                from nightbench.notify.github import pull_request_number

                pull_request_number()

    def send(self, verdicts: Sequence[Verdict], head: Run) -> None:
        from nightbench.base import files
        from nightbench.base.errors import UploadFailure
        from nightbench.judge.checked import ALERTS
        from nightbench.notify import open_target
        from nightbench.notify.github import GitHub
        from nightbench.notify.message import Message
        from nightbench.report.verdicts import describe_change, in_order, tally, title, verdicts_markdown

        bad = [verdict for verdict in in_order(verdicts) if verdict.verdict in ALERTS and not verdict.muted]
        # Jobs that compare other suites or environments on one pull request each keep their own comment.
        asked, suites = head.request, sorted({case.suite for case in head.cases})
        topic = files.short_digest([head.environment.name, suites, asked.assignments, asked.only])
        problems = []
        for target in map(open_target, self.notify):
            try:
                if isinstance(target, GitHub):
                    target.comment(verdicts_markdown(verdicts), topic)
                elif bad:
                    text = "\n".join(
                        f"{title(v)}, {describe_change(v) if v.head is not None else v.reason}" for v in bad
                    )
                    target.open(Message(topic, f"nightbench compare: {tally(verdicts)}", text), None)
            except UploadFailure as failure:
                problems.append(str(failure))
        if problems:
            raise UploadFailure("\n".join(problems))


if TYPE_CHECKING:
    from nightbench.investigate.comparing import Comparison
    from nightbench.measure.request import Request
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call

_CHOOSE_SIDES = ("base", "head", "env", "python", "suite", "set", "only")


class TwoSides(Measuring, Metrics, MinChange):
    base: Value = Value("A run, an env spec, an interpreter, date:DAY or git:REF.")
    head: Value = Value("The same for the new side (default: --env or --python, on the working tree).")

    def check(self, settings: Settings) -> None:
        if not self.base and (self.head or not self.env):
            raise BadInput(
                f"{type(self).__name__.lower()} needs --base, or else --env alone with a spec that has a [swap]"
            )

    def check_files(self, settings: Settings) -> None:
        from nightbench.workloads.suite import load_cases

        if self.suite and not self.head:  # another side may bring suites that the working tree lacks
            load_cases(self.suite, self.set, (), settings.root, None)


class Compare(TwoSides, FailOn, Format, Notifying):
    """Say whether one side is slower than another.

    Example: compare --base git:main --suite llama
    """

    resume: Value = Value("Add pairs to the comparison that this run is a side of.")

    def check(self, settings: Settings) -> None:
        Format.check(self, settings)
        self.check_targets()
        if not self.resume:
            super().check(settings)
        elif given := [name for name in _CHOOSE_SIDES if name in self.given()]:
            raise BadInput(f"--resume measures the same sides and cases again, so it takes no --{given[0]}")


def compare(options: Compare, call: Call) -> object:
    from nightbench.investigate.explaining import with_cause
    from nightbench.judge.undecided import warnings_for
    from nightbench.model.verdict import Doubt, with_mutes
    from nightbench.report.verdicts import show_verdicts, verdicts_markdown
    from nightbench.tasks.exit_codes import raise_for_verdicts

    comparison = _resumed(options, call) if options.resume else comparison_of(options, call)
    if isinstance(comparison, dict):
        return call.show_plan(comparison)
    runtime, console, (base, head) = call.runtime, call.runtime.console, comparison.folders
    verdicts = with_mutes([with_cause(v, base, head, runtime) for v in comparison.verdicts], runtime.settings.mute)
    document = {
        "verdicts": [v.as_json() for v in verdicts],
        "base": comparison.base.id,
        "head": comparison.head.id,
    }
    with carrying(document):
        if not verdicts:
            raise RunFailure(
                "there is nothing to compare: no case ran on either side with a metric that has a direction"
            )
        for text in (*warnings_for(verdicts), *(v.reason for v in verdicts if v.doubt is Doubt.NOT_COMPARABLE)):
            console.warn(text)  # says each text once
        show_verdicts(verdicts, console)
        if options.format == "markdown":
            console.text_document(verdicts_markdown(verdicts))
        options.send(verdicts, comparison.head)
        raise_for_verdicts(verdicts, runtime.settings.fail_on)
    return document


def comparison_of(options: TwoSides, call: Call) -> Comparison | dict[str, list[str]]:
    """Stored or measured now. With --plan, what would be measured, as `Call.show_plan` takes it."""
    from nightbench.history.access import fetch_named
    from nightbench.history.store import read_run
    from nightbench.investigate.comparing import compare_requests, compare_stored
    from nightbench.investigate.sides import run_named, two_sides

    runtime = call.runtime
    words = call.with_latest(options.base), call.with_latest(options.head)
    fetch_named(words, runtime)
    folders = [run_named(word, runtime.settings.results) for word in words]
    if folders[0] and folders[1] and not options.suite:
        stored = compare_stored(read_run(folders[0]), read_run(folders[1]), runtime)
        return dataclasses.replace(stored, folders=[folders[0], folders[1]])
    base, head = two_sides(*words, options.request(), runtime)
    return _preview(base, head, call) if options.plan else _announced(compare_requests(base, head, runtime), call)


def _resumed(options: Compare, call: Call) -> Comparison | dict[str, list[str]]:
    from nightbench.investigate.comparing import compare_further
    from nightbench.investigate.sides import as_judged_before, request_again, sides_of

    folders = sides_of(call.runs_named(str(options.resume))[-1], call.runtime)
    runtime = as_judged_before(folders[1], call.runtime)
    if options.plan:
        return _preview(request_again(folders[0], runtime), request_again(folders[1], runtime), call)
    return _announced(compare_further(folders, runtime), call)


def _announced(comparison: Comparison, call: Call) -> Comparison:
    call.chain.made = list(comparison.folders)
    runs = (f"{side}: {run.id}" for side, run in (("base", comparison.base), ("head", comparison.head)))
    call.runtime.console.say("\n".join([f"the runs are stored in {call.runtime.settings.results}", *runs]))
    return comparison


def _preview(base: Request, head: Request, call: Call) -> dict[str, list[str]]:
    from nightbench.measure.preview import preview_chain
    from nightbench.measure.workbench import Workbench

    workbench, steps = Workbench(call.runtime, head), {}
    call.chain.made = []
    for name, plan in (("base", workbench.plan(base)), ("head", workbench.plan(head))):
        preview, commit = preview_chain(plan), plan.request.commit
        steps[f"{name} ({plan.request.label})"] = [f"check out {commit}"] * bool(commit) + preview["environment"]
    pairs = f"in random order, until each case is clear or {call.runtime.settings.budget:g} s are spent"
    return steps | {key: preview[key] for key in ("checkpoints", "machine", "cases")} | {"pairs": [pairs]}
