"""A script that times one `function` case without nightbench: the benchmark's own file, and a plain loop."""

import ast
import os
from pathlib import Path

from nightbench.base.errors import BadInput
from nightbench.base.masking import is_secret
from nightbench.guard.runtime import Runtime
from nightbench.measure.source import git
from nightbench.model.run import CaseRecord, Run
from nightbench.specs.documents import is_path
from nightbench.workloads.base import Suite
from nightbench.workloads.function import FunctionFile
from nightbench.workloads.suite import load_suite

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


def reproducer(head: Run, case: CaseRecord, out: Path, runtime: Runtime) -> str | None:
    """With the head's code. None for other workloads, and where the suite is gone."""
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
        file=source if is_file else "reproduce.py",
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
