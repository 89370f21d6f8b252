"""Runs the `nightbench` command inside the test's process, for tests of logic rather than of processes."""

import copy
import io
import math
import os
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from unittest import mock

from nightbench.base import masking, signals
from nightbench.cli import program
from nightbench.envs.environment import Inventory
from nightbench.guard.client import Guard
from nightbench.guard.command import Finished
from nightbench.machine import host
from nightbench.tasks import guardian
from support.project import Project, Result

_inventories = {}


def _inventory(project, interpreter, guard, with_modules=False, real=Inventory.of):
    """No test installs anything into the Python that runs it, so that is asked only once."""
    search_path = interpreter.all_variables().get("PYTHONPATH", "")
    if interpreter.python != sys.executable or interpreter.container or str(project.folder) in search_path:
        return real(interpreter, guard, with_modules)
    if (key := (search_path, with_modules)) not in _inventories:
        _inventories[key] = real(interpreter, guard, with_modules)
    return copy.deepcopy(_inventories[key])


def _run(guard, command, real=Guard.run, **options):
    """The tasks ask git thousands of short questions, and each costs three times as much through a guardian."""
    if list(command.argv[:2]) != ["git", "--no-optional-locks"]:
        return real(guard, command, **options)
    ended = subprocess.run(command.argv, env=command.variables, cwd=command.cwd, capture_output=True)
    return Finished(ended.returncode, False, 0, os.fsdecode(ended.stderr), os.fsdecode(ended.stdout))


@contextmanager
def inside(project, cwd=None):
    """This process as one of the project. It gets `project.driver`, as the simulator loads only into new ones."""
    with (
        chdir(cwd or project.root),
        mock.patch.dict(os.environ, project.env, clear=True),
        mock.patch.object(tempfile, "tempdir", str(project.tmp)),
        mock.patch.object(masking, "_declared", set()),
        mock.patch.object(guardian, "open_driver", lambda: project.driver),
        mock.patch.object(Guard, "run", _run),
        mock.patch.object(Inventory, "of", partial(_inventory, project)),
        mock.patch.object(host, "_SHORTEST_JUDGED_SECONDS", math.inf),  # the other tests' load flags no run
        mock.patch.object(sys, "dont_write_bytecode", sys.dont_write_bytecode),  # invoke sets it
    ):
        try:
            yield
        finally:
            signals.forget()


class InProcess(Project):
    def invoke(self, *arguments, cwd=None):
        stdout, stderr, code = io.StringIO(), io.StringIO(), 0
        words = mock.patch.object(sys, "argv", ["nightbench", *map(str, arguments)])
        with inside(self, cwd), words, redirect_stdout(stdout), redirect_stderr(stderr):
            try:
                program.main()
            except SystemExit as ending:
                code = ending.code
        return Result(code, stdout.getvalue(), stderr.getvalue())
