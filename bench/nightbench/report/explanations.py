"""The cases of `explain`'s document, as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nightbench.model.summary import figure

Case = Mapping[str, Any]


def case_title(case: Case) -> str:
    return str(case["case"] if case["suite"] == case["case"] else f"{case['suite']}/{case['case']}")


def figures(case: Case) -> str:
    if case["base"] is None or case["head"] is None:
        return str(case["verdict"])
    before, after = (f"{figure(case[side])} {case['unit']}".strip() for side in ("base", "head"))
    text = f"{case['verdict']}, {case['metric']} {before} -> {after}"
    if case["ratio"]:
        text += f", ratio {case['ratio']:.3f}"
    return text + (" ({:.3f} to {:.3f})".format(*case["interval"]) if case["interval"] else "")


def remarks(case: Case) -> Iterator[str]:
    if case["same_code"] and case["verdict"] != "same":
        yield "The generated code is unchanged."
    if case["note"]:
        yield case["note"]


def explanations_text(cases: Sequence[Case]) -> str:
    lines = []
    for case in cases:
        lines += ["", f"{case_title(case)}: {figures(case)}"]
        lines += [f"  {rank}. {cause['text']}" for rank, cause in enumerate(case["causes"], 1)]
        lines += [f"  {remark}" for remark in remarks(case)]
    return "\n".join(lines)
