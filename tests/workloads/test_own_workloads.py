"""The user's own script or function."""

import json
import statistics

import pytest

from support.project import commit_all

pytestmark = [pytest.mark.slow, pytest.mark.in_process]

WRITER = """
    import json, pathlib, sys
    for name, text in json.loads(pathlib.Path("files.json").read_text()).items():
        pathlib.Path(sys.argv[1], name).write_text(text)
"""


def writing(project, files, **keys):
    project.write("suites/files.json", json.dumps(files))
    return [*project.script_suite("writer", WRITER, ["{out}"], results="*", **keys), "--json"]


def test_a_commands_results_are_read_and_the_suite_may_set_units(project):
    options = {"sc*": {"unit": "points", "better": "higher", "min_change": 0.1}}
    suite = writing(project, {"a.json": '{"latency_ms": 2, "score": 5, "note": "x"}'}, metrics=options)
    [case] = project.bench(*suite).expect(0, "not numbers: note").json["cases"]
    assert list(case["metrics"]) == ["latency_ms", "score", "wall time"]
    assert case["metrics"]["latency_ms"] == {"unit": "ms", "better": "lower", "samples": [2]}
    assert case["metrics"]["score"] == options["sc*"] | {"samples": [5]}


def test_named_results_become_cases_and_a_bad_file_costs_only_itself(project):
    table = "dev,name,batch_size,speedup\ncpu,good,1,1.5\ncpu,zero,0,0\n"
    result = project.bench(*writing(project, {"a.csv": table, "b.json": "{\n", "c.json": '{"n": 1}'}))
    cases = result.expect(6, "b.json, line 2").json["cases"]
    assert [(case["name"], case["status"]) for case in cases] == [
        ("writer", "failed"),
        ("good", "ok"),
        ("zero", "failed"),
    ]
    assert (cases[0]["metrics"]["n"]["samples"], cases[1]["metrics"]["speedup"]["samples"]) == ([1], [1.5])
    project.bench("--resume", "latest").expect(6, "2 of 3 cases failed")


def test_an_exit_0_with_no_output_is_a_failure(project):
    project.bench(*writing(project, {})).expect(6, "exited 0, but wrote no {out}/*")


def test_exclude_and_only(project):
    matrix = {"n": [1, 2], "fast": [True, False], "exclude": [{"n": 2, "fast": False}]}
    suite = [*project.script_suite("grid", "", matrix=matrix), "--json"]
    names = [case["name"] for case in project.bench(*suite, "--only", "*fast=false").expect(0).json["cases"]]
    assert names == ["n=1,fast=false"]
    project.bench(*suite, "--set=fsat=true", "--plan").expect(0, "Did you mean 'fast'?")


def test_a_resume_refuses_code_that_was_edited_since(project):
    suite = project.script_suite("quick", "")
    commit_all(project.root)
    project.bench(*suite).expect(0)
    project.write("suites/quick.py", "print('edited')")
    project.invoke("bench", "--resume=latest").expect(3, "with changes")


def test_finished_cases_are_skipped_until_the_code_changes(project):
    suite = [*project.script_suite("grid", "import sys; sys.exit(int(sys.argv[1]))", ["{n}"], matrix={"n": [0, 1]})]
    commit_all(project.root)

    def statuses(code, *flags):
        return [
            c["status"] for c in project.bench(*suite, "--skip-finished", "--json", *flags).expect(code).json["cases"]
        ]

    assert statuses(6) == ["ok", "failed"]
    assert statuses(6) == ["skipped", "failed"]
    assert statuses(0, "--only", "n=0") == ["skipped"]
    commit_all(project.root)
    assert statuses(6) == ["ok", "failed"]


FUNCTIONS = """
    import time, torch
    from mylib import SIZE

    def case(params, device):
        x = torch.ones(SIZE, device=device)
        kind = params["kind"]
        if kind == "sleep":
            return {"run": lambda: time.sleep(0.01), "reset": lambda: time.sleep(0.05), "flops": 1e6, "bytes": 2e9}
        if kind == "in-place":
            return {"run": lambda: x.mul_(2), "reset": lambda: x.fill_(1), "reference": lambda: x + x}
        if kind == "wrong":
            return {"run": lambda: x * 1.01, "reference": x}
        if kind == "close":
            return {"run": lambda: x * 1.01, "reference": x, "rtol": 0.02}
        if kind == "nan":
            return {"run": lambda: x * float("nan"), "reference": x}
        return {"skip": {"skip": "no tensor cores"}, "typo": {"run": x.sum, "flop": 1}, "tensor": x}.get(kind, x.sum)
"""


def function_suite(project, kinds):
    project.write("mylib.py", "SIZE = 64")
    project.write("suites/mine.py", FUNCTIONS)
    keys = {"params": {"max_seconds": 0.2}, "matrix": {"kind": kinds}}
    project.write("suites/mine.toml", {"workload": "function", "entry": "mine.py:case", **keys})
    return ["--suite", "mine", "--json"]


def test_a_function_is_timed_without_its_reset_and_gets_rates_and_a_trace(project, probe_in_process):
    run = project.bench(*function_suite(project, ["sleep", "plain"]), "--set", "profile=true").expect(0).json
    sleep, plain = run["cases"]
    times = sleep["metrics"]["time"]["samples"]
    assert min(times) >= 10
    assert sleep["metrics"]["FLOP/s"]["samples"] == pytest.approx([1e9 / time for time in times])
    assert sleep["metrics"]["GB/s"]["samples"] == pytest.approx([2e3 / time for time in times])
    assert plain["details"]["stopped"] in ("tight", "time")
    assert plain["details"]["calls_per_sample"][0] > 1
    assert statistics.median(plain["metrics"]["time"]["samples"]) > 0
    assert (
        "aten::sum" in (project.results / run["id"] / plain["log"]).with_name("out").joinpath("trace.json").read_text()
    )


def test_a_function_is_checked_against_its_reference(project, worker_in_process):
    expected = {
        "in-place": ("ok", ""),
        "close": ("ok", ""),
        "wrong": ("failed", "differs from the reference"),
        "nan": ("failed", "differs from the reference"),
        "skip": ("skipped", "no tensor cores"),
        "typo": ("failed", "unknown key 'flop'"),
        "tensor": ("failed", "must return the callable"),
    }
    cases = project.bench(*function_suite(project, list(expected))).expect(6).json["cases"]
    for case, (status, reason) in zip(cases, expected.values(), strict=True):
        assert (case["status"], reason in (case["error"] or "")) == (status, True), case


@pytest.mark.parametrize(
    ("params", "assignment", "warning"),
    [
        ({"max_secnods": 1}, "size=2", "Did you mean 'max_seconds'?"),
        ({}, "sizee=2", "Did you mean 'size'?"),
        ({}, "size=2,3", "--set 'size=[2,3]'"),
        ({"speed": 1, "max_seconds": 1, "names": "a"}, "names=a,b", None),
    ],
)
def test_a_likely_slip_in_a_free_parameter_gets_a_warning(project, params, assignment, warning):
    project.write("suites/f.py", "")
    suite = {"workload": "function", "entry": "f.py:f", "params": params, "matrix": {"size": [1]}}
    project.write("suites/f.toml", suite)
    said = project.bench("--suite=f", f"--set={assignment}", "--plan").expect(0).stderr
    assert warning in said if warning else "Did you mean" not in said and "one string" not in said
