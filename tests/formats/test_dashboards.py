"""The dashboards' own rules: which records share a row, what a pass rate counts, and what is marked as in doubt."""

import copy
import json
from types import SimpleNamespace

import pytest

from nightbench.formats.destination import FORMATS
from nightbench.formats.writers.base import Job, Options
from nightbench.history.ci_job import describe_ci
from nightbench.workloads.suite import load_cases
from support.histories import as_run
from support.project import REPOSITORY

STORED = json.loads((REPOSITORY / "tests/format1/run/run.json").read_text())
FLAGGED = {"flags": {"throttled": "the clock fell"}}
MILLISECONDS = {"unit": "ms", "better": "lower", "samples": [2.0]}


def run_of(suite, *assignments, env="pinned", metrics=("time",), **changes):
    run = copy.deepcopy(STORED) | {"variant": None, "request": {"assignments": list(assignments)}}
    run["environment"]["name"] = env
    entry = {"suite": suite, "workload": suite, "workload_version": 1, "status": "ok", "error": None, "log": "log.txt"}
    entry |= {"metrics": dict.fromkeys(metrics, MILLISECONDS), "details": {"load_seconds": 1}} | changes
    cases = load_cases([suite], assignments, [], REPOSITORY)
    return run | {"cases": [entry | {"name": case.name, "params": case.params} for case in cases]}


def published(name, run, folder=None, **options):
    return FORMATS[name].items(Job(as_run(**run), folder, Options(**options), SimpleNamespace(is_bucket=False)))


def records(run):
    return json.loads(published("v3", run)[0].content)


def hud_key(record):
    model, benchmark, [runner] = record["model"], record["benchmark"], record["runners"]
    columns = model["name"], model["backend"], benchmark["mode"], benchmark["dtype"], runner["name"], runner["type"]
    return *columns, benchmark["extra_info"].get("compile", "true")


@pytest.mark.parametrize(
    ("suite", "key", "values"),
    [
        ("llama", "batch_size", [1, 8]),
        ("llama", "dtype", ["bfloat16", "float32"]),
        ("llama", "max_new_tokens", [16, 32]),
        ("llama", "model", ["one/same", "other/same"]),
        ("micro", "model_type", ["linear", "ln_linear_relu"]),
        ("micro", "compile_mode", ["default", "max-autotune"]),
        ("dynamo", "sequence_length", [16, 32]),
        ("torchbench-dynamo", "precision", ["amp", "float32"]),
    ],
)
def test_cases_that_differ_never_share_a_row_of_the_hud(suite, key, values):
    together = records(run_of(suite, f"{key}={json.dumps(values)}"))
    apart = [record for value in values for record in records(run_of(suite, f"{key}={value}"))]
    elsewhere = records(run_of(suite, f"{key}={values[0]}", env="nightly-cpu"))
    for group in (together, apart + elsewhere):
        assert len(set(map(hud_key, group))) == len(group)


def test_a_case_keeps_its_row_whatever_else_the_run_holds():
    run = run_of("llama", "batch_size=[1, 8]")
    assert hud_key(records(run)[-1]) == hud_key(records(run | {"cases": run["cases"][-1:]})[0])


def test_the_micro_page_and_the_torchao_page_find_what_they_filter_on():
    for mode, compiled in (("eager", "false"), ("default", "true")):
        extra = records(run_of("micro", f"compile_mode={mode}"))[0]["benchmark"]["extra_info"]
        assert (extra["compile"], extra["use_compile"]) == (compiled, compiled)
    for arguments, recipe in (("", "noquant"), ("--quantization int8dynamic", "int8dynamic")):
        record = records(run_of("torchbench-dynamo", "model=alexnet", f"args={arguments}"))[0]
        found = (
            record["model"]["origins"][0],
            record["model"]["name"],
            record["benchmark"]["extra_info"]["quantization"],
        )
        assert found == ("torchbench", "alexnet", recipe)


@pytest.mark.parametrize(("event", "sha"), [("pull_request", "head"), ("push", "merge")])
def test_a_pull_request_is_published_under_its_own_commit(monkeypatch, tmp_path, event, sha):
    (path := tmp_path / "event.json").write_text('{"pull_request": {"head": {"sha": "head"}}}')
    for name, value in {"SHA": "merge", "EVENT_NAME": event, "EVENT_PATH": str(path)}.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    assert describe_ci().sha == sha


def torchbench_files(folder, **changes):
    texts = {
        "accuracy.csv": "dev,name,batch_size,accuracy\ncpu,a,4,fail_accuracy\ncpu,b,4,eager_variation\n",
        "speed.csv": "dev,name,batch_size,speedup\ncpu,a,0,0.000000\ncpu,b,4,1.5\n",
        "metrics.json": '{"metrics": {"b": 1.5}}',
        "notes.txt": "1.5",
    }
    (folder / "out").mkdir()
    for name, text in texts.items():
        (folder / "out" / name).write_text(text)
    run = run_of("torchbench-dynamo", "model=b", **changes)
    items = published("torchbench-csv", run | {"cases": run["cases"][:1]}, folder, match="*")
    contents = (item.content if isinstance(item.content, bytes) else item.content.read_bytes() for item in items)
    return texts, {item.key.rpartition("/")[2]: data.decode() for item, data in zip(items, contents, strict=True)}


def test_failed_accuracy_rows_stay_and_rows_of_zeros_go(tmp_path):
    written, sent = torchbench_files(tmp_path)
    assert sent == written | {"speed.csv": "dev,name,batch_size,speedup\ncpu,b,4,1.5\n"}


def test_a_failed_case_still_counts_in_the_pass_rate(tmp_path):
    written, sent = torchbench_files(tmp_path, status="failed")
    assert sent == {"accuracy.csv": written["accuracy.csv"]}


def test_flagged_torchbench_files_are_marked_or_left_out(tmp_path):
    _, sent = torchbench_files(tmp_path, **FLAGGED)
    assert sent["speed.csv"] == "dev,name,batch_size,speedup,nightbench_flags\ncpu,b,4,1.5,throttled\n"
    assert json.loads(sent["metrics.json"])["nightbench_flags"] == "throttled"
    assert "notes.txt" not in sent


@pytest.mark.parametrize("name", ["v3", "github-action-benchmark", "llm-perf"])
@pytest.mark.parametrize("changes", [{}, FLAGGED])
def test_flagged_numbers_are_marked(name, changes):
    metrics = ("peak memory", "prefill latency", "decode latency", "per-token latency")
    last = published(name, run_of("llm-perf", metrics=metrics, **changes))[-1]
    assert (b"throttled" in last.content) == bool(changes)
    assert last.keep == (name == "llm-perf" and bool(changes))
