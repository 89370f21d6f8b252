"""The cases of `explain`'s document, as text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nightbench.model.run import Run
from nightbench.model.summary import figure
from nightbench.model.verdict import differing_packages
from nightbench.report import markdown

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


_MOST_CASES, _MOST_PACKAGES = 10, 12  # an issue's body may have 65,536 characters


@dataclass(frozen=True)
class Filing:
    base: Run
    head: Run
    cases: Sequence[Case]  # the worst first, and the files are about that one
    files: Mapping[str, str]  # what each holds, by name
    commits: Mapping[str, str] | None
    systems: Sequence[str]  # of each side: the output of collect_env, or why there is none
    commands: Sequence[str]


def page(filing: Filing) -> str:
    sections = (_summary, _causes, _versions, _reproducing, _systems)
    return "\n\n".join(block for section in sections for block in section(filing)) + "\n"


def _code(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(found) + 1 for found in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _torch(run: Run) -> str | None:
    version: str | None = run.environment.packages.get("torch")
    return version


def _summary(filing: Filing) -> Iterator[str]:
    worst, old, new = filing.cases[0], _torch(filing.base), _torch(filing.head)
    state = {"regressed": "is slower", "improved": "is faster", "same": "has not changed", "failed": "fails"}
    builds = (
        f" with torch {new} than with {old}" if old != new and worst["verdict"] in ("regressed", "improved") else ""
    )
    yield "# " + markdown.escape(f"{case_title(worst)} {state.get(worst['verdict'], 'may have changed')}{builds}")
    rows = [[case_title(case), figures(case).replace(" -> ", " to ")] for case in filing.cases[:_MOST_CASES]]
    yield markdown.table(["case", "base and head, with the ratio's interval"], rows)
    if len(filing.cases) > _MOST_CASES:
        yield f"And {len(filing.cases) - _MOST_CASES} more cases."
    if filing.base.group == filing.head.group:
        yield "The two sides took turns on one machine, in random order."
    else:
        yield "The two sides were measured at different times, so the interval allows for noise between processes."


def _causes(filing: Filing) -> Iterator[str]:
    yield "## Causes"
    for case in [filing.cases[0], *(case for case in filing.cases[1:_MOST_CASES] if case["causes"])]:
        yield f"**{markdown.escape(case_title(case))}**"
        if case["causes"]:
            yield "\n".join(
                f"{rank}. {markdown.escape(c['text'].replace(' -> ', ' to '))}"
                for rank, c in enumerate(case["causes"], 1)
            )
        yield from map(markdown.escape, remarks(case))


def _versions(filing: Filing) -> Iterator[str]:
    def facts(run: Run) -> dict[str, Any]:
        environment, machine, source = run.environment, run.machine, run.source
        return {
            "torch": _torch(run),
            "torch's commit": environment.torch_commit,
            "Python": environment.python,
            "CPU": machine.cpu,
            "GPU": ", ".join(gpu.name for gpu in machine.gpus or ()),
            "the benchmark's commit": source.sha and source.sha + " with changes" * bool(source.dirty),
        }

    old, new = facts(filing.base), facts(filing.head)
    rows = {name: [old[name], new[name]] for name in old if old[name] or new[name]}
    packages = differing_packages(*(run.environment.packages for run in (filing.base, filing.head)))
    rows |= sorted(packages.items(), key=lambda item: None in item[1])[:_MOST_PACKAGES]
    yield "## Versions"
    yield markdown.table(["", "base", "head"], [[name, *(v or "absent" for v in both)] for name, both in rows.items()])
    if len(packages) > _MOST_PACKAGES:
        yield f"{len(packages) - _MOST_PACKAGES} more packages differ. The locks have them all."
    if filing.commits:
        yield f"PyTorch's commits between them: {filing.commits['url']}"


def _reproducing(filing: Filing) -> Iterator[str]:
    yield "## To reproduce"
    if filing.commands:
        yield _code("\n".join(filing.commands), "sh")
    yield "\n".join(f"- `{name}`: {about}" for name, about in filing.files.items())


def _systems(filing: Filing) -> Iterator[str]:
    yield "## Output of torch.utils.collect_env"
    for name, text in zip(("base", "head"), filing.systems, strict=True):
        yield f"<details><summary>{name}</summary>\n\n{_code(text)}\n\n</details>"
