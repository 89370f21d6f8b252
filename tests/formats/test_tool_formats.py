"""Each tool's own format, on a small file of its shape."""

import math

import pytest

from nightbench.base.errors import BadInput
from nightbench.model.run import Metric
from support.readings import readings, reports, samples, summary


def served(**changes):
    load = {
        "date": "20260105-101500",
        "model_id": "acme/m",
        "num_prompts": 10,
        "request_rate": "inf",
        "burstiness": 1.0,
    }
    figures = {
        "completed": 10,
        "total_input_tokens": 640,
        "output_throughput": 80.5,
        "p99.9_ttft_ms": 31,
        "std_itl_ms": 0,
    }
    return load | {"max_concurrency": None, "request_goodput": None} | figures | changes


def test_vllm_serve_has_a_case_for_each_load():
    detailed = served(itls=[[0.1, 0.2]], errors=[""], output_throughput=81.5, date="20260105-101900")
    found = summary([served(), detailed, served(request_rate=4.0, max_concurrency=8)])
    assert list(found) == ["acme/m,request_rate=inf", "acme/m,request_rate=4,max_concurrency=8"]
    assert found["acme/m,request_rate=inf"] == {
        "output_throughput": ([80.5, 81.5], "tok/s", "higher"),
        "p99.9_ttft_ms": ([31, 31], "ms", "lower"),
        "std_itl_ms": ([0, 0], "ms", None),
    }
    for other in ({"tp": "2"}, {"total_input_tokens": 6400}, {"num_prompts": 20, "completed": 20}):
        assert len(summary([served(), served(**other)])) == 2


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"completed": 9}, "1 of 10 requests failed, and 9 completed"),
        ({"completed": 0, "failed": 10, "errors": ["", "Traceback\nrefused"]}, "10 of 10 requests failed.*refused"),
    ],
)
def test_vllm_serve_fails_with_any_request(changes, error):
    [reading] = readings(served(**changes))
    assert (reading.status, reading.metrics, reading.error[:22]) == ("failed", {}, error[:22])
    assert reading.error.endswith(error[-7:])
    assert (reading.name, reading.params) == ((good := readings(served())[0]).name, good.params)


def test_vllm_latency_and_throughput():
    latency = {"avg_latency": 0.3, "latencies": [0.2, 0.4], "percentiles": {"50": 0.3}}
    assert summary(latency) == {"": {"latency": ([0.2, 0.4], "s", "lower")}}
    [report] = reports({"elapsed_time": 4, "total_num_tokens": 8, "requests_per_second": 1, "tokens_per_second": 2})
    assert report.suite == "json"
    assert [metric.unit for metric in report.readings[0].metrics.values()] == ["s", "", "req/s", "tok/s"]


def test_llama_bench_is_one_series_in_both_forms_and_across_builds():
    test = {"build_commit": "1234567", "gpu_info": "G", "model_filename": "/m/x.gguf", "flash_attn": True, "n_gen": 8}
    test |= {"n_prompt": 0, "test_time": "2026-01-05T10:00:00Z", "avg_ts": 50, "samples_ts": [49, 51]}
    [report] = reports([test, test | {"flash_attn": False}, test | {"n_prompt": 32, "n_depth": 64}])
    assert [r.name for r in report.readings] == [
        "x.gguf,tg8,flash_attn=1",
        "x.gguf,tg8,flash_attn=0",
        "x.gguf,pp32+tg8@d64",
    ]
    assert (report.gpu, report.packages, report.started.day) == ("G", {"llama.cpp": "1234567"}, 5)
    [in_json] = readings([test])
    [in_csv] = readings(
        'build_commit,model_filename,flash_attn,no_host,n_prompt,n_gen,avg_ts\n"9e1","x.gguf","1","0","0","8","50.5"'
    )
    assert (in_csv.name, in_csv.params) == (in_json.name, in_json.params)
    assert in_csv.metrics == {"avg_ts": Metric(unit="tok/s", better="higher", samples=[50.5])}
    assert in_json.metrics["avg_ts"].samples == [49, 51]


def test_hyperfine():
    run = {"command": "a", "times": [1, 2], "exit_codes": [0, 0], "memory_usage_byte": [64, 64]}
    results = [run | {"parameters": {"n": n}} for n in "12"] + [run | {"command": "b", "exit_codes": [0, None]}]
    results.append(
        {"command": "c", "measurements": [{"time_wall_clock": {"value": 3, "unit": "second"}, "exit_code": 0}]}
    )
    both = {"time": ([1, 2], "s", "lower"), "peak memory": ([64, 64], "B", "lower")}
    assert summary({"results": results}) == {
        "a,n=1": both,
        "a,n=2": both,
        "b": "failed: the command was killed by a signal in 1 of 2 runs",
        "c": {"time": ([3], "s", "lower")},
    }


@pytest.mark.parametrize("delimiter", ",;")
def test_hyperfines_csv_is_in_seconds(delimiter):
    text = "command,mean,stddev,median,user,system,min,max,parameter_n\n"
    text += "sort a,2,0.1,2.5,1.5,0,1,3,1\nsort a,4,0.1,4.5,3.5,0.5,3,5,2\n"
    found = summary(text.replace(",", delimiter))
    assert list(found) == ["command=sort a,parameter_n=1", "command=sort a,parameter_n=2"]
    first = found["command=sort a,parameter_n=1"]
    assert (first["median"], first["stddev"]) == (([2.5], "s", "lower"), ([0.1], "s", None))


def test_pyperf_takes_shared_metadata_and_no_warm_ups():
    runs = [{"warmups": [[1, 9.0]]}, {"warmups": [[4, 8.0]], "values": [1, 2]}, {"values": [3]}]
    lone = {"version": "1.0", "metadata": {"name": "sort"}, "benchmarks": [{"runs": runs}]}
    assert summary(lone) == {"sort": {"time": ([1, 2, 3], "s", "lower")}}
    lone["benchmarks"][0]["metadata"] = {"name": "heap", "unit": "byte"}
    assert summary(lone) == {"heap": {"memory": ([1, 2, 3], "B", "lower")}}


def test_asv_in_both_formats():
    top = {"commit_hash": "c0ffee", "date": 1767607200000, "params": {"cpu": "C"}, "python": "3.11"}
    rows = {
        "m.time_a": [[1, None, math.nan, 4], [["2", "3"], ["'x'", "'y'"]], [[0.5, 1.5], None, None, None]],
        "m.Suite.peakmem_b": [[64], []],
        "m.track_c": [None, [["1"]]],
    }
    [report] = reports(new := top | {"result_columns": ["result", "params", "samples"], "results": rows})
    assert (report.source.as_json(), report.started.isoformat(), report.cpu) == (
        {"sha": "c0ffee"},
        "2026-01-05T10:00:00+00:00",
        "C",
    )
    assert {name: found if isinstance(found, dict) else found[:4] for name, found in summary(new).items()} == {
        "m.time_a(2, 'x')": {"time": ([0.5, 1.5], "s", "lower")},
        "m.time_a(2, 'y')": "fail",
        "m.time_a(3, 'x')": "skip",
        "m.time_a(3, 'y')": {"time": ([4], "s", "lower")},
        "m.Suite.peakmem_b": {"peak memory": ([64], "B", "lower")},
        "m.track_c(1)": "fail",
    }
    old = top | {"results": {"m.timeraw_a": 2, "m.mem_b": {"params": [["1", "2"]], "result": [8, 9]}}}
    assert samples(old) == {("m.timeraw_a", "time"): [2], ("m.mem_b(1)", "memory"): [8], ("m.mem_b(2)", "memory"): [9]}
    with pytest.raises(BadInput, match="1 results for 2 combinations"):
        reports(top | {"results": {"m.time_a": {"params": [["1", "2"]], "result": [8]}}})


def test_another_version_of_an_asv_benchmark_has_other_parameters():
    def params(version):
        new = {"result_columns": ["result", "params", "version"], "results": {"m.time_a": [[2], [], version]}}
        old = {"results": {"m.time_a": 2}, "benchmark_version": {"m.time_a": version}}
        return [readings({"commit_hash": "c0ffee"} | content)[0].params for content in (new, old)]

    assert (params("3f"), params(None)) == ([{"asv_version": "3f"}] * 2, [{}] * 2)


def test_nvbench():
    def figure(tag, name, hint, value):
        return {"tag": tag, "name": name, "hint": hint, "data": [{"name": "value", "value": value}]}

    figures = [
        figure("nv/cold/time/gpu/mean", "GPU Time", "duration", "0.5"),
        figure("nv/cold/time/gpu/stdev/absolute", "Noise", "duration", "0.1"),
        figure("nv/cold/walltime", "Walltime", "duration", "9"),
        figure("nv/cold/bw/item_rate", "Elem/s", "item_rate", "7e3"),
    ]
    states = [
        {"name": "Device=0 N=1", "device": 0, "summaries": figures},
        {"name": "Device=1 N=1", "device": 1, "summaries": None, "is_skipped": True, "skip_reason": "too wide"},
        {
            "name": "Device=1 N=2",
            "device": 1,
            "summaries": None,
            "is_skipped": True,
            "skip_reason": "Unexpected error: x",
        },
    ]
    document = {
        "devices": [{"id": 0, "name": "G"}, {"id": 1, "name": "H"}],
        "benchmarks": [{"name": "b", "states": states}],
    }
    assert [report.gpu for report in reports(document)] == ["G", "H"]
    assert summary(document) == {
        "b,Device=0 N=1": {"GPU Time": ([0.5], "s", "lower"), "Elem/s": ([7000], "items/s", "higher")},
        "b,Device=1 N=1": "skipped: too wide",
        "b,Device=1 N=2": "failed: Unexpected error: x",
    }


def test_bencher():
    document = {"a": {"Latency": {"value": 5, "upper_value": 9}, "score": {"value": 2}}}
    document["b"] = [{"parameters": {"n": 4}, "measures": {"file-size": {"value": 7}}}]
    assert summary(document) == {
        "a": {"Latency": ([5], "ns", "lower"), "score": ([2], "", None)},
        "b,n=4": {"file-size": ([7], "B", "lower")},
    }


def test_tritonbench_has_a_case_for_each_input_and_backend():
    text = (
        "(M, N);ref-latency;my-op-latency;my-op-accuracy;my-op-best_config\n"
        "(1, 2);0.5;0.25;1.0;{'W': 4, 'S': 2}\n(3, 4);CUDA OOM;1.5;0.0;{'W': 8, 'S': 2}\naverage;;;0.5;\n"
    )
    assert summary(text) == {
        "(1, 2),backend=ref": {"latency": ([0.5], "ms", "lower")},
        "(1, 2),backend=my-op": {"latency": ([0.25], "ms", "lower")},
        "(3, 4),backend=ref": "oom: CUDA OOM",
        "(3, 4),backend=my-op": "failed: its output differs from the baseline's",
    }
    assert samples("x_val;ref-gbps\n64;2.5\n") == {("64,backend=ref", "gbps"): [2.5]}
    assert samples("name,ref-latency\na,2.5\n") == {("a", "ref-latency"): [2.5]}


def test_liger_has_a_run_for_each_gpu():
    text = (
        "kernel_name,metric_name,metric_unit,x_name,x_value,y_value_50,y_value_20,extra_benchmark_config_str,gpu_name\n"
    )
    text += "k,speed,us,T,8,2,1,A,G\nk,memory,MB,T,8,6,6,A,G\nk,speed,us,T,8,3,1,B,G\nk,speed,us,T,9,4,1,A,H\n"
    assert [report.gpu for report in reports(text)] == ["G", "H"]
    assert summary(text) == {
        "k,T=8,config=A": {"speed": ([2], "us", "lower"), "memory": ([6], "MB", "lower")},
        "k,T=8,config=B": {"speed": ([3], "us", "lower")},
        "k,T=9": {"speed": ([4], "us", "lower")},
    }


def test_torchbench_skips_and_checks_of_accuracy():
    metrics = {"a, metric=latencies": 2, "b, metric=latencies": "skip", "c, metric=accuracy": "pass", "d": "err"}
    assert [r.status for r in readings({"environ": {}, "metrics": metrics})] == ["ok", "skipped", "ok", "failed"]
    passed, failed = readings("dev,name,batch_size,accuracy\ncpu,a,4,pass\ncpu,b,4,fail_accuracy\n")
    assert (passed.status, failed.status, passed.params) == ("ok", "failed", failed.params)


@pytest.mark.parametrize(
    ("tool", "unit", "better"),
    [("go", "GB/s", "higher"), ("benchmarkjs", "us", "lower"), ("go", "allocs/op", "lower"), ("pytest", "", "higher")],
)
def test_in_the_actions_history_a_plain_unit_outranks_the_tool(tool, unit, better):
    entry = {"tool": tool, "benches": [{"name": "a", "value": 1, "unit": unit}]}
    assert summary({"entries": {"s": [entry]}}) == {"a": {"value": ([1], unit, better)}}


def test_v3_names_the_settings_that_differ():
    def record(dtype, value):
        metric = {"name": "t", "benchmark_values": [value], "extra_info": {"unit": "ms"}}
        return {"benchmark": {"name": "s", "dtype": dtype, "mode": "x"}, "model": {"name": "m"}, "metric": metric}

    found = samples([record("int8", 1), record("bf16", 2), record("int8", 3)])
    assert found == {("m,dtype=int8", "t"): [1, 3], ("m,dtype=bf16", "t"): [2]}


def test_optimum_benchmark():
    report = {"decode": {"latency": {"unit": "s", "values": [1, 2]}, "throughput": {"unit": "tokens/s", "value": 5}}}
    assert summary({"config": {"name": "m"}, "report": report}) == {
        "m": {"decode latency": ([1, 2], "s", "lower"), "decode throughput": ([5], "tokens/s", "higher")}
    }
    assert summary({"traceback": "Traceback\nCUDA out of memory"}) == {"": "oom: CUDA out of memory"}


def test_pytest_benchmark_gives_whole_rounds_or_the_median():
    stats = {"a": {"rounds": 2, "data": [1, 2]}, "b": {"rounds": 9, "data": [1, 2], "median": 5}}
    document = {"benchmarks": [{"fullname": name, "stats": own} for name, own in stats.items()]}
    assert samples(document) == {("a", "time"): [1, 2], ("b", "time"): [5]}
