"""`explain --out`: gathers a report for PyTorch's issue tracker, and its files, from two runs. It builds nothing."""

import ast
import difflib
import json
import os
import shlex
import socket
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput, EnvironmentFailure, failing_as
from nightbench.base.masking import is_secret, mask, mask_document
from nightbench.envs.build import find_interpreter
from nightbench.envs.environment import Inventory
from nightbench.guard.runtime import Runtime
from nightbench.history.access import complete_run
from nightbench.investigate.commits import commit_range
from nightbench.investigate.explaining import good_entries, witness
from nightbench.measure.request import Stored
from nightbench.measure.source import git
from nightbench.model.bisection import ExplainedCase
from nightbench.model.evidence import Evidence
from nightbench.model.run import CaseRecord, Run
from nightbench.report.explanations import findings_page, reproducing_page
from nightbench.specs.documents import is_path
from nightbench.workloads.base import Suite
from nightbench.workloads.function import FunctionFile
from nightbench.workloads.suite import load_suite

_PAGE, _SCRIPT, _DIFFERENCE = "report.md", "reproduce.py", "generated-code.diff"
_SIDES = ("base", "head")
_START = """\
# Times one benchmark. It needs torch, and whatever the benchmark itself imports or reads.
{futures}
import os
import sys

{variables}# Where the benchmark's folder is at hand, it finds its other files there.
_folder = os.path.normpath(os.path.join(os.path.dirname(os.path.abspath(__file__)), {folder!r}))
if os.path.isdir(_folder):
    os.chdir(_folder)
    __file__ = os.path.abspath({file!r})
    sys.path[:1] = [os.path.dirname(__file__)]
    sys.path.append(os.path.abspath({project!r}))

"""
_LOOP = """

def _time_it(params, device):
    import asyncio
    import collections.abc
    import inspect
    import random
    import statistics
    import time

    import torch

    def now():
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    async def drain(items):
        async for _ in items:
            pass

    def finish(result):
        if inspect.isasyncgen(result):
            result = drain(result)
        if inspect.isawaitable(result):
            return loop.run_until_complete(result)
        return list(result) if isinstance(result, collections.abc.Iterator) else result

    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    random.seed({seed!r})
    torch.manual_seed({seed!r})
    made = finish({name}(params, device))
    made = made if isinstance(made, dict) else dict(run=made)
    seconds, deadline = [], float("inf")
    while len(seconds) < 8 or now() < deadline:
        if made.get("reset"):
            made["reset"]()
        start = now()
        finish(made["run"]())
        seconds.append(now() - start)
        if len(seconds) == 3:  # those were the warm-up
            deadline = now() + 2
    print(f"torch {{torch.__version__}}: {{statistics.{average}(seconds[3:]) * 1e3:.4f}} ms per call")
    if made.get("teardown"):
        made["teardown"]()


if __name__ == "__main__":
    _time_it({params!r}, {device!r})
"""


def write_report(folder: Path, base: Stored, head: Stored, cases: Sequence[ExplainedCase], runtime: Runtime) -> Path:
    """The files are about the first case."""
    worst, runs = cases[0], (base.run, head.run)
    entry = next(iter(good_entries(head.run, worst) or good_entries(base.run, worst)), None)
    found = list(_files(base, head, worst, runtime))
    if entry and (script := _reproducer(head.run, entry, folder, runtime)):
        found.append((_SCRIPT, "times the case without nightbench. Run it once with each torch", script))
    about = {name: holds for name, holds, _ in found}
    is_same = (base.run.environment, base.run.machine.host) == (head.run.environment, head.run.machine.host)
    systems = {"base": _collect_env(base.run, runtime)}
    systems["head"] = "The same as the base." if is_same else _collect_env(head.run, runtime)
    blocks = [
        *findings_page(*runs, cases, commit_range(*(run.environment.torch_commit for run in runs))),
        *reproducing_page(list(_commands(*runs, entry, about)) if entry else [], about, systems),
    ]
    return write_page(folder, blocks, {name: text for name, _, text in found})


def write_page(folder: Path, blocks: Iterable[str], beside: Mapping[str, str]) -> Path:
    with failing_as(BadInput, "write the report"):
        folder.mkdir(parents=True, exist_ok=True)
        _remove_earlier_report(folder, keeping=beside)
        for name, text in (*beside.items(), (_PAGE, "\n\n".join(blocks) + "\n")):
            files.write_where_named(folder / name, mask(text))
    return folder / _PAGE


def _remove_earlier_report(folder: Path, keeping: Collection[str]) -> None:
    """Its files would pass for this one's. Only those go that its page lists."""
    with suppress(FileNotFoundError):
        listed = (folder / _PAGE).read_text("utf-8", "replace")
        for name in (_SCRIPT, _DIFFERENCE, *(f"{side}.{kind}" for side in _SIDES for kind in ("lock", "trace.json"))):
            if f"- `{name}`: " in listed and name not in keeping:
                (folder / name).unlink(missing_ok=True)


def _files(base: Stored, head: Stored, case: ExplainedCase, runtime: Runtime) -> Iterator[tuple[str, str, str]]:
    """The locks, the traces and the difference in generated code: each one's name, what it holds, and its text."""
    old, new = (next(iter(witness(side, case, runtime).evidence), Evidence()) for side in (base, head))
    for name, side, evidence in (("base", base, old), ("head", head, new)):
        complete_run(side.folder, runtime, ["lock"])
        with suppress(FileNotFoundError):
            yield f"{name}.lock", f"every package of the {name}", (side.folder / "lock").read_text("utf-8")
        if evidence.timeline:
            part = "the start of one call" if "timeline" in evidence.shortened else "one call"
            yield f"{name}.trace.json", f"{part} on the {name}, for https://ui.perfetto.dev", _trace(evidence)
    if old.code or new.code:
        lines = list(difflib.unified_diff(old.code, new.code, *_SIDES, lineterm=""))
        holds = f"the difference in the code that inductor generated{'' if lines else ', which is none'}"
        if "code" in old.shortened + new.shortened:
            holds += " in its start; the rest was too long to keep"
        yield _DIFFERENCE, holds, "\n".join([*lines, ""])


def _trace(evidence: Evidence) -> str:
    tracks = {track: number for number, track in enumerate(dict.fromkeys(span[1] for span in evidence.timeline), 1)}
    events = [{"ph": "M", "name": "thread_name", "tid": n, "args": {"name": t}} for t, n in tracks.items()]
    events += [
        {"ph": "X", "name": title, "tid": tracks[track], "ts": start, "dur": length, "args": {"shapes": shapes}}
        for title, track, start, length, shapes in evidence.timeline
    ]
    return json.dumps({"traceEvents": [mask_document(event) | {"pid": 1} for event in events]})


def _commands(base: Run, head: Run, entry: CaseRecord, names: Collection[str]) -> Iterator[str]:
    if _SCRIPT in names:
        for name, run in zip(_SIDES, (base, head), strict=True):
            yield f"python {_SCRIPT}    # {name}: with torch {run.environment.packages.get('torch')}"
    if not head.is_ingested and {"base.lock", "head.lock"}.issubset(names):
        whole = entry if entry.part_of is None else head.cases[entry.part_of]
        words = [f"--suite={entry.suite}", *(f"--set={text}" for text in head.request.assignments)]
        if base.source.sha and head.source.sha and base.source.sha != head.source.sha:
            yield f"# The base ran the benchmark's commit {base.source.sha}, and the head {head.source.sha}."
        # Masked first, as the shell's quotes would hide a secret from the mask.
        flags = shlex.join(map(mask, [*words, f"--only={whole.title}"]))
        yield f"nightbench compare --base ./base.lock --head ./head.lock {flags}"


def _collect_env(run: Run, runtime: Runtime) -> str:
    """From an interpreter that is still there with the run's packages, on the machine that made the run."""
    environment, is_here = run.environment, run.machine.host == socket.gethostname()
    why = "its environment is no longer here" if is_here else "another machine made it"
    for python in _interpreters(run, runtime) if is_here else ():
        try:
            interpreter = find_interpreter(python)
            inventory = Inventory.of(interpreter, runtime.guard)
            if (inventory.python, inventory.packages) == (environment.python, environment.packages):
                return str(interpreter.ask(runtime.guard, "system_report", {}, "it failed"))
        except EnvironmentFailure as failure:
            why = str(failure).partition("\n")[0]
    runtime.console.warn(f"the report lacks torch.utils.collect_env for {run.id}: {why}. Add --suite to measure again")
    recorded = {"torch": environment.torch and environment.torch.as_json(), "Python": environment.python}
    lines = (f"{name}: {value}" for name, value in (recorded | run.machine.without("host").as_json()).items() if value)
    return "\n".join(["collect_env could not be run. The run recorded this:", *lines])


def _interpreters(run: Run, runtime: Runtime) -> Iterator[str]:
    asked, version = run.request, run.environment.packages.get("torch")
    if python := asked.python:
        yield str(Path(asked.cwd or "", Path(python).expanduser())) if "/" in python else python
    for found in runtime.settings.cache_dir.glob(f"*/*/venv/lib/*/site-packages/torch-{version}.dist-info"):
        yield str(found.parents[3])


def _reproducer(head: Run, case: CaseRecord, out: Path, runtime: Runtime) -> str | None:
    """A script that times a `function` case without nightbench, with the head's code. None if its suite is gone."""
    if case.workload != "function":
        return None
    try:
        suite = _suite_of(head, case, runtime.settings.root)
        if not isinstance(suite.file, FunctionFile) or suite.file.processes or suite.file.server:
            raise BadInput(f"{suite.path} is not a `function` suite of one process")
        source, _, name = suite.file.entry.rpartition(":")
        is_file = source.endswith(".py")
        futures, code = _pasted(_as_run(suite.folder / source, head, runtime)) if is_file else ("", "")
    except (BadInput, OSError, SyntaxError, UnicodeError) as error:
        runtime.console.warn(f"the report has no script: {error}")
        return None
    device = case.device or "cpu"
    params = {k: v.replace("{device}", device) if isinstance(v, str) else v for k, v in case.params.items()}
    start = _START.format(
        futures=futures,
        variables="".join(f"os.environ[{k!r}] = {v!r}\n" for k, v in suite.file.env.items() if not is_secret(k, v)),
        folder=os.path.relpath(suite.folder.resolve(), out.resolve()),
        file=source if is_file else _SCRIPT,
        project=os.path.relpath(runtime.settings.root, suite.folder),
    )
    average = "mean" if "stalls" in case.details else "median"
    loop = _LOOP.format(seed=params.get("seed", 1234), name=name, params=params, device=device, average=average)
    return start + (code if is_file else f"from {source} import {name}\n") + loop


def _suite_of(run: Run, case: CaseRecord, root: Path) -> Suite:
    asked = run.request
    name = next((name for name in asked.suites if Path(name).stem == case.suite), case.suite)
    return load_suite(str(Path(asked.cwd or root, name)) if is_path(name) else name, root)


def _as_run(path: Path, run: Run, runtime: Runtime) -> str:
    """From the run's commit. Changes that were not committed can only be had from the working tree."""
    source, relative = run.source, os.path.relpath(path, runtime.settings.root)
    is_committed = source.sha and not source.dirty
    committed = is_committed and git(runtime, "show", "--end-of-options", f"{source.sha}:./{relative}")
    return committed or path.read_text("utf-8-sig")


def _pasted(code: str) -> tuple[str, str]:
    """The file's `__future__` imports, which must come first, and the rest without its own main program."""
    lines, futures = code.removeprefix("\ufeff").split("\n"), []
    for node in reversed(ast.parse("\n".join(lines)).body):
        is_future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
        if is_future or (isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"):
            del lines[node.lineno - 1 : node.end_lineno]
        if is_future:
            futures.append(ast.unparse(node))
    return "\n".join(futures), "\n".join(lines).strip() + "\n"
