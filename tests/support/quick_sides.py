"""Interpreters that start in a few milliseconds, for tests that measure many pairs."""

import sys
from unittest import mock

from nightbench.guard.forks import Forks
from support.wheels import TINY_TORCH

# Enough of torch for the `function` workload.
_TORCH = """
import sys, types
Tensor = type("Tensor", (), {})
float64, float32, float16, bfloat16 = range(4)
manual_seed = lambda seed: None
cuda = types.SimpleNamespace(is_available=lambda: False, is_initialized=lambda: False)
sys.modules["torch.distributed"] = distributed = types.ModuleType("distributed")
sys.modules["torch.utils._pytree"] = types.SimpleNamespace(tree_flatten=lambda value: ([value], None))
"""


def import_torch_once(monkeypatch):
    """Where no verdict rests on a template's luck, one import of torch serves all rounds of a comparison."""
    prepare, renew, close = Forks.prepare, Forks.renew, Forks.close

    def close_as_usual(forks):
        with mock.patch.object(Forks, "renew", renew):
            close(forks)

    monkeypatch.setattr(Forks, "prepare", lambda forks, commands, ahead=False: prepare(forks, commands))
    monkeypatch.setattr(Forks, "renew", lambda forks: None)
    monkeypatch.setattr(Forks, "close", close_as_usual)


def bare_python(project, name="bare"):
    """A Python without packages, in whose processes SIDE is `name`."""
    path = project.write(f"../{name}", f'#!/bin/sh\nSIDE={name} exec {sys.executable} -S "$@"').resolve()
    path.chmod(0o755)
    return path


def use_small_torch(project, more_code=""):
    project.write("fake/torch.py", TINY_TORCH.format(version="2.13.0") + _TORCH + more_code)
    project.env["PYTHONPATH"] = str(project.root / "fake")


_REPORT = """
    import sys
    sys.path.insert(0, "..")
    {before}
    with open(sys.argv[1] + "/out.json", "w") as out:
        out.write('{{"benchmarks": [{{"name": "a", "real_time": %s, "time_unit": "ms"}}], "context": {{}}}}' % COST)
    {after}
"""


def cost_suite(project, before, after=""):
    project.env["NIGHTBENCH_BUDGET"] = "5m"
    keys = {"results": "*.json", "metrics": {"wall time": {"better": "none"}}}
    return project.script_suite("cost", _REPORT.format(before=before, after=after), ["{out}"], **keys)
