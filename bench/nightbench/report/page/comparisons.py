"""A stored comparison, as the page shows it."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from nightbench.base.files import short_digest
from nightbench.base.words import listed
from nightbench.judge.cold_pairs import compile_phases, entries_for
from nightbench.judge.pairs import Pairs, Process
from nightbench.model.bisection import Bisection, ExplainedCase
from nightbench.model.metrics import comes_and_goes
from nightbench.model.run import CaseRecord, Run, RunStatus, Status
from nightbench.model.series import RunInfo
from nightbench.model.verdict import CauseKind, Outcome, Verdict, differing_packages, on_figures
from nightbench.report import verdicts as text
from nightbench.report.explanations import describe_bisection, describe_culprit, remarks
from nightbench.report.page.details import packed
from nightbench.report.page.verdicts import describe_verdict, tone_of

_MOST_NAMED, _MOST_LEADS = 5, 3
_Entries = dict[tuple[str, str], list[CaseRecord]]  # of one side, by suite and case


def comparison_outline(base: RunInfo, head: RunInfo) -> dict[str, Any]:
    """All that the index knows of it."""

    def side(run: RunInfo) -> dict[str, Any]:
        variant = "" if run.variant in ("base", "head") else run.variant
        words = [run.env, variant, run.sha and f"at {run.sha[:10]}", "with uncommitted changes" if run.dirty else ""]
        return {"id": run.id, "about": " ".join(filter(None, words)), "hardware": run.hardware}

    return {"id": head.id, "time": head.time, "sides": [side(base), side(head)]}


def comparison_results(
    base: Run, head: Run, verdicts: Sequence[Verdict], cases: Sequence[ExplainedCase], store_flags: Sequence[str]
) -> dict[str, Any]:
    sides, is_cut_short = (_by_case(base), _by_case(head)), head.status is RunStatus.INTERRUPTED
    is_open = any(v.verdict is Outcome.INCONCLUSIVE and v.has_compared for v in verdicts)
    can_go_on = (is_cut_short or is_open) and (head.purpose or "compare") == "compare"
    left = dict.fromkeys(case.title for case in head.cases if case.status.is_unfinished)
    why = (head.error or "it did not end") + (f". Not finished: {listed(left, _MOST_NAMED)}" if left else "")
    asked = [(_name(run), run.environment.name, run.request.assignments) for run in (base, head)]
    return _finding(verdicts, cases, is_cut_short) | {
        "topic": short_digest([asked, head.source.branch, head.hardware()]),  # equal where the same was asked again
        "names": [_name(base), _name(head)],
        "peculiar": [[f"--set {each}" for each in run.request.assignments] for run in (base, head)],
        "repeats": [base.request.repeats, head.request.repeats],
        "tally": text.tally(verdicts),
        "interrupted": is_cut_short and why,
        "resume": can_go_on and shlex.join(["nightbench", "compare", "--resume", head.id, *store_flags]),
        "caveats": [*text.caveats(verdicts), *text.uncompared(verdicts)],
        "packages": text.package_changes(differing_packages(base.environment.packages, head.environment.packages)),
        "verdicts": [_row(verdict, sides) for verdict in text.in_order(verdicts)],
        "causes": [_causes(case, sides) for case in cases],
    }


def culprit_of(found: Bisection) -> dict[str, Any]:
    return {"culprit": describe_culprit(found), "subject": found.subject, "files": found.culprit.files}


def bisection_results(found: Bisection) -> dict[str, Any]:
    """For the comparison with which `bisect` ended, which has the explanation already."""
    lines = describe_bisection(found.model_copy(update={"explanation": None}), ())
    return culprit_of(found) | {"bisection": "\n".join(lines)}


def _name(run: Run) -> str | None:
    """As the terminal called the side. None where its environment and its commit say all that is known."""
    asked = run.request
    return asked.label or asked.repeats or (asked.package and asked.package.label) or None


def _leads(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """The worst of each kind of bad news, so that more memory hides no slowdown. Without any, the largest gain."""
    if worst := text.worst_of(verdicts):
        bad = [worst, *(verdict for verdict in text.in_order(verdicts) if tone_of(verdict) == "bad")]
        by_word: dict[str, Verdict] = {}
        for verdict in bad:
            by_word.setdefault(text.news_word(verdict), verdict)
        return list(by_word.values())[:_MOST_LEADS]
    gains = (v for v in verdicts if v.verdict is Outcome.IMPROVED or (text.looks_of(v) and not v.doubt))
    return sorted(gains, key=lambda verdict: -verdict.severity)[:1]


def _describe_lead(lead: Verdict, cases: Sequence[ExplainedCase]) -> dict[str, Any]:
    own = (case for case in cases if (case.suite, case.case, case.metric) == (lead.suite, lead.case, lead.metric))
    causes = (c.text for case in own for c in case.causes if c.kind is not CauseKind.PACKAGE and c.text != lead.reason)
    return describe_verdict(lead) | {"flags": list(lead.flags.items()), "cause": next(causes, None)}


def _finding(verdicts: Sequence[Verdict], cases: Sequence[ExplainedCase], is_cut_short: bool) -> dict[str, Any]:
    """What the comparison has found, in a line. `leads` are the verdicts that it is about."""
    if leads := _leads(verdicts):
        parts = (filter(None, (f"{text.news_word(v)}: {text.title(v)}", text.size_of(v))) for v in leads)
        return {
            "finding": "; ".join(map(", ".join, parts)),
            "tone": tone_of(leads[0]),
            "leads": [_describe_lead(lead, cases) for lead in leads],
        }
    figures = on_figures(verdicts)
    titles = listed(dict.fromkeys(map(text.title, verdicts)), 2)
    if is_cut_short:
        return {"finding": "interrupted before a finding", "tone": "warn"}
    if not any(verdict.has_compared for verdict in figures):
        return {"finding": f"nothing was compared: {titles or 'no case ran'}", "tone": "warn"}
    if any(verdict.verdict is Outcome.INCONCLUSIVE and verdict.has_compared for verdict in verdicts):
        return {"finding": f"no change is shown, but one is not ruled out: {titles}", "tone": "plain"}
    is_muted = any(verdict.verdict.is_news for verdict in verdicts)
    return {"finding": f"no change{' but a muted one' if is_muted else ''}: {titles}", "tone": "good"}


def _by_case(run: Run) -> _Entries:
    found = defaultdict(list)
    for entry in run.cases:
        if entry.status is Status.OK:
            found[entry.suite, entry.name].append(entry)
    return found


def _measuring(metric: str | None, case: tuple[str, str], sides: Sequence[_Entries]) -> list[list[CaseRecord]]:
    """Each side's entries that count for the metric."""
    name = metric or ""
    return [
        [e for e in entries_for(name, side[case]) if name in e.metrics and e.metrics[name].samples] for side in sides
    ]


def _row(verdict: Verdict, sides: Sequence[_Entries]) -> dict[str, Any]:
    """A side's level in each pair is as the verdict took it: without the time lost to other programs."""
    entries = _measuring(verdict.metric, (verdict.suite, verdict.case), sides)
    processes = [[Process.of(entry, verdict.metric or "", verdict.unit) for entry in own] for own in entries]
    pairs = None if verdict.exact or verdict.base is None else Pairs.of(processes, "lower", 0, 0)
    return describe_verdict(verdict) | {
        "suite": verdict.suite,
        "case": verdict.case,
        "title": text.title(verdict),
        "ratio": verdict.ratio,
        "interval": verdict.interval,
        "range": "exact" if verdict.exact else text.interval_of(verdict),
        "flags": list(verdict.flags.items()),
        "pairs": list(map(packed, pairs.values if pairs else [[], []])),
    }


def _causes(case: ExplainedCase, sides: Sequence[_Entries]) -> dict[str, Any]:
    compiling = _measuring(case.metric, (case.suite, case.case), sides) if comes_and_goes(case.metric or "") else []
    return {
        "title": f"{case.title}: {case.metric}",
        "causes": [cause.text for cause in case.causes],
        "remarks": list(remarks(case)),
        "phases": list(map(compile_phases, compiling)),
        "functions": [function.as_json() for function in case.functions if function.diff],
    }
