"""The files of SGLang and GuideLLM, and what becomes of a night that served less."""

import json
import random
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from nightbench.judge.outputs.gaps import Fit, weigh
from nightbench.judge.outputs.nights import level_of
from nightbench.model.run import Output
from nightbench.model.series import Point
from support.fingerprinting import output_of
from support.histories import checked
from support.readings import readings, reports, summary


def sglang(share=1.0, **changes):
    load = {"backend": "sglang", "dataset_name": "random", "request_rate": float("inf"), "max_concurrency": 8}
    load |= {"tag": None, "random_input_len": 64, "random_output_len": 100, "random_range_ratio": 1.0}
    work = {"completed": 10, "total_input_tokens": 640, "total_output_tokens": 1000}
    figures = {"total_output_tokens_retokenized": 1000 * share, "output_throughput": 80, "concurrency": 7.9}
    return load | work | figures | {"median_e2e_latency_ms": 900 * share, "accept_length": None} | changes


def vllm(share=1.0):
    work = {"num_prompts": 10, "completed": 10, "total_input_tokens": 640, "total_output_tokens": 1000 * share}
    return {"model_id": "acme/m", **work, "request_throughput": 4 / share, "median_e2el_ms": 900 * share}


def guidellm(share=1.0, done=200, errors=(), strategy=None, profile="concurrent", constraint="max_requests"):
    def spread(value):
        return {"successful": {"mean": value, "median": value, "percentiles": {"p99": 2 * value}}}

    figures = {"output_tokens_per_second": 80, "time_to_first_token_ms": 30, "inter_token_latency_ms": 9}
    figures |= {"time_per_output_token_ms": 9.2, "request_latency": 0.9 * share}
    figures |= {"prompt_token_count": 64, "output_token_count": 100 * share}
    totals = {"successful": done, "errored": len(errors), "incomplete": 0, "total": done + len(errors)}
    config = {"strategy": strategy or {"type_": "concurrent", "streams": 8}, "profile": {"kind": profile}}
    benchmark = {
        "type_": "generative_benchmark",
        "config": config | {"constraints": {constraint: {}}, "backend": {"model": "acme/m"}},
        "metrics": {name: spread(value) for name, value in figures.items()} | {"request_totals": totals},
        "requests": {"errored": [{"info": {"error": error}} for error in errors]},
    }
    return {"metadata": {"version": 2}, "benchmarks": [benchmark]}


def own_client(share=1.0):
    return {"latency_ms": 900 * share, "Generated Tokens": 1000 * share}


def test_sglang_has_a_case_for_each_line_of_another_load():
    server = {"server_info": {"model_path": "acme/m", "version": "1.0.1"}}
    lines = [sglang(**server), sglang(output_throughput=82, **server), sglang(request_rate=4.0, **server)]
    [report] = reports("\n".join(map(json.dumps, lines)))
    first, second = report.readings
    assert (first.name, second.name) == tuple(f"acme/m,request_rate={rate},max_concurrency=8" for rate in ("inf", 4))
    assert (first.params["random_output_len"], report.packages) == ("100", {"sglang": "1.0.1"})
    assert {name: (m.samples, m.unit, m.better) for name, m in first.metrics.items()} == {
        "output_throughput": ([80, 82], "tok/s", "higher"),
        "median_e2e_latency_ms": ([900, 900], "ms", "lower"),
    }
    assert len(readings([sglang(), sglang(random_input_len=128), sglang(backend="vllm")])) == 3


def test_guidellm_s_time_per_token_leaves_out_the_first():
    [metrics] = summary(guidellm()).values()
    assert list(metrics.items())[:3] == [
        ("throughput", ([80], "tok/s", "higher")),
        ("time to first token", ([30], "ms", "lower")),
        ("time per token", ([9], "ms", "lower")),
    ]
    assert (metrics["time per token (p99)"], metrics["failed requests"][0]) == (([18], "ms", "lower"), [0])
    assert readings(guidellm(done=99))[0].metrics["time per token (p99)"].better is None


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"strategy": {"type_": "synchronous"}}, "concurrency=1"),
        ({"strategy": {"type_": "poisson", "rate": 2.0}}, "poisson,request_rate=2"),
        ({"strategy": {"type_": "constant", "rate": 3.1415}, "profile": "sweep"}, "step=1"),
        ({"strategy": {"type_": "throughput", "max_concurrency": 64}}, "throughput"),
    ],
)
def test_guidellm_s_cases_are_named_by_what_was_asked_for(keys, name):
    assert list(summary(guidellm(**keys))) == [f"acme/m,{name}"]


@pytest.mark.parametrize("document", [sglang(request_rate=4), guidellm(), guidellm(errors=["gone"])])
def test_numbers_that_were_saved_as_text_give_the_same(document):
    assert readings(json.loads(json.dumps(document), parse_int=str, parse_float=str)) == readings(document)


def test_requests_are_no_work_where_the_clock_ends_the_load():
    assert "completed requests" in readings(guidellm())[0].work
    assert "completed requests" not in readings(guidellm(constraint="max_duration"))[0].work


@pytest.mark.parametrize(
    ("document", "error"),
    [
        (sglang(completed=0), "no request completed"),
        (
            sglang(completed=2, errors=["", "Traceback\nrefused", ""]),
            "1 of 3 requests failed, and 2 completed: refused",
        ),
        (guidellm(done=3, errors=["ReadError('gone')"]), "1 of 4 requests failed, and 3 completed: ReadError('gone')"),
    ],
)
def test_a_lost_request_fails_the_case(document, error):
    [reading] = readings(document)
    assert (reading.status, reading.error, reading.work) == ("failed", error, {})


def ingest_nights(project, documents, start=0):
    for number, document in enumerate(documents, start):
        day = datetime.now(UTC) - timedelta(hours=60 - number)
        project.write(f"nights-{start}/{day:%Y-%m-%dT%H%M}.json", json.dumps(document))
    project.invoke("ingest", "--path", f"nights-{start}").expect(0)


def by_kind(document):
    found = {"output": set(), "figures": set()}
    for verdict in document["verdicts"]:
        found["output" if verdict["metric"] == "output" else "figures"].add(verdict["doubt"] or verdict["verdict"])
    return found


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("tool", "share"), [(vllm, 0.1), (vllm, 10), (sglang, 0.1), (guidellm, 0.1), (own_client, 0.1)]
)
def test_other_work_is_a_finding_and_its_figures_are_not_comparable(project, tool, share):
    ingest_nights(project, [*[tool()] * 8, tool(share)])
    expected = {"output": {"changed"}, "figures": {"not comparable"}}
    assert by_kind(found := checked(project, 9)) == expected
    assert len(found["incidents"]) == 1
    base, head = (run["id"] for run in project.runs()[-2:])
    assert by_kind(project.invoke("compare", "--base", base, "--head", head, "--json").expect(9).json) == expected
    ingest_nights(project, [tool()], start=9)
    assert by_kind(checked(project, 0)) == {"output": {"same"}, "figures": {"same"}}


@pytest.mark.in_process
def test_accepted_work_starts_a_baseline_of_its_own(project):
    chance = random.Random(29)
    ingest_nights(project, [vllm(size * chance.gauss(1, 0.003)) for size in [1] * 8 + [10]])
    [incident] = checked(project, 9)["incidents"]
    project.invoke("check", "--accept", incident["id"]).expect(0)
    ingest_nights(project, [vllm(10 * chance.gauss(1, 0.003)) for _ in range(20)], start=9)
    assert by_kind(checked(project, 0))["output"] == {"same"}
    ingest_nights(project, [vllm(10) | {"median_e2el_ms": 18_000}], start=29)
    assert "regressed" in by_kind(checked(project, 9))["figures"]


@pytest.mark.in_process
def test_one_lost_request_among_many_is_other_work(project):
    ingest_nights(project, [sglang(completed=count) for count in (1000, 1000, 999)])
    project.invoke("check").expect(9, "completed requests are 999 instead of 1,000")


@pytest.mark.in_process
def test_a_count_with_a_direction_is_a_figure(project):
    for day, count in enumerate([100] * 8 + [200], 1):
        project.write(f"nights/2026-01-0{day}.json", json.dumps({"requests": count}))
    project.invoke("ingest", "--path", "nights", "--better", "higher").expect(0)
    assert all("output" not in run["cases"][0] for run in project.runs())


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("usual", "tonight", "reason"),
    [
        ([10, 10, 10, 100, 100], [10] * 5, "output tokens are 50 instead of 230"),
        ([10] * 10, [10] * 5, "output tokens are 50 instead of 100"),
        (500, None, "output tokens are no longer counted"),
    ],
)
def test_work_is_the_sum_of_a_list_and_must_stay_known(project, usual, tonight, reason):
    ingest_nights(project, [{"total_ms": 9, "completed": 5, "output_tokens": each} for each in (usual, usual, tonight)])
    project.invoke("check").expect(9, reason)


def first_nights_of_changes(counts):
    """Of a history that has these counts."""
    outputs = [Output(calls={}, work={"tokens": count}) for count in counts]
    runs = [SimpleNamespace(time=night) for night in range(1, len(counts) + 1)]
    level, _ = level_of([Point(run, "ok", {}, {}, output=o.digest) for run, o in zip(runs, outputs, strict=True)], None)
    nights = []
    while level.before:
        nights.insert(0, level.members[0].point.run.time)
        level = level.before
    return nights


def test_work_that_varies_by_itself_hides_no_cut_and_no_drift():
    chance = random.Random(29)

    def noisy(level, nights):
        return [round(level * chance.gauss(1, 0.03)) for _ in range(nights)]

    assert sum(bool(first_nights_of_changes(noisy(20_000, 30))) for _ in range(100)) <= 3
    assert sum(first_nights_of_changes(noisy(20_000, 20) + noisy(14_000, 7)) == [21] for _ in range(100)) >= 90
    assert first_nights_of_changes([20_000 * 0.992**night for night in range(28)])[0] <= 15


def test_a_function_s_counts_are_judged_beside_its_values():
    base, head = (output_of("done").model_copy(update={"work": {"tokens": count}}) for count in (100, 25))
    assert weigh([base], head, [base, base])[:2] == (Fit.BEYOND, "the work differs: tokens are 25 instead of 100")
