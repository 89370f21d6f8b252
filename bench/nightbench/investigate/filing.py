"""`explain --out`: gathers a report and its files from two runs. It builds nothing."""

import difflib
import json
import os
import re
import shlex
import socket
import urllib.request
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput, EnvironmentFailure, failing_as
from nightbench.base.masking import mask, mask_document
from nightbench.envs.build import find_interpreter
from nightbench.envs.environment import Inventory
from nightbench.guard.runtime import Runtime
from nightbench.history.access import complete_run
from nightbench.history.evidence import Evidence
from nightbench.investigate.explaining import entries_of, witness
from nightbench.investigate.reproducer import reproducer
from nightbench.judge.causes.cases import Explanation
from nightbench.measure.request import Stored
from nightbench.model.run import CaseRecord, Run
from nightbench.report.explanations import Filing, page

PAGE, SCRIPT, DIFFERENCE = "report.md", "reproduce.py", "generated-code.diff"
_SIDES = ("base", "head")

# The name, what it holds, and the text.
File = tuple[str, str, str]


def write_report(folder: Path, base: Stored, head: Stored, explained: Sequence[Explanation], runtime: Runtime) -> Path:
    worst, sides = explained[0].verdict, (base, head)
    evidence = [next(iter(witness(side, worst, runtime).evidence), {}) for side in sides]
    entry = next(iter(entries_of(head, worst) or entries_of(base, worst)), None)
    found = [*_locks(sides, runtime), *_traces(evidence), *_difference(*evidence)]
    if entry and (script := reproducer(head.run, entry, folder, runtime)):
        found.append((SCRIPT, "times the case without nightbench. Run it once with each torch", script))
    commits = [side.run.environment.torch_commit for side in sides]
    filing = Filing(
        # Masked first, as Markdown's escapes would hide a secret from the mask.
        base=mask_document(base.run),
        head=mask_document(head.run),
        cases=mask_document([explanation.as_json() for explanation in explained]),
        files={name: about for name, about, _ in found},
        commits=commit_range(*commits) if commits[0] != commits[1] else None,
        systems=_systems(base.run, head.run, runtime),
        commands=list(_commands(base.run, head.run, entry, [name for name, _, _ in found])),
    )
    with failing_as(BadInput, "write the report"):
        folder.mkdir(parents=True, exist_ok=True)
        _remove_earlier_report(folder, keeping=filing.files)
        for name, _, text in (*found, (PAGE, "", page(filing))):
            files.write_where_named(folder / name, mask(text))
    return folder / PAGE


def _remove_earlier_report(folder: Path, keeping: Collection[str]) -> None:
    """Its files would pass for this one's. Only those go that its page lists."""
    with suppress(FileNotFoundError):
        listed = (folder / PAGE).read_text("utf-8", "replace")
        for name in (SCRIPT, DIFFERENCE, *(f"{side}.{kind}" for side in _SIDES for kind in ("lock", "trace.json"))):
            if f"- `{name}`: " in listed and name not in keeping:
                (folder / name).unlink(missing_ok=True)


def _locks(sides: Sequence[Stored], runtime: Runtime) -> Iterator[File]:
    for name, side in zip(_SIDES, sides, strict=True):
        complete_run(side.folder, runtime, ["lock"])
        with suppress(FileNotFoundError):
            yield f"{name}.lock", f"every package of the {name}", (side.folder / "lock").read_text("utf-8")


def _traces(sides: Sequence[Evidence]) -> Iterator[File]:
    for name, evidence in zip(_SIDES, sides, strict=True):
        if timeline := evidence.get("timeline"):
            tracks = {track: number for number, track in enumerate(dict.fromkeys(span[1] for span in timeline), 1)}
            events = [{"ph": "M", "name": "thread_name", "tid": n, "args": {"name": t}} for t, n in tracks.items()]
            events += [
                {"ph": "X", "name": title, "tid": tracks[track], "ts": start, "dur": length, "args": {"shapes": shapes}}
                for title, track, start, length, shapes in timeline
            ]
            part = "the start of one call" if "timeline" in evidence.get("shortened", ()) else "one call"
            text = json.dumps({"traceEvents": [mask_document(event) | {"pid": 1} for event in events]})
            yield f"{name}.trace.json", f"{part} on the {name}, for https://ui.perfetto.dev", text


def _difference(base: Evidence, head: Evidence) -> Iterator[File]:
    if base.get("code") or head.get("code"):
        lines = list(difflib.unified_diff(base.get("code", []), head.get("code", []), *_SIDES, lineterm=""))
        about = "the difference in the code that inductor generated" + ", which is none" * (not lines)
        is_cut = any("code" in evidence.get("shortened", ()) for evidence in (base, head))
        yield DIFFERENCE, about + " in its start; the rest was too long to keep" * is_cut, "\n".join([*lines, ""])


def _commands(base: Run, head: Run, entry: CaseRecord | None, names: Sequence[str]) -> Iterator[str]:
    if SCRIPT in names:
        for name, run in zip(_SIDES, (base, head), strict=True):
            yield f"python {SCRIPT}    # {name}: with torch {run.environment.packages.get('torch')}"
    if entry and not head.is_ingested and {"base.lock", "head.lock"}.issubset(names):
        cases, asked = head.cases, head.request
        words = [f"--suite={entry.suite}", *(f"--set={text}" for text in asked.assignments)]
        words.append(f"--only={(entry if entry.part_of is None else cases[entry.part_of]).title}")
        commits = [run.source.sha for run in (base, head)]
        if all(commits) and commits[0] != commits[1]:
            yield f"# The base ran the benchmark's commit {commits[0]}, and the head {commits[1]}."
        yield "nightbench compare --base ./base.lock --head ./head.lock " + shlex.join(words)


def _systems(base: Run, head: Run, runtime: Runtime) -> list[str]:
    first = _collect_env(base, runtime)
    is_same = (base.environment, base.machine.host) == (head.environment, head.machine.host)
    return [first, "The same as the base." if is_same else _collect_env(head, runtime)]


def _collect_env(run: Run, runtime: Runtime) -> str:
    """From an interpreter that is still there with the run's packages, on the machine that made the run."""
    environment, why = run.environment, "its environment is no longer here"
    is_here = run.machine.host == socket.gethostname()
    for python in _interpreters(run, runtime) if is_here else ():
        try:
            interpreter = find_interpreter(python)
            inventory = Inventory.of(interpreter, runtime.guard)
            if (inventory.python, inventory.packages) == (environment.python, environment.packages):
                return str(interpreter.ask(runtime.guard, "system_report", {}, "it failed"))
        except EnvironmentFailure as failure:
            why = str(failure).partition("\n")[0]
    why = why if is_here else "another machine made it"
    runtime.console.warn(f"the report lacks torch.utils.collect_env for {run.id}: {why}. Add --suite to measure again")
    recorded = {
        "torch": environment.torch and environment.torch.as_json(),
        "Python": environment.python,
        **run.machine.as_json(),
    }
    lines = (f"{name}: {value}" for name, value in recorded.items() if value and name != "host")
    return "\n".join(["collect_env could not be run. The run recorded this:", *lines])


def _interpreters(run: Run, runtime: Runtime) -> Iterator[str]:
    asked, version = run.request, run.environment.packages.get("torch")
    if python := asked.python:
        yield str(Path(asked.cwd or "", Path(python).expanduser())) if "/" in python else python
    for found in runtime.settings.cache_dir.glob(f"*/*/venv/lib/*/site-packages/torch-{version}.dist-info"):
        yield str(found.parents[3])


_REPOSITORY = "pytorch/pytorch"
_API_VARIABLE = "NIGHTBENCH_GITHUB_API"
# A nightly is one commit on the `nightly` branch: the tree of a commit on main, which its message names.
_NIGHTLY_MESSAGE = re.compile(r"nightly release \(([0-9a-f]{40})\)")


def _on_main(commit: str) -> str | None:
    api = os.environ.get(_API_VARIABLE) or "https://api.github.com"
    try:
        with urllib.request.urlopen(f"{api}/repos/{_REPOSITORY}/git/commits/{commit}", timeout=10) as response:
            found = _NIGHTLY_MESSAGE.search(json.load(response)["message"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError):
        return None
    return found[1] if found else None


def commit_range(good: str | None, bad: str | None) -> dict[str, str] | None:
    if not (good and bad and re.fullmatch(r"[0-9a-f]{80}", good + bad)):
        return None
    first = _on_main(good)
    last = first and _on_main(bad)
    branch, ends = ("main", (first, last)) if last else ("nightly", (good, bad))
    return {"branch": branch, "url": f"https://github.com/{_REPOSITORY}/compare/{ends[0]}...{ends[1]}"}
