"""What a `command` suite reads: the numbers that it prints, and the tables that it writes."""

import sys
from types import SimpleNamespace

import pytest

from nightbench.base.errors import BadInput
from nightbench.model.run import Metric, Reading
from nightbench.workloads.outputs import read_printed
from nightbench.workloads.suite import load_suite
from nightbench.workloads.torchbench import drop_gpu_peak_mem


def printed(stdout, stderr="", **patterns):
    finished = SimpleNamespace(stdout=stdout, output=stdout + stderr, last_lines=lambda count: stdout.strip())
    return read_printed(patterns, finished)


def test_each_match_is_a_sample():
    text = "step: \x1b[1m1,250.5\x1b[0m ms\rstep: 3e2 ms\nloaded in 2 s\nscore 7.\n"
    found = printed(text, step_ms=r"^step: (\S+) ms$", load=r"in (.*)", score=r"score ([\d.]+)").metrics
    assert {name: list(metric.as_json().values()) for name, metric in found.items()} == {
        "step_ms": ["ms", "lower", [1250.5, 300]],
        "load": ["s", "lower", [2]],
        "score": ["", None, [7]],
    }


@pytest.mark.parametrize(
    ("stdout", "stderr", "error"),
    [
        ("done\n", "", "matches nothing on stdout. Its last line: done"),
        ("", "took 5\n", "prints it to stderr"),
        ("took 5\ntook nan\n", "", "found 'nan' where a number should be"),
        ("took 0.000\n", "", "0 (not measured)"),
    ],
)
def test_a_pattern_that_gives_no_number_fails_the_case(stdout, stderr, error):
    reading = printed(stdout, stderr, t_ms=r"took (\S+)")
    assert reading.status == "failed" and "'t_ms'" in reading.error and error in reading.error


@pytest.mark.parametrize(
    ("stdout", "pattern", "expected"),
    [
        ("2,048.5 img/s", r"([\d.]+) img/s", "048.5 of 2,048.5"),
        ("rate: 2,048.5", r"rate: ([\d.]+)", "2 of 2,048.5"),
        ("took 7.5e-05 s", r"took ([\d.]+)", "7.5 of 7.5e-05"),
        ("took 7.5e-05 s", r"([\d.]+) s", "05 of 7.5e-05"),
        ("took 12.5 ms", r"(\d+) ms", "5 of 12.5"),
        ("mm,128,256.5", r"^mm,\d+,([\d.]+)", [256.5]),
        ("mm,128,256.5", r"^mm,(\d+),", [128]),
        ("mm,1024,256.5", r"([\d.]+)$", [256.5]),
        ("took 12, then 13.", r"(\d+)", [12, 13]),
    ],
)
def test_a_pattern_that_cuts_a_number_in_two_fails_the_case(stdout, pattern, expected):
    reading = printed(stdout, x=pattern)
    if isinstance(expected, str):
        assert (reading.status, reading.metrics) == ("failed", {}) and f"takes only {expected}." in reading.error
    else:
        assert reading.metrics["x"].samples == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("stdout.t = 'took'", "has 0 groups"),
        ("stdout.t = '('", "not a regular expression"),
        ("key = 'n'", "needs `results`"),
    ],
)
def test_a_bad_suite_is_refused(tmp_path, keys, message):
    (path := tmp_path / "s.toml").write_text(f"workload = 'command'\nrun = ['true']\n{keys}")
    with pytest.raises(BadInput, match=message):
        load_suite(str(path), tmp_path)


def test_gpu_peak_mem_of_another_card_is_dropped():
    metric = Metric(unit="GB", better="lower", samples=[1])
    both, alone = (
        Reading(metrics={"latencies": metric, "gpu_peak_mem": metric}),
        Reading(metrics={"a_gpu_peak_mem": metric}),
    )
    drop_gpu_peak_mem([both, alone])
    assert (list(both.metrics), list(both.unread), alone.status) == (["latencies"], ["gpu_peak_mem"], "skipped")


@pytest.mark.slow
@pytest.mark.in_process
def test_a_command_prints_writes_and_runs_out_of_memory(project):
    script = """
        import sys
        print("took 9 ms, says the warning", file=sys.stderr)
        print("took 5 ms")
        table = "seed,t_ms\\n1,2\\n2,3" if sys.argv[2] == "1" else '{"error": "CUDA out of memory."}'
        open(sys.argv[1] + "/r.txt", "w").write(table)
    """
    keys = {"results": "*.txt", "stdout": {"load_ms": r"took (\d+)"}, "matrix": {"n": [1, 2]}}
    flags = project.script_suite("s", script, ["{out}", "{n}"], key="seed", **keys)
    run = project.invoke("bench", "--python", sys.executable, *flags, "--json").expect(6).json
    assert {case["name"]: case["status"] for case in run["cases"]} == {
        "n=1": "ok",
        "n=2": "oom",
        "n=1/seed=1": "ok",
        "n=1/seed=2": "ok",
    }
    assert run["cases"][0]["metrics"]["load_ms"]["samples"] == [5]
    assert "took 5 ms" in project.log_of(run)


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.parametrize(
    ("keys", "code", "expected"),
    [({}, 6, {"s": None}), ({"key": "file"}, 0, {"s": None, "bert": [1, 2], "gpt": [5]})],
)
def test_files_that_name_no_case_are_not_pooled(project, keys, code, expected):
    script = """
        import sys
        for name, value in {"bert-20260105": [1, 2], "gpt-20260105": 5}.items():
            open(f"{sys.argv[1]}/{name}.json", "w").write(f'{{"latency_ms": {value}}}')
    """
    flags = project.script_suite("s", script, ["{out}"], results="*.json", **keys)
    cases = project.invoke("bench", "--python", sys.executable, *flags, "--json").expect(code).json["cases"]
    assert {case["name"]: case["metrics"].get("latency_ms", {}).get("samples") for case in cases} == expected
    assert keys or 'key = ["file"]' in cases[0]["error"]
