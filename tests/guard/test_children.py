"""The guard's children, from inside the host."""

import sys

import psutil
import pytest

from nightbench.base import masking
from nightbench.guard.command import Command
from nightbench.tasks.chain import guard_apart
from support.project import wait_until


@pytest.fixture
def guard():
    with guard_apart(None) as guard:
        yield guard


def test_a_task_that_changes_nothing_has_no_guardian_until_it_starts_a_child():
    before = set(psutil.Process().children())
    with guard_apart(None) as guard:
        assert set(psutil.Process().children()) == before
        assert guard.run(Command(["true"])).ok
        assert len(set(psutil.Process().children()) - before) == 1
    assert set(psutil.Process().children()) == before


def test_a_program_that_cannot_start_says_why_in_the_log(guard, tmp_path):
    finished = guard.run(Command([str(tmp_path / "gone")]), log=tmp_path / "log")
    assert (finished.code, "cannot start" in finished.output) == (127, True)
    assert "No such file" in (tmp_path / "log").read_text()


def test_output_is_masked_and_echoed_in_lines_and_a_captured_stdout_is_not(guard, monkeypatch):
    monkeypatch.setattr(masking, "_declared", {"hunter2-hunter2"})
    script, lines = "import os; os.write(2, b'one hunter2-hunter2\\ntwo hunter2'); print('hunter2-hunter2')", []
    finished = guard.run(Command([sys.executable, "-S", "-c", script]), capture_stdout=True, echo=lines.append)
    assert lines == ["one ***", "two hunter2"]
    assert (finished.output, finished.stdout) == ("one ***\ntwo hunter2", "hunter2-hunter2\n")


def test_a_background_child_that_ends_is_noticed(guard):
    lines = []
    guard.start(Command(["sh", "-c", "printf bye; exit 3"]), lines.append)
    assert (wait_until(lambda: guard.beside[0].ended).code, lines) == (3, ["bye"])
