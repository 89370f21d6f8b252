"""Causes from real evidence, recorded in this process, of two versions of a small installed package."""

import importlib.util
import os
import platform
import shutil
import subprocess
from unittest import mock

import pytest
import torch

from nightbench.history import evidence as stored
from nightbench.judge.causes.cases import Witness, explain_case
from nightbench.model.evidence import Evidence
from nightbench.model.verdict import Outcome, Verdict
from nightbench.worker import evidence
from support import training
from support.histories import as_run
from support.needs import program

X = torch.randn(256, 256)
PLAIN = """
def scale(x):
    '''The manual.'''
    return x * 2

def apply(x):
    return scale(x)
"""


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "_SECONDS", 0.05)

    def recorded(work):
        work()
        with mock.patch.dict(os.environ, stored.variables(tmp_path)):
            evidence.record(work, "cpu")
        stored.keep(tmp_path)
        return Evidence.model_validate(stored.read(tmp_path / stored.FILE) | {"yardstick": 1})

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield recorded
    torch.set_num_threads(threads)


@pytest.fixture
def using(tmp_path, record):
    def recorded(source):
        path = tmp_path / str(len(os.listdir(tmp_path))) / "site-packages/toy.py"
        path.parent.mkdir(parents=True)
        path.write_text(source)
        spec = importlib.util.spec_from_file_location("toy", path)
        spec.loader.exec_module(toy := importlib.util.module_from_spec(spec))
        return record(lambda: toy.apply(X))

    return recorded


def explain(base, head, word="regressed", packages=None):
    before, after = (sum(row.seconds for row in (*side.operators, *side.functions)) for side in (base, head))
    keys = {"unit": "s", "better": "lower", "base": before, "head": after, "packages": packages or {}}
    verdict = Verdict("s", "s", "c", "time", Outcome(word), "as measured", after / before, **keys)
    return explain_case(verdict, *(Witness(as_run(group="a"), [side]) for side in (base, head)))


def test_new_operators_are_one_cause_under_the_function_that_changed(using):
    base, head = using(PLAIN), using(PLAIN.replace("x * 2", "(x.sort()[0].exp() + x.cumsum(0)).contiguous() * 2"))
    found = explain(base, head, packages={"toy": ["1", "2"], "unused": ["1", "2"]})
    first, versions = found.causes
    assert (first.name, first.share > 0.9) == ("scale", True)
    assert "scale() at toy.py:2 has changed: it now also calls aten::sort" in first.text
    assert "at test_call_causes.py:" in first.text
    assert found.functions[0].diff.endswith(
        "-    return x * 2\n+    return (x.sort()[0].exp() + x.cumsum(0)).contiguous() * 2"
    )
    assert versions.text == "the versions differ: toy 1 -> 2; 1 package that the call does not run differs"
    assert explain(head, base, "improved").causes[0].name == "scale"


def test_added_python_is_traced_through_a_refactoring_to_its_new_caller(using):
    old = "import json\nsave = lambda: json.dumps(list(range(99)), indent=1)\ndef apply(x):\n    save()\n"
    new = (
        old.replace("    save()", "    both()") + "def both():\n    save()\n    log()\ndef log():\n    save(), save()\n"
    )
    first = explain(using(old), using(new)).causes[0]
    assert (first.kind, first.name) == ("python", "apply")
    assert "log() in toy.py, and so dumps() in json/__init__.py (3 calls instead of 1)" in first.text


@pytest.mark.parametrize(
    ("loop", "is_edited"), [("for _ in range(90_000): pass", True), ("for _ in range(N): pass", False)]
)
def test_a_packages_function_that_only_takes_longer_is_named(using, loop, is_edited):
    slow = PLAIN.replace("    return x * 2", f"    {loop}\n    return x * 2")
    found = explain(using(PLAIN if is_edited else f"N = 0{slow}"), using(f"N = 90_000{slow}"))
    first = found.causes[0]
    assert (first.name, "has changed" in first.text, bool(found.functions[0].diff)) == ("scale", is_edited, is_edited)


def test_another_docstring_is_no_change(using):
    old, new = (using(PLAIN.replace("manual", word)) for word in ("manual", "long\n    guide"))
    assert old.call_graph.functions["toy.py:scale"].digest == new.call_graph.functions["toy.py:scale"].digest


@pytest.mark.slow
def test_python_inside_an_operator_is_counted_and_timed(record):
    steps = [0]

    def count(x):
        for _ in range(steps[0]):
            pass
        return x.clone()

    library = torch.library.Library("in_test", "DEF")
    library.define("count(Tensor x) -> Tensor")
    library.impl("count", count, "CPU")
    base = record(lambda: torch.ops.in_test.count(X))
    steps[0] = 200_000
    head = record(lambda: torch.ops.in_test.count(X))
    assert any(edge[0] == "in_test::count" and edge[2].endswith(".count") for edge in head.call_graph.edges)
    assert [(cause.kind, cause.name) for cause in explain(base, head).causes[:1]] == [("python", "count")]


@pytest.mark.slow
def test_a_new_line_of_a_training_step_is_named_with_its_phase(record, monkeypatch):
    step = training.setup({}, "cpu")
    base = record(step)
    monkeypatch.setattr(training, "PLANT", "clipping")
    head = record(step)
    # Only what is new keeps its time, so that no noise is a larger cause.
    known = {row.name for row in base.operators}
    for side in (base, head):
        side.operators = [
            row if row.name not in known else row.model_copy(update={"seconds": 1e-9}) for row in side.operators
        ]
        side.functions = []
    [cause] = explain(base, head).causes
    assert cause.name == "clip_grad_norm_"
    assert "is new at training.py:" in cause.text
    assert "between the backward pass and the optimizer" in cause.text
    assert {site.phase for site in head.call_graph.sites} >= {
        "in the forward pass",
        "in the backward pass",
        "in the optimizer",
    }


def test_perf_names_the_native_function_of_an_operator(record, tmp_path):
    if subprocess.run(
        [program("perf"), "record", "-e", "cpu-clock", "-N", "-o", tmp_path / "data", "true"], check=False
    ).returncode:
        pytest.skip("this kernel lets no one sample")
    hottest = record(lambda: X.sort()).symbols[0]
    assert (hottest.within, hottest.library, hottest.size > 0) == ("aten::sort", "libtorch_cpu", True)


def test_without_perf_the_cause_says_what_is_not_known(record):
    with mock.patch.object(shutil, "which", return_value=None):
        base = record(lambda: X.sort())
    head = base.model_copy(
        update={"operators": [r.model_copy(update={"seconds": 3 * r.seconds}) for r in base.operators]}
    )
    assert "is not known, as perf is not installed" in explain(base, head).causes[0].text
    assert base.build["interpreter"].startswith(platform.python_version())
