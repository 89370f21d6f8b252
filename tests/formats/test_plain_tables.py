"""A script's or a spreadsheet's table: what names a case, what is a result, and what is neither."""

import itertools
import json
import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightbench.base.errors import BadInput
from nightbench.formats.readers.report import LIMITS
from support.readings import readings, reports, samples, summary


def table(text):
    return text.replace(" / ", "\n")


FIRST, POOLED = "as it stands first", "for samples of one case"


@pytest.mark.parametrize(
    ("text", "names", "note"),
    [
        ("experts,time_ms / 3,1.5 / 7,2.5", ["experts=3", "experts=7"], None),
        ("time_ms,experts / 1.5,64 / 2.5,128", ["experts=64", "experts=128"], None),
        ("keep,time_ms / 0.5,1.5 / 0.25,2.5", ["keep=0.5", "keep=0.25"], FIRST),
        ("fan_out,time_ms / 3,1.5", ["fan_out=3"], FIRST),
        (",fan_out,time_ms / 0,3,1.5 / 1,4,2.5", ["fan_out=3", "fan_out=4"], FIRST),
        ("Q,Ours,Theirs / 50257.000000,1.25,2.5 / 32000.000000,3.5,4.5", ["q=50257", "q=32000"], None),
        ("P,Q,Ours / 8,8,1.25 / 9,9,2.5", ["p=8,q=8", "p=9,q=9"], None),
        ("N_CTX,Ours,Theirs / 8,10,20 / 16,30,OOM", ["n_ctx=8", "n_ctx=16"], None),
        ("impl,d,t_us / a,1,5 / a,2,6 / b,1,7", ["impl=a,d=1", "impl=a,d=2", "impl=b,d=1"], None),
        ("run,d,t_us / 1,8,5 / 2,8,6 / 3,9,7 / 4,9,8", ["d=8", "d=9"], None),
        ("rank,step,tokens,t_ms / 0,0,91,5 / 1,0,87,9 / 0,1,93,5 / 1,1,90,9", ["rank=0", "rank=1"], POOLED),
        ("message_bytes,t_us / 1024,5 / 4096,6", ["message_bytes=1024", "message_bytes=4096"], FIRST),
        ("iterations,time_s / 10,1 / 100,9", ["iterations=10", "iterations=100"], FIRST),
        ("d,iterations,t_ns / 8,91231,5 / 9,4012,6", ["d=8", "d=9"], None),
        ("metric,d,value / t_ms,8,1.5 / t_ms,9,2.5", ["d=8", "d=9"], None),
        ("memory_limit_gb,t_ms / 30,5 / 40,4", ["memory_limit_gb=30", "memory_limit_gb=40"], None),
        ("model,input_len,t_ms,output_len / a,64,5,61", ["a,input_len=64"], None),
        ("request_id,input_len,t_ms / 7f3a,61,5 / c01d,64,6", [""], POOLED),
        ("name,eager,compiled,speedup / a,4,2,2 / b,8,2,4", ["a", "b"], None),
        ("step,tokens,t_ms / 1,4096,5 / 2,8192,6", [""], POOLED),
        ("t_ms,tokens / 5,198 / 6,203", [""], POOLED),
        ("epoch,loss,t_ms / 0,2.5,5 / 1,1.5,6", [""], None),
        ("peak_mb,t_ms / 100,5 / 400,6", [""], None),
        ("id,t_ms / 1,5 / 2,6", [""], None),
        ("id,t_ms / net1,5 / net2,6", ["id=net1", "id=net2"], None),
        ("sample,t_ms / a1.jpg,5 / a2.jpg,6", ["sample=a1.jpg", "sample=a2.jpg"], None),
        ("size,t_ms / 1.50,5 / 2.0,6", ["size=1.50", "size=2"], None),
        ("score / 3 / 4", [""], None),
        ("index,qps / IVF256,5.5 / Flat,6.5", ["index=IVF256", "index=Flat"], None),
        ("run,t_ms / run-1,5 / run-7,6", [""], None),
        ("run,t_ms / build-2.13,5 / build-2.13,6", [""], None),
        ("seed,t_ms / 1,5 / 10,6 / 100,5", [""], None),
        ("step,t_ms / 10,90 / 20,9 / 30,8", [""], None),
        ("trial,t_ms / 1,5 / 2,6 / 4,5", [""], None),
        ("at,t_ms / 2026-01-03T23:59:58,5 / 2026-01-04T00:00:03,6", [""], None),
        ("op,t_ms / count,3 / std,5 / sort,7", ["op=count", "op=std", "op=sort"], None),
        ("name,warmup,t_ms / a,True,5 / a,False,9", ["a,warmup=True", "a,warmup=False"], None),
        (",t_ms / 0,5 / 1,6 / 2,7", [""], None),
        (",t_ms / conv,5 / norm,6", ["conv", "norm"], None),
        ("name,t_ms, / a,5,rerun / b,6,", ["a", "b"], None),
        ("About,,Speed / name,impl,score / a,x,5", ["a,impl=x"], None),
        ("About,Speed / name,t_ms / a,5", ["a"], None),
        ("name,latency / a,5 ms / b,2 s", ["a", "b"], None),
        ("name,latency / a,out of memory (2 GB) / b,2", ["a", "b"], None),
        ("metric,value,unit / t,NaN,ms / t,5,ms", [""], None),
        ("Unnamed: 0,t_ms / conv,5 / norm,6", ["conv", "norm"], None),
        ("name,commit,at,t_ms / a,9f1c2e7,2026-01-05T10:00:00,5 / a,9f1c2e7,2026-01-05T10:00:09,6", ["a"], None),
        ("name,params,load,t_ms / a,7B,4KB,5 / a,7B,8KB,6", ["a,params=7B,load=4KB", "a,params=7B,load=8KB"], None),
        ("cudnn_version,t_ms / 9.1,5 / 9.10,6", ["cudnn_version=9.1", "cudnn_version=9.10"], None),
    ],
)
def test_what_names_a_case_and_what_is_said_of_it(text, names, note):
    [report] = reports(table(text))
    assert [reading.name for reading in report.readings] == names
    assert [note in said and "--key" in said for said in report.notes] == ([True] if note else [])


@pytest.mark.parametrize(
    ("text", "if_settings", "if_samples"),
    [
        ("name,fan,t_ms / a,2,5 / a,4,6", ["a,fan=2", "a,fan=4"], ["a"]),
        ("t_ms,fan / 5,2 / 6,4", ["fan=2", "fan=4"], [""]),
        ("dim,Fan Out,t_ms / 8,2,5 / 8,4,6", ["dim=8,fan_out=2", "dim=8,fan_out=4"], ["dim=8"]),
        ("run,fan,t_ms / 1,2,5 / 2,2,5 / 1,4,6 / 2,4,6", ["fan=2", "fan=4"], [""]),
        ("fan,cut,t_ms / 1,1,5 / 1,2,6 / 2,1,7", ["fan=1,cut=1", "fan=1,cut=2", "fan=2,cut=1"], [""]),
        ("fan,Ours,Theirs / 2,1.5,2.5 / 4,3.5,4.5", ["fan=2", "fan=4"], [""]),
        ("fan,Ours,Theirs,speedup / 2,1,2,2 / 4,3,9,3", ["fan=2", "fan=4"], [""]),
        ("qps,p99_ms / 10,5 / 20,9", ["qps=10", "qps=20"], [""]),
        ("run,t_ms / bf16,5 / fp32,6", ["run=bf16", "run=fp32"], [""]),
        ("runtime,t_ms / onnx,5 / trt,6", ["runtime=onnx", "runtime=trt"], [""]),
        ("step,t_ms / 2,5 / 4,9 / 8,17", ["step=2", "step=4", "step=8"], [""]),
        ("commit,t_ms / 9f1c2e7,5 / b04d11a,6", ["commit=9f1c2e7", "commit=b04d11a"], [""]),
        (",t_ms / 256,5 / 1024,6", ["256", "1024"], [""]),
    ],
)
def test_what_the_header_leaves_open_is_refused_with_both_answers(text, if_settings, if_samples):
    with pytest.raises(BadInput, match="rows of one name differ") as refusal:
        reports(table(text))
    answers = re.findall(r"give (.*?) \(in a suite, key = (\[.*?\])\)", str(refusal.value))
    for (flags, keys), names in zip(answers, (if_settings, if_samples), strict=True):
        assert shlex.split(flags)[1::2] == json.loads(keys)
        assert [reading.name for reading in readings(table(text), *json.loads(keys))] == names


def test_a_key_replaces_the_settings_that_titles_show():
    text = table("Fan Out,heads,t_ms / 2,8,5 / 2,16,6 / 3,8,7")
    assert samples(text, "fan out")["fan_out=2", "t_ms"] == [5, 6]
    assert "differ in 'heads'" in reports(text, "fan out")[0].notes[0]
    assert [r.name for r in readings(table("seed,t_ms / 1,5 / 2,6"), "seed")] == ["seed=1", "seed=2"]
    assert samples({"d": 8, "t_ms": 5}, "d") == {("d=8", "t_ms"): [5]}


MEASURED = st.integers(1, 64).map(lambda n: n * 8) | st.integers(1, 999) | st.integers(1, 10**6).map(lambda n: n / 64)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("hidden_dim,tokens,latency_ms / 512,{},{} / 2048,{},{}", ["hidden_dim=512", "hidden_dim=2048"]),
        ("Model;Output Tokens;Time (s) / a;{};{} / b;{};{}", ["a", "b"]),
        ("fan,t_ms,spills / 3,{},{} / 5,{},{}", ["fan=3", "fan=5"]),
        ("M,N,K,cuBLAS,Triton" + " / 256.0,256.0,64.0,{},{}" * 3, ["m=256,n=256,k=64"]),
    ],
)
@settings(max_examples=12)
@given(st.lists(MEASURED, min_size=6, max_size=6))
def test_the_cases_do_not_depend_on_what_was_measured(text, names, values):
    found = readings(table(text.format(*values)))
    assert [reading.name for reading in found] == names
    taken = [sample for reading in found for metric in reading.metrics.values() for sample in metric.samples]
    assert sorted(taken) == sorted(values[: text.count("{}")])


@pytest.mark.parametrize("below", ["Done.", "Measured on one card, at night", "Note: warm cache,,", "# 3 runs / EOF"])
def test_prose_below_a_table_is_no_row(below):
    found = summary(table(f"Nightly run / name,impl,t_ms / a,x,5 / b,x,OOM /  / {below}"))
    assert found == {"a,impl=x": {"t_ms": ([5], "ms", "lower")}, "b,impl=x": "oom: no number: 't_ms' is 'OOM'"}


@pytest.mark.parametrize("last", ["llama 7B,,", "b,not supported on this card,", "Tell me a joke.,,rate limited"])
def test_a_last_row_with_no_number_is_still_a_row(last):
    assert [r.status for r in readings(table(f"name,t_ms,error / a,5, / {last}"))] == ["ok", "failed"]


def test_llama_benchs_markdown():
    text = """ggml_cuda_init: found 1 CUDA devices:
| model      |     size | params | backend | ngl |  test |           t/s |
| ---------- | -------: | -----: | ------- | --: | ----: | ------------: |
| wren 1B Q8 | 1.25 GiB | 1.24 B | CUDA    |  99 | pp512 | 900.50 ± 3.10 |
| wren 1B Q8 | 1.25 GiB | 1.24 B | CUDA    |  99 | tg128 |  80.25 ± 0.20 |

build: 1a2b3c4d (4321)
"""
    [report] = reports(text)
    assert [(r.name[:5], r.metrics["t/s"].samples) for r in report.readings] == [("pp512", [900.5]), ("tg128", [80.25])]
    assert (report.notes, report.readings[0].metrics["t/s"].better) == ([], "higher")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,t_ms / a,5 / name,mem_mb / a,6", "line 3: this is a second header"),
        ("name;t_ms / a;5 /  / NAME;T_MS / a;6", "line 4: this is a second header"),
        ("name,t_ms / a,5 / model,latency (s) / a,6", "line 3: this is a second header"),
        ("M,Ours,Theirs / 8,5,6 / N,Fused,Plain,Other / 8,5,6,7", "line 3: this is a second header"),
        ("name,t_ms / a,5 / With fp16 / a,6", "line 3: this is a second header or a remark"),
        ("name,t_ms / <<<<<<< HEAD / a,5 / ======= / a,6 / >>>>>>> main", "line 2: .* merge conflict"),
        ("<<<<<<< HEAD / name,t_ms / a,5 / ======= / name,t_ms / a,6 / >>>>>>> main", "line 1: .* merge conflict"),
    ],
)
def test_two_tables_in_one_file_are_refused_with_the_line(text, message):
    with pytest.raises(BadInput, match=message):
        reports(table(text))


@pytest.mark.parametrize(
    "title", ["error_requests", "Failed Requests", "num_errors", "errorCount", "requests_failed", "errors", "timeouts"]
)
def test_a_count_of_errors_fails_the_case(title):
    found = readings(table(f"profile,total_requests,{title},ttft_mean_ms / calm,400,0,90 / burst,400,380,4"))
    assert [(r.status, r.error) for r in found] == [("ok", None), ("failed", f"its '{title}' is 380")]
    assert readings({title: 380, "ttft_mean_ms": 4})[0].status == "failed"


@pytest.mark.parametrize("title", ["max_error", "total_error", "error_rate", "rounding_errors"])
def test_a_numerical_error_is_a_result(title):
    assert samples(table(f"name,{title},t_ms / a,3,5"))["a", title] == [3]


@pytest.mark.parametrize("key", ["model", "benchmark"])
def test_json_rows_with_the_keys_of_v3_are_a_plain_table(key):
    assert samples([{key: "a", "t_ms": 1}, {key: "b", "t_ms": 2}]) == {("a", "t_ms"): [1], ("b", "t_ms"): [2]}


@pytest.mark.parametrize(
    "content",
    [
        [{"d": 8, "t_ms": 1.5}, {"d": 16, "t_ms": 2.5}],
        {"d": [8, 16], "t_ms": [1.5, 2.5], "host": "rig"},
        [{"name": "t_ms", "d": 8, "value": 1.5}, {"name": "t_ms", "d": 16, "value": 2.5}],
    ],
)
def test_a_sweep_in_json_is_not_pooled(content):
    assert {name.removeprefix("t_ms,"): s for (name, _), s in samples(content).items()} == {"d=8": [1.5], "d=16": [2.5]}


@settings(max_examples=15)
@given(
    st.lists(
        st.lists(st.integers(1, 99).map(lambda n: n * 16), min_size=2, max_size=3, unique=True), min_size=1, max_size=2
    ),
    st.integers(1, 3),
    st.randoms(),
)
def test_any_grid_gives_a_case_for_each_point_in_any_order_of_columns(axes, repeats, random):
    points = list(itertools.product(*axes))
    rows = [
        {"trial": trial, **dict(zip(("dim", "heads"), point, strict=False)), "t_ms": place + 0.5}
        for place, point in enumerate(points)
        for trial in range(repeats)
    ]
    titles = random.sample(list(rows[0]), len(rows[0]))
    text = "\n".join([",".join(titles), *(",".join(str(row[title]) for title in titles) for row in rows)])
    found = [values for (_, metric), values in samples(text).items() if metric == "t_ms"]
    assert found == [[place + 0.5] * repeats for place in range(len(points))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("trial,t_ms / 1,4 / 2,6 / Average,5 / Std Dev,1.4", {"": [4, 6]}),
        ("name,trial,t_ms / a,1,4 / a,2,6 / a,mean,5 / b,1,8", {"a": [4, 6], "b": [8]}),
        ("trial,t_ms / warm-up,9 / 1,4 / 2,6 / Mittelwert,5", {"": [4, 6]}),
        ("d,t_ms / 8,4 / 16,6 / TOTAL,10", {"d=8": [4], "d=16": [6]}),
        ("trial,t_ms / 1,4 / 2,6 / ,10", {"": [4, 6]}),
        ("name,t_ms / a,4.1 / b,6.2 / Total,10.3 / Mean,5.2", {"a": [4.1], "b": [6.2]}),
        ("name,t_ms / add,4 / mul,6 / sum,10 / Max,7", {"add": [4], "mul": [6], "sum": [10], "Max": [7]}),
        (",t_ms / mean,4 / sum,6", {"mean": [4], "sum": [6]}),
        ("name,n,t_ms / A,8,4 / B,8,6 / Max,8,9", {"A,n=8": [4], "B,n=8": [6], "Max,n=8": [9]}),
        ("name,t_ms / mean,4 / max,6", {"mean": [4], "max": [6]}),
        ("name,dim,t_ms / a,mean,4 / b,sum,6", {"a,dim=mean": [4], "b,dim=sum": [6]}),
    ],
)
def test_rows_that_sum_up_are_left_out_and_operators_of_those_names_are_not(text, expected):
    assert {name: values for (name, _), values in samples(table(text)).items()} == expected


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ('name,block,t_ms / a,"8,64",2.125', "a,block=8,64", 2.125),
        ('name,block,t_ms / a,"8,64",2.5', "a,block=8,64", 2.5),
        ('name,block,score / a,"8,64",2.125', "a,block=8,64", 2.125),
        ('name,block,t_ms / a,"8,64",2', "a,block=8,64", 2),
        ('name,t_ms / a,"2,5"', "a", 2.5),
        ("name;mem_mb;t_ms / a;0,5;2.125", "a", 2125),
    ],
)
def test_a_comma_in_a_label_is_no_decimal_mark(text, name, value):
    [reading] = readings(table(text))
    assert (reading.name, list(reading.metrics.values())[-1].samples) == (name, [value])


def test_a_doubtful_decimal_mark_is_refused_until_the_label_is_named():
    text = table("name;block;t_ms / a;8,64;2.125 / a;8,64;3")
    with pytest.raises(BadInput, match=r"2\.125 could be 2\.125 or 2125.*--key"):
        reports(text)
    assert samples(text, "block") == {("a,block=8,64", "t_ms"): [2.125, 3]}


def test_cells_may_hold_their_units():
    text = table("name,eager,wait (ms),peak / a,250 us,2 s,3 GiB / a,0.5ms,7,512 MiB / b,2 ± 0.1 s,9 ms,1 GB")
    assert summary(text) == {
        "a": {
            "eager": ([250, 500], "us", "lower"),
            "wait (ms)": ([2000, 7], "ms", "lower"),
            "peak": ([3, 0.5], "GiB", "lower"),
        },
        "b": {"eager": ([2], "s", "lower"), "wait (ms)": ([9], "ms", "lower"), "peak": ([1], "GB", "lower")},
    }
    assert summary({"load": "1.5 s", "params": "7B"}) == {"": {"load": ([1.5], "s", "lower")}}


@pytest.mark.parametrize(
    ("content", "statuses"),
    [
        ({"a": {"t_ms": 2}, "b": {"error": "CUDA out of memory. Tried to allocate 2 GiB"}}, ["ok", "oom"]),
        ({"bs": 64, "t_ms": 0.1, "error": "torch.OutOfMemoryError"}, ["oom"]),
        ([{"name": "a", "t_ms": 2, "error": None}, {"name": "b", "error": "CUDA out of memory."}], ["ok", "oom"]),
        ([{"name": "b", "error": "shapes differ"}], ["failed"]),
        ("name,t_ms,error\na,2,\nb,0.1,shapes differ\nc,2,±0.3\nd,2,1e-3", ["ok", "failed", "ok", "ok"]),
        ("name,t_ms,status\na,2,ok\nb,,skipped\nc,,OOM\nd,skip,", ["ok", "skipped", "oom", "skipped"]),
        ({"latency_ms": 0}, ["failed"]),
        ({"latency": 0.0}, ["failed"]),
        ({"latency_std_ms": 0, "graph_breaks": 0, "tok/s": 0}, ["ok"]),
    ],
)
def test_a_result_that_says_it_is_none_gives_a_status_and_no_number(content, statuses):
    found = readings(content)
    assert [reading.status for reading in found] == statuses
    assert [bool(reading.metrics) and not reading.unread for reading in found] == [s == "ok" for s in statuses]


@pytest.mark.parametrize("text", ["D,Ours,Theirs\n", "dev,name,batch_size,speedup", "Sweep\n\nd;t_ms\n;\n"])
def test_a_header_with_no_rows_is_named_as_such(text):
    with pytest.raises(BadInput, match=r"has a header \(.*\) and no rows"):
        reports(text)


@pytest.mark.parametrize("what", ["cells", "cases", "series"])
def test_a_table_past_a_limit_is_refused_with_it(monkeypatch, what):
    monkeypatch.setitem(LIMITS, what, 2)
    with pytest.raises(BadInput, match=f"more than 2 {what}, the limit"):
        reports(table("name,t_ms / a,1 / b,2 / c,3"))


def test_the_actions_custom_json_stays_one_case_where_its_records_are_only_repeats():
    [report] = reports([{"name": "t_ms", "value": value, "run": value} for value in (1, 2)])
    assert (report.suite, report.readings[0].metrics["t_ms"].samples) == ("custom", [1, 2])


@pytest.mark.parametrize(
    ("content", "statuses"),
    [
        ("request_id,status,t_ms / 0,200,80 / 1,503,2", {"": "failed"}),
        ("name,success,t_ms / a,True,80 / a,False,2 / b,True,9", {"a,success=True": "failed", "b,success=True": "ok"}),
        ("workers,completed,failed,t_ms / 8,96,0,80 / 64,16,80,9", {"workers=8": "ok", "workers=64": "failed"}),
        (
            "name,status,t_ms / a,RuntimeError,1 / b,CUDA error,1 / c,no error,1",
            {"a": "failed", "b": "failed", "c": "ok"},
        ),
        ([{"status_code": 200, "t_ms": 80}, {"status_code": 429, "t_ms": 2}], {"": "failed"}),
        ({"a": {"success": False, "t_ms": 2}, "b": {"success": True, "t_ms": 80}}, {"a": "failed", "b": "ok"}),
        ("failed,t_ms / False,80 / True,2", {"failed=False": "failed"}),
        ({"failed_requests": 3, "t_ms": 2}, {"": "failed"}),
        ("name,correct,t_ms / a,False,2 / b,True,9", {"a,correct=True": "failed", "b,correct=True": "ok"}),
        ({"a": {"allclose": False, "t_ms": 2}, "b": {"passed": 0, "t_ms": 8}}, {"a": "failed", "b": "ok"}),
    ],
)
def test_a_failed_request_fails_the_case_that_it_belongs_to(content, statuses):
    assert {r.name: r.status for r in readings(table(content) if isinstance(content, str) else content)} == statuses


@pytest.mark.parametrize("spelt", [str.lower, str.upper, str.title])
@pytest.mark.parametrize("words", ["true false", "yes no", "y n", "t f", "pass fail", "passed failed"])
@pytest.mark.parametrize("key", ["ok", "correctness"])
def test_a_failure_counts_however_it_is_spelt(key, words, spelt):
    good, bad = spelt(words).split()
    found = readings(table(f"name,{key},t_ms / a,{good},9 / a,{bad},2 / b,{good},9"))
    assert {r.name: r.status for r in found} == {f"a,{key}={good}": "failed", f"b,{key}={good}": "ok"}


@pytest.mark.parametrize("words", ["Yes No", "YES NO", "Y N", "t f"])
def test_a_flag_of_failure_or_of_a_warm_up_counts_however_it_is_spelt(words):
    yes, no = words.split()
    found = readings(table(f"name,failed,t_ms / a,{yes},2 / b,{no},9"))
    assert {r.name: r.status for r in found} == {f"a,failed={no}": "failed", f"b,failed={no}": "ok"}
    assert samples(table(f"is_warmup,t_ms / {yes},90 / {no},5")) == {(f"is_warmup={no}", "t_ms"): [5]}


def test_a_key_makes_an_outcome_part_of_the_name():
    assert list(summary(table("status_code,t_ms / 404,2"))) == [""]
    assert samples(table("status_code,t_ms / 404,2"), "status_code") == {("status_code=404", "t_ms"): [2]}


def test_a_cell_with_its_spread_or_in_watts_is_a_result_and_no_name():
    text = table("name,cap,t_ms,eager,fused,draw / a,300 W,4.5 ± 0.2,3.1 +/- 0.1,2 ms ± 12 µs,287.4 W")
    assert summary(text) == {
        "a,cap=300 W": {
            "t_ms": ([4.5], "ms", "lower"),
            "eager": ([3.1], "", None),
            "fused": ([2], "ms", "lower"),
            "draw": ([287.4], "W", None),
        }
    }
    assert samples({"t_ms": ["4.5 ± 0.2", "4.6 ± 2%"]}) == {("", "t_ms"): [4.5, 4.6]}


def test_a_frame_that_pandas_wrote_as_json_is_a_table():
    frame = {"bs": {"1": 8, "0": 1}, "t_ms": {"1": 9.5, "0": 1.5}}
    assert samples(frame) == {("bs=8", "t_ms"): [9.5], ("bs=1", "t_ms"): [1.5]}
    assert samples({"wren": {"0": "OOM", "1": 5}}) == {("wren", "1"): [5]}


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("name,time,unit / a,900,us / a,1.1,ms", {"a": {"time": ([900, 1100], "us", "lower")}}),
        ("name;Latency;Unit / a;1,5;ms", {"a": {"Latency": ([1.5], "ms", "lower")}}),
        ("name,mean,top1,unit / a,1.5,0.7,s", {"a": {"mean": ([1.5], "s", "lower"), "top1": ([0.7], "", None)}}),
        ("name,median,unit / a,75.5,tok/s", {"a": {"median": ([75.5], "tok/s", "higher")}}),
        (
            "name,memory,time,unit / a,2.5,1.5,GiB",
            {"a": {"memory": ([2.5], "GiB", "lower"), "time": ([1.5], "", "lower")}},
        ),
        ("name,time,unit / a,1.5,encoder", {"a,unit=encoder": {"time": ([1.5], "", "lower")}}),
        (
            "name,mean,unit / a,1.5,ms / a,2.5,MB",
            {"a,unit=ms": {"mean": ([1.5], "", None)}, "a,unit=MB": {"mean": ([2.5], "", None)}},
        ),
    ],
)
def test_a_column_of_units_belongs_to_the_results_that_it_fits(text, found):
    assert summary(table(text)) == found


@pytest.mark.parametrize(
    ("text", "names", "note"),
    [
        ("date,t_ms / 03.01.2026,5 / 04.01.2026,6", [""], "2 days in 'date'"),
        ("at,t_ms / 2026-01-03 02:00,5 / 2026-01-04 02:00,6 / 2026-01-05 02:00,6", [""], "3 days in 'at'"),
        (",t_ms / count,30 / mean,5.5 / std,0.2 / 50%,5.4 / max,7", ["mean", "50%", "max"], "'count', 'std'"),
        ("name,is_warmup,t_ms / a,True,90 / a,False,5", ["a,is_warmup=False"], "'is_warmup=True'"),
    ],
)
def test_rows_that_are_left_out_or_pooled_across_days_are_named(text, names, note):
    [report] = reports(table(text))
    assert [reading.name for reading in report.readings] == names
    assert [note in said for said in report.notes] == [True]
