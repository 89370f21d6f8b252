"""`bisect`'s document, as text."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nightbench.report.explanations import explanations_text
from nightbench.report.verdicts import describe_packages


def bisection_lines(found: Mapping[str, Any], subject: str | None, store: Sequence[str]) -> Iterator[str]:
    """`subject` is that of the first bad commit. `store` has the flags with which a command finds the runs."""
    for title, step in (("Last good", found["last_good"]), ("First bad", found["first_bad"])):
        yield f"{title}: {step['side']}" + (
            f" (torch {step['packages']['torch']})" if "torch" in step["packages"] else ""
        )
    if subject:
        yield f"  {subject}"
    if untested := found["untested"]:
        yield f"It may also be one of these, which could not be tested: {', '.join(untested)}"
    yield f"Packages that differ: {describe_packages(found['packages']) or 'none'}"
    if guilty := found["culprit"]["packages"]:
        yield f"It comes with: {describe_packages({name: found['packages'][name] for name in guilty})}"
    for name, value in found["workaround"].items():
        yield f"Workaround: {name} = {value!r}"
    if link := found["commits"]:
        is_nightly = link["branch"] != "main" and ".dev" in found["first_bad"]["packages"]["torch"]
        note = " (on the nightly branch: each commit's message names its commit on main)" * is_nightly
        yield f"PyTorch commits: {link['url']}{note}"
    if explanation := found["explanation"]:
        yield explanations_text(explanation["cases"])
        words = ["explain", "--base", explanation["base"], "--head", explanation["head"], *store, "--out", "DIR"]
        yield f"\nFor a report to file: {shlex.join(words)}"
