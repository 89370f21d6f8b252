"""Runs the `nightbench` command inside the test's process, for tests of logic rather than of processes."""

import io
import math
import os
import sys
import tempfile
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from unittest import mock

from nightbench.base import masking, signals
from nightbench.cli import program
from nightbench.machine import host
from nightbench.tasks import guardian
from support.project import Project, Result


@contextmanager
def inside(project, cwd=None):
    """This process as one of the project. It gets `project.driver`, as the simulator loads only into new ones."""
    with (
        chdir(cwd or project.root),
        mock.patch.dict(os.environ, project.env, clear=True),
        mock.patch.object(tempfile, "tempdir", str(project.tmp)),
        mock.patch.object(masking, "_declared", set()),
        mock.patch.object(guardian, "open_driver", lambda: project.driver),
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
