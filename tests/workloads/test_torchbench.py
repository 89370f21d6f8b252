"""The shipped TorchBench suites, on a small repository of our own with the same layout."""

import json
import re

import pytest

from support.channels import bench, stock, write_spec
from support.project import commit_all
from support.wheels import add_wheel, nightly

RUNNER = """
    import json, pathlib, sys
    name, *words = sys.argv[1:]
    out = pathlib.Path(".userbenchmark", name)
    out.mkdir(parents=True, exist_ok=True)
    (out / "run.log").write_text(json.dumps([words, pathlib.Path("installed").read_text()]))
    if name == "dynamo":
        model = words[words.index("--only") + 1]
        rows = {"good": "cpu,good,4,1.5,20", "zeros": "cpu,zeros,0,0"}
        if model in rows and "--inductor" in words:
            table = pathlib.Path(words[words.index("--output") + 1])
            table.write_text(f"dev,name,batch_size,speedup,abs_latency\\n{rows[model]}\\n")
    elif "crash" in words:
        sys.exit("it crashed")
    elif "silent" in words:
        print("Failed to import user benchmark module")
    else:
        metrics = {"model=a, metric=latencies": 2.5, "model=a, metric=gpu_peak_mem": "failed"}
        metrics["model=b, metric=latencies"] = "not_implemented"
        (out / "metrics-2.json").write_text(json.dumps({"name": name, "environ": {}, "metrics": metrics}))
"""
INSTALL = "import sys, numpy, torchaudio, torchvision; open('installed', 'w').write(' '.join(sys.argv[1:]))"


@pytest.fixture
def torchbench(project, index):
    channel = stock(index, 0)
    add_wheel(channel, "torchaudio", nightly("2.11.0", 0))
    for name in ("numpy", "pip", "torchaudio"):
        add_wheel(index.folder / "simple", name, "99")
    write_spec(project)
    project.write("tb/run_benchmark.py", RUNNER)
    project.write("tb/install.py", INSTALL)
    project.write("tb/.userbenchmark/optim/metrics-1.json", '{"stale": 1}')
    for name in ("optim", "dynamo"):
        project.write(f"tb/userbenchmark/{name}/run.py", "")
    commit = commit_all(project.root / "tb")
    return lambda *flags: bench(project, "--set=checkout.repo=tb", f"--set=checkout.ref={commit}", *flags)


def run_log(project, run, index=0):
    return json.loads(
        (project.results / run["id"] / run["cases"][index]["log"]).with_name("out").joinpath("run.log").read_text()
    )


def test_a_userbenchmark(project, torchbench):
    flags = ["--suite=torchbench", "--set=userbenchmark=optim"]
    run = torchbench(*flags, "--set=args=--models b,a -x '$(one word)' -d {device}").expect(6, "not_implemented").json
    assert [(c["name"], c["status"], list(c["metrics"])) for c in run["cases"]] == [
        ("torchbench", "ok", ["wall time"]),
        ("model=a", "ok", ["latencies"]),
        ("model=b", "failed", []),
    ]
    assert run_log(project, run) == [["--models", "b,a", "-x", "$(one word)", "-d", "cpu"], "a b"]
    assert run["environment"]["packages"]["torchaudio"] == nightly("2.11.0", 0)
    run = torchbench(*flags, '--set=args=["crash", "silent"]').expect(6, "it crashed", "exited 0, but wrote no").json
    assert run_log(project, run) == [["crash"], ""]
    torchbench("--suite=torchbench", "--set=userbenchmark=optin").expect(6, "Did you mean 'optim'?")


def test_dynamo_times_inductor_with_a_case_for_each_model(project, torchbench):
    run = torchbench("--suite=torchbench-dynamo", '--set=model=["zeros", "good", "absent"]').expect(6).json
    zeros, good, absent = run["cases"]
    assert (good["status"], good["metrics"]["speedup"]["samples"]) == ("ok", [1.5])
    assert re.search("row of zeros.*wrote no row", zeros["error"] + absent["error"], re.DOTALL)
    assert run_log(project, run, 1)[1] == "absent good zeros"
