"""What `bisect` has found, as text."""

import shlex
from collections.abc import Iterator, Sequence

from nightbench.model.bisection import Bisection
from nightbench.report.explanations import describe_cases
from nightbench.report.verdicts import describe_packages


def describe_culprit(found: Bisection) -> str:
    """The packages or the commit to blame."""
    if guilty := found.culprit.packages:
        return describe_packages({name: found.packages[name] for name in guilty})
    commit = found.first_bad.commit
    if commit and commit != found.last_good.commit and not found.packages:
        earlier = f" or {len(found.untested)} before it" if found.untested else ""
        return f"the commit {commit[:10]}{earlier}"
    return describe_packages(found.packages) or "neither a package nor a commit"


def describe_bisection(found: Bisection, store_flags: Sequence[str]) -> Iterator[str]:
    """`store_flags` are those with which a command finds the runs."""
    for title, step in (("Last good", found.last_good), ("First bad", found.first_bad)):
        torch = f" (torch {step.packages['torch']})" if "torch" in step.packages else ""
        yield f"{title}: {step.side}{torch}"
    if found.subject:
        yield f"  {found.subject}"
    if found.untested:
        yield f"It may also be one of these, which could not be tested: {', '.join(found.untested)}"
    yield f"Packages that differ: {describe_packages(found.packages) or 'none'}"
    if found.culprit.packages:
        yield f"It comes with: {describe_culprit(found)}"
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
