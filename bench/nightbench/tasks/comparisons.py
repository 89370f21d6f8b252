"""The tasks that measure sides against each other: `compare`, `explain` and `bisect`."""

import math
from collections.abc import Sequence
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput, RunFailure, UploadFailure, carrying, failing_as, suggest
from nightbench.base.files import short_digest
from nightbench.base.masking import mask_document
from nightbench.formats.traces import read_trace
from nightbench.history import access, store, upgrade
from nightbench.history.access import fetch_named
from nightbench.investigate import comparing, sides
from nightbench.investigate.bisection import candidates, search, trials
from nightbench.investigate.comparing import Comparison
from nightbench.investigate.confirming import with_trails
from nightbench.investigate.explaining import explain_runs, with_cause
from nightbench.investigate.filing import write_page, write_report
from nightbench.investigate.past_comparisons import keep_bisection
from nightbench.judge.causes.traces import explain_traces
from nightbench.measure.preview import preview_chain
from nightbench.measure.request import Request, Stored
from nightbench.measure.workbench import Workbench
from nightbench.model.bisection import Explanation, Progress
from nightbench.model.metrics import OUTPUT
from nightbench.model.run import Run
from nightbench.model.verdict import Verdict, any_matches, with_mutes
from nightbench.notify import github, message, open_target
from nightbench.report.explanations import describe_bisection, describe_cases, describe_traces, traces_page
from nightbench.report.verdicts import (
    describe_change,
    in_order,
    show_verdicts,
    tally,
    title,
    uncompared,
    verdicts_markdown,
    warnings_for,
)
from nightbench.tasks.chain import Call
from nightbench.tasks.exit_codes import raise_for_verdicts, raise_if_nothing_compared
from nightbench.tasks.flags import Bisect, Compare, Explain, TwoSides, is_trace
from nightbench.workloads.harness import short_names


def compare(options: Compare, call: Call) -> object:
    comparison = comparison_of(options, call, options.resume)
    if isinstance(comparison, dict):
        return call.show_plan(comparison)
    runtime, console, (base, head) = call.runtime, call.runtime.console, comparison.folders
    verdicts = with_mutes([with_cause(v, base, head, runtime) for v in comparison.verdicts], runtime.settings.mute)
    document = {"verdicts": [v.as_json() for v in verdicts], "base": comparison.base.id, "head": comparison.head.id}
    with carrying(document):
        if not verdicts:
            raise RunFailure("there is nothing to compare: no case ran with a metric that has a direction")
        for text in (*warnings_for(verdicts), *uncompared(verdicts)):
            console.warn(text)  # says each text once
        show_verdicts(verdicts, console)
        if options.format == "markdown":
            console.text_document(verdicts_markdown(verdicts))
        if options.notify:
            _notify(options.notify, verdicts, comparison.head)
        raise_for_verdicts(verdicts, runtime.settings.fail_on)
        raise_if_nothing_compared(verdicts)
    return document


def _notify(targets: Sequence[str], verdicts: Sequence[Verdict], head: Run) -> None:
    bad = [verdict for verdict in in_order(verdicts) if verdict.verdict.is_bad and not verdict.muted]
    items = [
        message.Item(v.verdict.capitalize(), [f"{title(v)},", describe_change(v) if v.head is not None else v.reason])
        for v in bad
    ]
    # Jobs that compare other suites or environments on one pull request each keep their own comment.
    suites, problems = sorted({case.suite for case in head.cases}), []
    topic = short_digest([head.environment.name, suites, head.request.assignments, head.request.only])
    for target in map(open_target, targets):
        try:
            if isinstance(target, github.GitHub):
                target.comment(verdicts_markdown(verdicts), topic)
            elif bad:
                target.open(message.Message(topic, f"nightbench compare: {tally(verdicts)}", items), None)
        except UploadFailure as failure:
            problems.append(str(failure))
    if problems:
        raise UploadFailure("\n".join(problems))


def comparison_of(options: TwoSides, call: Call, resume: str | None = None) -> Comparison | dict[str, list[str]]:
    """Stored or measured now. With --plan, what would be measured, as `Call.show_plan` takes it."""
    runtime, resumed = call.runtime, list[Path]()
    if resume:
        resumed = sides.runs_of_comparison(call.runs_named(resume)[-1], runtime)
        runtime = sides.as_judged_before(resumed[1], runtime)
        base, head = (sides.request_again(folder, runtime) for folder in resumed)
    else:
        words = call.with_latest(options.base), call.with_latest(options.head)
        fetch_named(words, runtime)
        stored = [folder for word in words if (folder := sides.run_named(word, runtime.settings.results))]
        if len(stored) == 2 and not options.suite:
            return comparing.compare_stored(stored, runtime)
        base, head = sides.two_sides(*words, options.request(), runtime)
    if options.plan:
        return _preview(base, head, call)
    found = comparing.compare_requests(base, head, runtime, adding_to=resumed)
    call.chain.made = list(found.folders)
    runtime.console.say(
        f"the runs are stored in {found.folders[0].parent}\nbase: {found.base.id}\nhead: {found.head.id}"
    )
    return found


def _preview(base: Request, head: Request, call: Call) -> dict[str, list[str]]:
    workbench, steps = Workbench(call.runtime, head), {}
    call.chain.made = []
    for name, plan in (("base", workbench.plan(base)), ("head", workbench.plan(head))):
        preview, commit = preview_chain(plan), plan.request.commit
        checkout = [f"check out {commit}"] if commit else []
        laid = [f"lay {plan.package.label} over it"] if plan.package else []
        steps[f"{name} ({plan.request.label})"] = checkout + preview["environment"] + laid
    pairs = f"in random order, until each case is clear or {call.runtime.settings.budget:g} s are spent"
    return steps | {key: preview[key] for key in ("checkpoints", "machine", "servers", "cases")} | {"pairs": [pairs]}


def explain(options: Explain, call: Call) -> object:
    if is_trace(options.base):
        return _explain_traces(options, call)
    comparison, runtime = comparison_of(options, call), call.runtime
    planned = {"report": [f"write it to {options.folder}"]} if options.folder else {}
    if isinstance(comparison, dict):
        return call.show_plan(comparison | planned)
    # Stored runs have all their cases, whatever --only says.
    verdicts = [verdict for verdict in comparison.verdicts if any_matches(_names_of(verdict), options.only or ["*"])]
    if comparison.verdicts and not verdicts:
        names = [verdict.case for verdict in comparison.verdicts[:50]]
        raise BadInput(f"--only '{options.only[0]}' matches no case. {suggest(options.only[0], names)}")
    if OUTPUT in options.metric and comparison.base.group != comparison.head.group and not options.plan:
        comparison, verdicts = with_trails(comparison, verdicts, runtime)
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


def _explain_traces(options: Explain, call: Call) -> object:
    runtime, paths = call.runtime, [Path(str(word)).expanduser() for word in (options.base, options.head)]
    if options.plan:
        return call.show_plan({"read and compare": list(map(str, paths))})
    base, head = map(read_trace, paths)
    verdict, case = explain_traces(base, head, runtime.settings.min_change)
    totals = {"base": base.totals, "head": head.totals}
    document = Explanation(cases=[case], base=base.totals.file, head=head.totals.file).as_json()
    with carrying(document | {"traces": {side: each.as_json() for side, each in totals.items()}}) as document:
        runtime.console.line("\n".join([*describe_traces(totals), *describe_cases([case])]))
        if options.folder:
            document["report"] = str(write_page(options.folder, traces_page(totals, case), {}))
            runtime.console.line(f"\nThe report is in {document['report']}")
        raise_for_verdicts([verdict], runtime.settings.fail_on if options.fail_on else ())
        if options.fail_on:
            raise_if_nothing_compared([verdict])
    return document


def _names_of(verdict: Verdict) -> list[str]:
    """A part goes by the name of its whole too."""
    whole = verdict.case.partition("/")[0]
    return [
        verdict.suite,
        *short_names(verdict.case),
        whole,
        f"{verdict.suite}/{verdict.case}",
        f"{verdict.suite}/{whole}",
    ]


def bisect(options: Bisect, call: Call) -> object:
    runtime, request, results = call.runtime, options.request(), call.runtime.settings.results
    good, bad = (str(call.with_latest(word)) for word in (options.good, options.bad))
    access.fetch_named([good, bad], runtime)
    between = candidates.list_candidates(good, bad, request, runtime)
    first, *_, last = names = [candidate.label for candidate in between]
    path = results / ".bisections" / f"{files.short_digest([first, last, request.as_asked(), *options.metric])}.json"
    progress = upgrade.read(Progress, path).resumed() if path.exists() else Progress()
    if options.plan:
        steps = math.ceil(math.log2(len(between) - 1))
        lines = [f"{name}: {progress.marks[name]}" if name in progress.marks else name for name in names]
        below = ["explain the difference", "swap the packages that differ", "set changed defaults back"]
        below += ["try the files that differ", "bisect the package's commits"]
        return call.show_plan({f"build the two ends, then about {steps} of the others": lines, "then": below})

    def save(now: Progress) -> None:
        with failing_as(RunFailure, f"write {path}"):
            store.make_results_folder(results)
            path.parent.mkdir(exist_ok=True)
            files.write_json(path, mask_document(now.as_json()))

    if progress.target:
        runtime.console.say(f"going on from {path}, with {len(progress.marks)} candidates known")
    found = search.Search(between, trials.Tracer(progress, save, runtime, math.inf), asked=request).run()
    runtime.console.line("\n".join(["", *describe_bisection(found, runtime.settings.results_as_flag)]))
    keep_bisection(found, runtime)
    path.unlink()
    return found.as_json()
