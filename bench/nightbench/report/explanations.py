"""What `explain` and `bisect` have found, as text."""

import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from nightbench.base.words import counted
from nightbench.model.bisection import Bisection, CommitRange, ExplainedCase
from nightbench.model.evidence import TraceTotals
from nightbench.model.metrics import OF_COMPILING, OF_KERNELS, OF_MEMORY
from nightbench.model.run import Run
from nightbench.model.verdict import Outcome, differing_packages, percent
from nightbench.report.markdown import escape, table
from nightbench.report.verdicts import describe_packages, levels

_MOST_CASES, _MOST_PACKAGES, _MOST_SUSPECTS = 10, 12, 20  # an issue's body may have 65,536 characters
_STATES = {Outcome.REGRESSED: "is slower", Outcome.IMPROVED: "is faster"}
_OTHER_STATES = {Outcome.SAME: "has not changed", Outcome.FAILED: "fails", Outcome.CHANGED: "gives another output"}


def _figures(case: ExplainedCase) -> str:
    if case.base is None or case.head is None:
        return f"{case.verdict}, {case.metric}" if case.metric else case.verdict
    text = "{}, {} {} -> {}".format(case.verdict, case.metric, *levels(case))
    if case.ratio:
        text += f", {percent(case.ratio)}"
    if case.interval and case.interval[0] != case.interval[1]:
        text += " ({} to {})".format(*map(percent, case.interval))
    return text


def remarks(case: ExplainedCase) -> Iterator[str]:
    if case.same_code and case.verdict is not Outcome.SAME:
        yield "The generated code is unchanged."
    if case.note:
        yield case.note


def describe_cases(cases: Sequence[ExplainedCase]) -> Iterator[str]:
    for case in cases:
        yield f"\n{case.title}: {_figures(case)}"
        yield from (f"  {rank}. {cause.text}" for rank, cause in enumerate(case.causes, 1))
        yield from (f"  {remark}" for remark in remarks(case))
        yield from (f"\n{textwrap.indent(function.diff, '    ')}" for function in case.functions if function.diff)


def describe_traces(traces: Mapping[str, TraceTotals]) -> Iterator[str]:
    for side, trace in traces.items():
        steps = counted(trace.steps, "step") if trace.steps else "no steps marked"
        yield f"{side}: {trace.file}\n  {' + '.join(trace.cards) or 'no card named'}, {steps}"
        if trace.kernels:
            kernels = f"{trace.kernels:,} {'kernel takes' if trace.kernels == 1 else 'kernels take'}"
            busy = f"The GPU is busy for {trace.busy_microseconds:,.0f} us, with copies and without overlaps"
            yield f"  {kernels} {trace.kernel_microseconds:,.0f} us. {busy}"
            launched = f"  {trace.kernels_with_operator:,} launched by an operator"
            earlier = trace.kernels_launched_earlier
            yield f"{launched}, {earlier:,} before the trace began" if earlier else launched


def traces_page(traces: Mapping[str, TraceTotals], case: ExplainedCase) -> Iterator[str]:
    yield f"# A step {_STATES.get(case.verdict, 'may have changed' if case.causes else 'shows no change')}"
    yield escape(_figures(case).replace(" -> ", " to "))
    yield "## Causes"
    yield from _cause_blocks(case)
    yield "## Traces"
    yield _code("\n".join(describe_traces(traces)), "text")


def _cause_blocks(case: ExplainedCase) -> Iterator[str]:
    if texts := [escape(cause.text.replace(" -> ", " to ")) for cause in case.causes]:
        yield "\n".join(f"{rank}. {text}" for rank, text in enumerate(texts, 1))
    yield from map(escape, remarks(case))


def findings_page(base: Run, head: Run, cases: Sequence[ExplainedCase], commits: CommitRange | None) -> Iterator[str]:
    """The first blocks of the page: the figures, the causes and the versions."""
    worst, shown, old, new = cases[0], cases[:_MOST_CASES], _facts(base), _facts(head)
    states = _STATES | _OTHER_STATES
    if worst.metric in (*OF_MEMORY, *OF_COMPILING, *OF_KERNELS):
        states |= {Outcome.REGRESSED: f"has more {worst.metric}", Outcome.IMPROVED: f"has less {worst.metric}"}
    state = states.get(worst.verdict, "may have changed")
    if worst.verdict in (*_STATES, Outcome.CHANGED) and old["torch"] != new["torch"]:
        state += f" with torch {new['torch']} than with {old['torch']}"
    yield f"# {escape(f'{worst.title} {state}')}"
    rows = [[case.title, _figures(case).replace(" -> ", " to ")] for case in shown]
    yield table(["case", "base and head, with the change and its interval"], rows)
    if len(cases) > _MOST_CASES:
        yield f"And {len(cases) - _MOST_CASES} more cases."
    if all(case.is_only_compiled for case in head.cases):
        yield "These are the compiler's facts. No kernel ran, so they say nothing of its time."
    elif base.group == head.group:
        yield "The two sides took turns on one machine, in random order."
    else:
        yield "The two sides were measured at different times, so the interval allows for noise between processes."

    yield "## Causes"
    for case in (case for case in shown if case.causes or case is worst):
        yield f"**{escape(case.title)}**"
        yield from _cause_blocks(case)
        yield from (_code(function.diff, "diff") for function in case.functions if function.diff and case is worst)

    yield "## Versions"
    versions = {name: [old[name], new[name]] for name in old if old[name] or new[name]}
    packages = differing_packages(base.environment.packages, head.environment.packages)
    versions |= sorted(packages.items(), key=lambda item: None in item[1])[:_MOST_PACKAGES]
    yield table(["", "base", "head"], [[name, *(v or "absent" for v in both)] for name, both in versions.items()])
    if len(packages) > _MOST_PACKAGES:
        yield f"{len(packages) - _MOST_PACKAGES} more packages differ. The locks have them all."
    if commits:
        yield f"PyTorch's commits between them: {commits.url}"


def _facts(run: Run) -> dict[str, str | None]:
    sha = run.source.sha
    return {
        "torch": run.environment.packages.get("torch"),
        "torch's commit": run.environment.torch_commit,
        "the package under test": run.request.package.label if run.request.package else None,
        "Python": run.environment.python,
        "CPU": run.machine.cpu,
        "GPU": run.machine.gpu_models,
        "the benchmark's commit": f"{sha} with changes" if sha and run.source.dirty else sha,
    }


def reproducing_page(commands: Sequence[str], files: Mapping[str, str], systems: Mapping[str, str]) -> Iterator[str]:
    """The last blocks of the page. `files` says what each holds, and `systems` has each side's collect_env."""
    yield "## To reproduce"
    if commands:
        yield _code("\n".join(commands), "sh")
    yield "\n".join(f"- `{name}`: {about}" for name, about in files.items())
    yield "## Output of torch.utils.collect_env"
    for name, text in systems.items():
        yield f"<details><summary>{name}</summary>\n\n{_code(text, 'text')}\n\n</details>"


def _code(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(found) + 1 for found in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def guilty_versions(found: Bisection) -> dict[str, list[str | None]]:
    """Two builds of a package may have one version."""
    return {name: found.packages[name] for name in found.culprit.packages if name in found.packages}


def describe_culprit(found: Bisection) -> str:
    """The packages or the commit to blame."""
    if found.is_spread:
        return "several small steps"
    if guilty := found.culprit.packages:
        if found.culprit.commit:
            return f"the commit {found.culprit.commit[:10]} of {guilty[0]}"
        return describe_packages(guilty_versions(found)) or ", ".join(guilty)
    commit = found.first_bad.commit
    if commit and commit != found.last_good.commit and not found.packages:
        earlier = f" or {len(found.untested)} before it" if found.untested else ""
        return f"the commit {commit[:10]}{earlier}"
    return describe_packages(found.packages) or "neither a package nor a commit"


def describe_bisection(found: Bisection, store_flags: Sequence[str]) -> Iterator[str]:
    """`store_flags` are those with which a command finds the runs."""
    if found.traced:
        for title, step in (("Last good", found.last_good), ("First bad", found.first_bad)):
            torch = f" (torch {step.packages['torch']})" if "torch" in step.packages else ""
            yield f"{title}: {step.side}{torch}"
    is_inside = bool(found.culprit.commit and found.culprit.packages)
    if found.subject and not is_inside:
        yield f"  {found.subject}"
    if found.is_spread:
        yield "That step holds at most half of the change. The rest came with the other candidates."
    if found.untested and not found.suspects:
        yield f"It may also be one of these, which could not be tested: {', '.join(found.untested)}"
    if found.packages or not found.culprit.packages:
        yield f"Packages that differ: {describe_packages(found.packages) or 'none'}"
    if found.culprit.packages and found.traced and not found.is_spread:
        yield f"It comes with: {describe_packages(guilty_versions(found)) or ', '.join(found.culprit.packages)}"
    if found.culprit.files:
        yield f"The files that bring it: {', '.join(found.culprit.files)}"
    if is_inside and not found.is_spread:
        yield f"The commit of {found.culprit.packages[0]}: {found.culprit.commit}\n  {found.subject}"
    if not found.traced:
        yield "No change has been measured between the two ends."
    if found.suspects:
        yield f"{counted(len(found.suspects), 'commit')} left, the likeliest first:"
        yield from (f"  {each.commit[:10]} {each.subject}" for each in found.suspects[:_MOST_SUSPECTS])
    if found.note:
        yield found.note
    if guesses := sum(trial.is_guess for trial in (*found.steps, *found.trials)):
        yield f"This rests on {counted(guesses, 'guess')}, as the budget was spent. A larger --budget may settle it."
    for name, value in found.workaround.items():
        yield f"Workaround: {name} = {value!r}"
    if link := found.commits:
        is_nightly = link.branch != "main" and ".dev" in found.first_bad.packages["torch"]
        note = " (on the nightly branch: each commit's message names its commit on main)" if is_nightly else ""
        yield f"PyTorch commits: {link.url}{note}"
    if explanation := found.explanation:
        yield from describe_cases(explanation.cases)
        words = ["explain", "--base", explanation.base, "--head", explanation.head, *store_flags, "--out", "DIR"]
        yield f"\nFor a report to file: {shlex.join(words)}"
