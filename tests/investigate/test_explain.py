"""`explain` on real torch code, and on stored runs that have no evidence."""

import json
import subprocess
import sys

import pytest

from nightbench.history import evidence
from support.histories import case, store_run
from support.quick_sides import bare_python, use_small_torch

pytestmark = pytest.mark.in_process

SECRET = "hunter2_hunter2*"
MODEL = f"""
    from __future__ import annotations
    import os, time, torch
    KEY = "{SECRET}"

    def wait_for_data():
        time.sleep(0.05)

    def make(params, device):
        x = torch.ones(params["size"])
        return lambda: (os.environ.get("PLANTED") and wait_for_data(), x + 1)

    if __name__ == "__main__":
        raise SystemExit("not the benchmark")
"""


@pytest.mark.slow
@pytest.mark.usefixtures("one_import")
def test_stored_runs_are_explained_and_reported_from_their_evidence(project):
    project.env["API_TOKEN"] = SECRET
    project.write("suites/model.py", MODEL)
    params = {"size": 8, "max_seconds": 0.05, "label": SECRET}
    project.write("suites/m.toml", {"workload": "function", "entry": "model.py:make", "params": params})
    base = project.bench("--suite=m", "--json").expect(0).json["id"]
    project.env["PLANTED"] = "1"
    head = project.bench("--suite=m", "--json").expect(0).json["id"]
    for name in (base, head):  # on a busy machine the runs are flagged, and a flagged run is never blamed
        path = project.results / name / "run.json"
        run = json.loads(path.read_text())
        run["cases"][0]["flags"] = {}
        path.write_text(json.dumps(run))
    sides = [f"--base={base}", f"--head={head}", "--metric=time", "--json"]

    (found,) = (
        project.invoke("explain", *sides, "--out=a/report").expect(0, "wait_for_data() at model.py:7").json["cases"]
    )
    first = found["causes"][0]
    assert (found["case"], first["kind"], first["name"]) == ("m", "python", "wait_for_data")
    assert len(project.runs()) == 2

    written = {path.name: path.read_text() for path in (project.root / "a/report").iterdir()}
    assert set(written) == {"report.md", "reproduce.py", "base.lock", "head.lock", "base.trace.json", "head.trace.json"}
    assert not any("hunter2" in text for text in written.values())
    assert all(words in written["report.md"] for words in ("wait_for_data", "PyTorch version: ", "python reproduce.py"))
    assert "aten::add" in {event["name"] for event in json.loads(written["head.trace.json"])["traceEvents"]}
    (project.folder / "alone.py").write_text(written["reproduce.py"])
    said = subprocess.check_output([sys.executable, "-I", "alone.py"], cwd=project.folder, env=project.env, text=True)
    assert float(said.split()[2]) >= 50


def test_runs_without_evidence_get_their_figures_and_packages(project):
    base = store_run(project.results, 0, [case("a", 10), case("b", 10), case("c", 10)])
    head = store_run(project.results, 1, [case("a", 10), case("b", 20), case("c", 0, status="failed")])
    flags = ["explain", f"--base={base}", f"--head={head}", "--json"]
    cases = project.invoke(*flags).expect(0, "no evidence from the base or the head").json["cases"]
    assert [(c["case"], c["ratio"] and round(c["ratio"]), [x["kind"] for x in c["causes"]]) for c in cases] == [
        ("b", 2, ["package"]),
        ("c", None, []),
        ("a", 1, []),
    ]
    assert len(project.invoke(*flags, "--only=b", "--fail-on=regressed").expect(9).json["cases"]) == 1
    project.invoke(*flags, "--only=z").expect(2, "matches no case")
    project.invoke(*flags, "--out=tasks.py").expect(2, "is a file")
    project.invoke(*flags, "--out=report", "--plan").expect(0)
    assert not (project.root / "report").exists()
    project.invoke(*flags, "--out=report").expect(0, "lacks torch.utils.collect_env")
    assert "s/b is slower with torch 2.15.0.dev20260102" in (project.root / "report/report.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["true", "false"])
def test_the_setting_decides_whether_a_process_is_asked_for_evidence(project, setting):
    project.env["NIGHTBENCH_EVIDENCE"] = setting
    suite = project.script_suite("asked", "import os; print('NIGHTBENCH_EVIDENCE_FILE' in os.environ)")
    assert setting.title() in project.log_of(project.bench(*suite, "--json").expect(0).json)


@pytest.mark.slow
def test_a_crash_under_the_profiler_does_not_fail_the_case(project):
    profiler = "types.SimpleNamespace(_profiler_enabled=lambda: os._exit(139))"
    use_small_torch(project, f"import os\n_C = types.SimpleNamespace(_autograd={profiler})")
    project.write("suites/model.py", "make = lambda params, device: lambda: None")
    project.write("suites/m.toml", {"workload": "function", "entry": "model.py:make", "params": {"max_seconds": 0.05}})
    run = project.invoke("bench", "--python", bare_python(project), "--suite=m", "--json").expect(0).json["id"]
    (path,) = (project.results / run).rglob(evidence.FILE)
    assert evidence.read(path)["lacks"]["the profile"] == "the process ended under the profiler"
