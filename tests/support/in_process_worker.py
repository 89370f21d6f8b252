"""Fixtures that answer the worker's jobs in the test's own process, where torch and transformers are already imported.

They are for tests marked `in_process` that are about what a workload measures, and not about its process.
"""

import gc
import json
import os
import sys
import types
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

import pytest

from nightbench.envs.jobs import Job
from nightbench.workloads.base import CaseContext

_real_argv = Job.argv


def _on_one_thread():
    """A baseline is forked. Here torch has already started its threads, and a fork would wait for them for ever."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _answer(job):
    from nightbench.worker import protocol

    def fork(real=os.fork):
        if not (pid := real()):
            _on_one_thread()
        return pid

    with mock.patch.object(protocol, "faulthandler"), mock.patch.object(os, "fork", fork):
        protocol.answer(_real_argv(job, "python")[-1])


def _argv(job, python):
    """A job that only computes is answered at once, and the host gets a command that does nothing."""
    argv = _real_argv(job, python)
    if json.loads(Path(argv[-1]).read_text())["job"] not in ("probe", "unpickle"):
        return argv
    _answer(job)
    return ["true"]


def forget_compiled_code():
    import torch
    from torch._inductor.codecache import PyCodeCache

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    PyCodeCache.cache_clear()


@contextmanager
def _as_a_new_process(context):
    with (
        chdir(context.out),
        mock.patch.dict(os.environ, context.interpreter.all_variables()),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.multiple(gc, collect=mock.DEFAULT, freeze=mock.DEFAULT),
    ):
        forget_compiled_code()
        yield
        forget_compiled_code()
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(context.runtime.settings.root)):
            del sys.modules[name]


def _run_alone(context, job):
    with _as_a_new_process(context):
        _answer(job)
    return context.measurement_of(job, types.SimpleNamespace(ok=True))


@pytest.fixture
def probe_in_process(monkeypatch):
    """Spares each task one process that imports torch. The cases still get processes of their own."""
    monkeypatch.setattr(Job, "argv", _argv)


@pytest.fixture
def worker_in_process(monkeypatch, probe_in_process):
    forget_compiled_code()  # this imports inductor before the project's TMPDIR applies, so its headers are shared
    monkeypatch.setattr(CaseContext, "run_alone", _run_alone)


@pytest.fixture
def without_inductor(monkeypatch):
    """torch.compile still traces its graphs, and runs them with eager's kernels. That takes no C++ compiler."""
    import torch

    def compile_(function, mode=None, options=None, real=torch.compile, **rest):
        return real(function, backend="aot_eager", **rest)

    monkeypatch.setattr(torch, "compile", compile_)
