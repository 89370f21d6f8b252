"""The `serving` workload, with the real GuideLLM."""

import json
import math

import pytest

from support.served import SERVER, Served

pytestmark = pytest.mark.slow


def test_the_shipped_suite_loads_a_real_server_with_a_real_model(project):
    small = ["--set=concurrency=[1,2]", "--set=prompt_tokens=8", "--set=output_tokens=4", "--set=requests=2"]
    result = project.bench(
        "--suite=serving", *small, "--set=api=completions", "--set=ignore_eos=[false,true]", "--json"
    )
    first, refused, second, _ = (run := result.expect(6, "time per token").json)["cases"]
    assert refused["metrics"]["failed requests"]["samples"] == [2]
    assert refused["error"].endswith("set that parameter to false")
    assert first["details"]["server_log"] == second["details"]["server_log"]
    for case in (first, second):
        assert case["output"]["work"]["completed requests"] == 2
        assert 1 < case["output"]["work"]["output tokens per request"] <= 4
        values = {name: metric["samples"][0] for name, metric in case["metrics"].items()}
        assert values["failed requests"] == 0
        assert 0 < values["time to first token"] < 1e3 * values["request latency (p99)"]
        assert values["server memory"] > 0.27  # the weights
    report = next((project.results / run["id"]).glob("cases/003*/out/guidellm.json"))
    requests = json.loads(report.read_text())["benchmarks"][0]["requests"]["successful"]
    seconds = max(r["request_end_time"] for r in requests) - min(r["request_start_time"] for r in requests)
    assert math.isclose(values["throughput"], sum(r["output_tokens"] for r in requests) / seconds, rel_tol=0.2)
    assert not project.leftovers()


def test_both_sides_get_the_same_new_prompts_and_a_shorter_answer_is_found(project):
    (served := Served(project)).serving_suite([2])
    project.env["HTTP_PROXY"] = project.env["http_proxy"] = "http://127.0.0.1:9"
    project.env["NO_PROXY"] = project.env["no_proxy"] = ""
    result = served.compare({}, {"tokens": 20}).expect(9, "output tokens per request are 2 instead of 10")
    assert {v["verdict"] for v in result.json["verdicts"] if v["metric"] != "output"} == {"inconclusive"}
    by_server = {start["pid"]: [] for start in served.events("start")}
    for event in served.events():
        by_server[event["pid"]].append(event["event"])
    assert all(len(set(prompts)) == len(prompts) for prompts in by_server.values())
    assert len({frozenset(prompts) for prompts in list(by_server.values())[:2]}) == 1
    assert not project.leftovers()


@pytest.mark.in_process
def test_the_plan_has_each_start(project):
    project.write(
        "suites/own.toml", {"workload": "serving", "server": SERVER, "params": {"model": "m", "output_tokens": 8}}
    )
    assert "Did you mean" not in project.bench("--suite=own", "--plan").expect(0).output
    plan = project.bench("--suite=serving", "--set=model=['a','b']", "--plan", "--json").expect(0).json["plan"]
    assert [line.split()[5] for line in plan["servers"]] == ["a", "b"]
    assert len(plan["cases"]) == 6


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("flag", "error"),
    [
        ("concurrency=0", "concurrency"),
        ("requests=2", "never reach"),
        ("api=grpc", "api"),
        ("server.timout=3", "Did you mean"),
    ],
)
def test_a_bad_load_is_refused(project, flag, error):
    project.bench("--suite=serving", "--set", flag).expect(2, error)
