"""A script's or a spreadsheet's table: what names a case, what is a result, and what is neither."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightbench.base.errors import BadInput
from nightbench.formats.readers import plain, tables
from support.readings import readings, reports, samples, summary


def table(text):
    return text.replace(" / ", "\n")


@pytest.mark.parametrize(
    ("text", "names", "note"),
    [
        ("experts,time_ms / 3,1.5 / 7,2.5", ["experts=3", "experts=7"], "'experts' for a setting"),
        ("time_ms,experts / 1.5,64 / 2.5,128", ["experts=64", "experts=128"], "'experts' for a setting"),
        ("shards,time_ms / 1,9 / 2,5 / 3,4", ["shards=1", "shards=2", "shards=3"], "'shards' for a setting"),
        ("keep,time_ms / 0.5,1.5 / 0.25,2.5", ["keep=0.5", "keep=0.25"], "'keep' for a setting"),
        ("Q,Ours,Theirs / 50257.000000,1.25,2.5 / 32000.000000,3.5,4.5", ["q=50257", "q=32000"], "'Q' for a setting"),
        ("P,Q,Ours / 8,8,1.25 / 9,9,2.5", ["p=8,q=8", "p=9,q=9"], "'P', 'Q' for settings"),
        ("Q,Ours,Theirs / 8,10,20 / 16,30,40", ["q=8", "q=16"], "'Ours', 'Theirs' for results"),
        ("impl,d,t_us / a,1,5 / a,2,6 / b,1,7", ["impl=a,d=1", "impl=a,d=2", "impl=b,d=1"], "'d' for a setting"),
        ("run,d,t_us / 1,8,5 / 2,8,6 / 1,9,7 / 2,9,8", ["d=8", "d=9"], "'d' for a setting"),
        ("run,d,t_us / 1,8,5 / 2,8,6 / 3,9,7 / 4,9,8", ["d=8", "d=9"], "'d' for a setting"),
        ("rank,step,tokens,t_ms / 0,0,91,5 / 1,0,87,9 / 0,1,93,5 / 1,1,90,9", ["rank=0", "rank=1"], "'tokens' for a"),
        ("message_bytes,t_us / 1024,5 / 4096,6", ["message_bytes=1024", "message_bytes=4096"], "for a setting"),
        ("iterations,time_s / 10,1 / 100,9", ["iterations=10", "iterations=100"], "'iterations' for a setting"),
        ("d,iterations,t_ns / 8,91231,5 / 9,4012,6", ["d=8", "d=9"], "'iterations' for a result"),
        ("metric,d,value / t_ms,8,1.5 / t_ms,9,2.5", ["d=8", "d=9"], "'d' for a setting"),
        (",d,t_ms / 0,8,1.5 / 1,9,2.5", ["d=8", "d=9"], "'d' for a setting"),
        ("power_limit,t_ms / 250,5 / 300,4", ["power_limit=250", "power_limit=300"], "for a setting"),
        ("memory_limit_gb,t_ms / 30,5 / 40,4", ["memory_limit_gb=30", "memory_limit_gb=40"], "for a setting"),
        ("name;tile;t_ms / a;16,32;1,5 / b;32,64;2,5", ["a", "b"], "'tile' for a result"),
        ("lr,t_ms / 0.03162,5 / 0.31623,4", ["lr=0.03162", "lr=0.31623"], "'lr' for a setting"),
        ("cutoff,t_ms / 0.03162,5 / 0.31623,4", [""], "'cutoff' for a result"),
        ("step,tokens,t_ms / 1,4096,5 / 2,8192,6", [""], "'tokens' for a result"),
        ("t_ms,tokens / 5,198 / 6,203", [""], "'tokens' for a result"),
        ("name,layers,t_ms / a,12,5 / b,24,6", ["a", "b"], "'layers' for a result"),
        ("epoch,loss,t_ms / 0,2.5,5 / 1,1.5,6", [""], None),
        ("peak_mb,t_ms / 100,5 / 400,6", [""], None),
        ("id,t_ms / 1,5 / 2,6", [""], None),
        ("id,t_ms / net1,5 / net2,6", ["id=net1", "id=net2"], None),
        ("sample,t_ms / a1.jpg,5 / a2.jpg,6", ["sample=a1.jpg", "sample=a2.jpg"], None),
        ("size,t_ms / 1.50,5 / 2.0,6", ["size=1.50", "size=2"], None),
        ("score / 3 / 4", [""], None),
        ("run,t_ms / eager,5 / fused,6", ["run=eager", "run=fused"], None),
        ("run,t_ms / bf16,5 / fp32,6", ["run=bf16", "run=fp32"], None),
        ("run,step,t_ms / vgg16,0,5 / vgg16,1,5 / vgg19,0,6", ["run=vgg16", "run=vgg19"], None),
        ("index,qps / IVF256,5.5 / Flat,6.5", ["index=IVF256", "index=Flat"], None),
        ("run,t_ms / run-1,5 / run-7,6", [""], None),
        ("run,t_ms / build-2.13,5 / build-2.13,6", [""], None),
        ("run,t_ms / exp1,5 / exp3,6", [""], None),
        ("run,t_ms / 9f1c2e7,5 / b04d11a,6", [""], None),
        ("run,t_ms / calm-lake-7,5 / warm-sky-12,6", [""], None),
        ("seed,t_ms / 1,5 / 10,6 / 100,5", [""], None),
        ("step,t_ms / 2,5 / 4,9 / 8,17", ["step=2", "step=4", "step=8"], "'step' for a setting"),
        ("step,t_ms / 10,5 / 20,9 / 50,22", [""], "'t_ms' rises with it"),
        ("step,t_ms / 10,90 / 20,9 / 30,8", [""], None),
        (",t_ms / 2,5 / 4,9 / 8,17", ["2", "4", "8"], None),
        ("trial,t_ms / 1,5 / 2,6 / 4,5", [""], None),
        ("at,t_ms / 2026-01-03T23:59:58,5 / 2026-01-04T00:00:03,6", [""], None),
        ("op,t_ms / count,3 / std,5 / sort,7", ["op=count", "op=std", "op=sort"], None),
        ("name,warmup,t_ms / a,True,5 / a,False,9", ["a,warmup=True", "a,warmup=False"], None),
        (",t_ms / 0,5 / 1,6 / 2,7", [""], None),
        (",t_ms / conv,5 / norm,6", ["conv", "norm"], None),
        ("t_ms, / 5,conv / 6,norm", ["conv", "norm"], None),
        (",name,t_ms, / x,a,5,rerun / y,b,6,", ["a", "b"], None),
        ("About,,Speed / name,impl,score / a,x,5", ["a,impl=x"], None),
        ("About,Speed / name,t_ms / a,5", ["a"], None),
        ("name,latency / a,5 ms / b,2 s", ["a", "b"], None),
        ("metric,value / t_ms,NaN / t_ms,5", [""], None),
        ("Unnamed: 0,t_ms / conv,5 / norm,6", ["conv", "norm"], None),
        (",t_ms / 256,5 / 1024,6", ["256", "1024"], None),
        ("name,commit,at,t_ms / a,9f1c2e7,2026-01-05T10:00:00,5 / a,9f1c2e7,2026-01-05T10:00:09,6", ["a"], None),
        (
            "model,params,payload,t_ms / a,7B,4KB,5 / a,7B,8KB,6",
            ["a,params=7B,payload=4KB", "a,params=7B,payload=8KB"],
            None,
        ),
        ("cudnn_version,t_ms / 9.1,5 / 9.10,6", ["cudnn_version=9.1", "cudnn_version=9.10"], "for a setting"),
    ],
)
def test_what_names_a_case_and_what_is_said_of_it(text, names, note):
    [report] = reports(table(text))
    assert [reading.name for reading in report.readings] == names
    assert [note in said and "--key" in said for said in report.notes] == ([True] if note else [])


def test_a_long_count_is_no_sweep_unless_it_counts_ranks():
    rows = "".join(f"{number},5.5\n" for number in range(64))
    assert [len(readings(f"{title},t_ms\n{rows}")) for title in ("query", "rank")] == [1, 64]


def test_a_key_overrules_the_guess():
    text = table("Fan Out,tokens,t_ms / 2,198,5 / 2,203,6 / 3,201,7")
    assert samples(text, "fan out")["fan_out=2", "t_ms"] == [5, 6]
    assert "'tokens' for a result" in reports(text, "fan out")[0].notes[0]
    assert [r.name for r in readings(table("seed,t_ms / 1,5 / 2,6"), "seed")] == ["seed=1", "seed=2"]
    assert samples({"d": 8, "t_ms": 5}, "d") == {("d=8", "t_ms"): [5]}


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


@settings(max_examples=40)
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
        {"trial": trial, **dict(zip("uv", point, strict=False)), "t_ms": place + 0.5}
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
        ("name,t_ms / add,4 / mul,6 / sum,10 / Mean,7", {"add": [4], "mul": [6], "sum": [10], "Mean": [7]}),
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
        ("name;block;t_ms / a;8,64;2.125", "a,block=8,64", 2.125),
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


@pytest.mark.parametrize(
    ("module", "limit", "what"),
    [(tables, "MOST_VALUES", "cells"), (plain, "MOST_CASES", "cases"), (plain, "MOST_METRICS", "series")],
)
def test_a_table_past_a_limit_is_refused_with_it(monkeypatch, module, limit, what):
    monkeypatch.setattr(module, limit, 2)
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
