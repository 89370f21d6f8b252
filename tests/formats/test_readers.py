"""Other tools' output: the right values, or a refusal that names the cause."""

import csv
import io
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightbench.base.errors import BadInput
from nightbench.formats.readers import read_results
from support.needs import shared
from support.readings import readings, samples


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("readers") / "result"

    def save(content, encoding="utf-8"):
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode(encoding))
        return path

    return save


@pytest.mark.parametrize(
    ("name", "count", "case", "metric", "first", "unit", "better"),
    [
        ("v3/array.json", 1, "add_loop_eager", "compile_time_instruction_count", 3086359081, "", "lower"),
        (
            "v3/json-each-row.json",
            3,
            "add_loop_inductor_dynamic_gpu",
            "compile_time_instruction_count",
            40859830085,
            "",
            "lower",
        ),
        ("other/google-benchmark.json", 2, "fib_20", "real_time", 27455.6, "ns", "lower"),
        ("other/google-benchmark-repetitions.json", 1, "BM_fib/20/repeats:3", "cpu_time", 5.355956, "us", "lower"),
        ("other/pytest-benchmark.json", 2, "bench.py::test_fib_10", "time", 2.23e-05, "s", "lower"),
        ("optimum/benchmark.json", 1, "tei_bert", "forward latency", 11.477742, "s", "lower"),
        ("optimum/benchmark.json", 1, "tei_bert", "forward throughput", 5.648934, "samples/s", "higher"),
        ("torchbench/speedup_inductor.csv", 25, "CamemBert", "abs_latency", 316.174336, "ms", "lower"),
        ("torchbench/speedup_inductor_repeated.csv", 4, "mixnet_l", "speedup", 1.342082, "x", "higher"),
    ],
)
def test_real_files(name, count, case, metric, first, unit, better):
    found = readings(shared(f"samples/{name}"))
    assert len(found) == count
    figures = next(reading for reading in found if reading.name == case).metrics[metric]
    assert (figures.samples[0], figures.unit, figures.better) == (pytest.approx(first), unit, better)


def test_real_files_with_failures_aggregates_or_nothing():
    group = readings(shared("samples/torchbench/metrics-20240307222831.json"))
    assert (sum(len(r.metrics) for r in group), sum(len(r.unread) for r in group)) == (372, 240)
    assert all((r.status == "failed") == (not r.metrics) for r in group)
    dynamo = readings(shared("samples/torchbench/speedup_inductor.csv"))
    assert [(r.name, r.metrics) for r in dynamo if r.status != "ok"] == [("BlenderbotForCausalLM", {})]
    assert [len(s) for s in samples(shared("samples/other/google-benchmark-repetitions.json")).values()] == [3, 3]
    [custom] = readings(shared("samples/other/custom-smaller-is-better.json"))
    assert [list(m.as_json().values()) for m in custom.metrics.values()] == [
        ["Percent", None, [50]],
        ["Megabytes", "lower", [100]],
    ]
    with pytest.raises(BadInput, match="holds no results"):
        read_results(shared("samples/v3/no-metric.json"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("name,time_ms\ncafé,1234.5\n", "utf-8-sig"),
        ("name,time_ms\r\ncafé,1234.5\r\n", "utf-16"),
        ("name;time_ms\ncafé;1234,5\n", "utf-8"),
        ("sep=;\nname;time_ms\ncafé;1.234,5\n;\n", "utf-8"),
        ('name,time_ms\ncafé,"1,234.5"\n', "utf-8"),
        ("Results, 2026\n\nname\ttime_ms\n\ncafé\t1 234,5\n", "utf-8"),
        ("```csv\nname,time_ms\ncafé,\uff11234.5\n```\n", "utf-8"),
        ("Nightly results,,\n,Name, time_ms \n0,café,1.2345E3\n", "utf-8"),
    ],
)
def test_csv_as_people_save_it(saved, text, encoding):
    assert samples(saved(text, encoding)) == {("café", "time_ms"): [1234.5]}


def test_csv_columns_are_metrics_labels_or_counters(saved):
    wide = "run,model,batch_size,latency (ms),score\n0,a,1,2.5,7\n1,a,1.0,2.6,NaN\n0,a,8,OOM,\n"
    first, second = readings(saved(wide))
    assert samples(saved(wide)) == {("a,batch_size=1", "latency (ms)"): [2.5, 2.6], ("a,batch_size=1", "score"): [7]}
    assert (first.status, first.unread, second.status) == ("ok", {"score": "NaN"}, "oom")
    [long] = readings(saved("name,value,unit,better\nload,3,s,\nscore,4,,Higher\n"))
    assert [list(metric.as_json().values()) for metric in long.metrics.values()] == [
        ["s", "lower", [3]],
        ["", "higher", [4]],
    ]


@pytest.mark.parametrize("row", ["cuda,b,0,0.0000", "cuda,b,0,0,0,0", "cuda,b,4,infra_error", "cuda,b"])
def test_a_dynamo_row_of_zeros_or_text_is_a_failed_case_however_short(saved, row):
    found = readings(saved(f"dev,name,batch_size,speedup,abs_latency,graph_breaks\ncuda,a,4,1.5,nan,0\n{row}\n"))
    assert [(r.status, list(r.metrics)) for r in found] == [("ok", ["speedup", "graph_breaks"]), ("failed", [])]


def test_what_is_no_number_costs_its_own_metric(saved):
    [reading] = readings(saved('{"a": NaN, "b": "fast", "c": null, "d": true, "e": 1e999, "f": [1, "x"], "g": "2"}'))
    assert {name: metric.samples for name, metric in reading.metrics.items()} == {"f": [1], "g": [2]}
    assert set(reading.unread) == set("abcdef")


def test_several_objects_are_rows_and_a_failed_row_gives_no_number(saved):
    rows = [{"batch_size": 1, "t_ms": 1}, {"batch_size": 64, "t_ms": 100}, {"batch_size": 1, "t_ms": 2}]
    expected = {("batch_size=1", "t_ms"): [1, 2], ("batch_size=64", "t_ms"): [100]}
    assert samples(saved(rows)) == samples(saved("\n".join(map(json.dumps, rows)))) == expected
    assert samples(saved({"a": {"t_ms": 1}, "b": {"t_ms": [2, 3]}})) == {("a", "t_ms"): [1], ("b", "t_ms"): [2, 3]}
    found = readings(saved("model,status,t_ms\na,ok,1\nb,Failed,0\n"))
    assert [(reading.status, list(reading.metrics)) for reading in found] == [("ok", ["t_ms"]), ("failed", [])]


def test_google_failures_and_mixed_units(saved):
    rows = [
        {"name": "a", "real_time": 1, "cpu_time": math.nan, "time_unit": "ms", "items_per_second": 5},
        {"name": "a", "real_time": 2000, "cpu_time": 3000, "time_unit": "us"},
        {"name": "b", "real_time": 0, "error_occurred": True, "error_message": "boom"},
        {"name": "c_BigO", "run_name": "c", "run_type": "aggregate", "aggregate_name": "BigO"},
    ]
    path = saved({"context": {}, "benchmarks": rows})
    assert samples(path) == {("a", "real_time"): [1, 2], ("a", "cpu_time"): [3000], ("a", "items_per_second"): [5]}
    assert [(r.name, r.error) for r in readings(path)] == [("a", None), ("b", "boom")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n{"a": \n', "line 3: this is not valid JSON"),
        ('{"a": 1, "a": 2}', "'a' stands twice"),
        ('{"a": {"b": {"c": 1}}}', "no results in a format"),
        ("[" * 100_000, "nested too deeply"),
        ("name,t\na,1\nb,1,5\n", "line 3: the row has 3 cells"),
        ("name;t\na;1,234\n", "line 2: 1,234 could be 1234 or 1.234"),
        ("name;t\na;1,5\nb;2.5\nc;3.5", "line 2: 1,5 has another decimal mark"),
        ('name,t\n"a,1\n', "not valid CSV"),
        ("1,2\n3,4\n", "needs a header"),
        ("name,t,T\na,1,2", "'t' stands twice"),
        ('[{"name": "a", "value": 1, "unit": "s"}, {"name": "a", "value": 1, "unit": "MB"}]', "two units"),
        ("name,time\n,ms\na,1\n", "line 2: this is a row of units"),
        ("dev,name,batch_size,speedup\ncpu,a,1,2\nTotal,,1,2\n", "line 3: the row names no model"),
        ("\n", "holds no results"),
        ('<?xml version="1.0"?>\n<run name="a,b">\n<time>1,5</time></run>', "no results in a format"),
        ("<testsuite/>", "no results in a format"),
        ("All tests passed.\n", "no results in a format"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_named_with_its_line(saved, text, message):
    with pytest.raises(BadInput, match=message) as caught:
        read_results(path := saved(text))
    assert str(path) in str(caught.value)


@settings(max_examples=40)
@given(
    st.dictionaries(st.text('ab ,;"é', min_size=1).map("x{}x".format), st.floats(-1e12, 1e12).filter(bool), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(".,"),
)
def test_any_table_comes_back_as_it_was_written(saved, rows, delimiter, mark):
    text = io.StringIO()
    cells = [(name, f"{value:.17e}".replace(".", mark)) for name, value in rows.items()]
    csv.writer(text, delimiter=delimiter).writerows([("name", "time"), *cells])
    assert samples(saved(text.getvalue())) == {(name, "time"): [value] for name, value in rows.items()}


_KEYS = (
    "metric name value benchmarks stats entries benches metrics environ report latency values context benchmark_values"
    " results command times runs states commit_hash result_columns measures error"
)
_JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text("a1", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_KEYS.split()), inner, max_size=4),
)


@settings(max_examples=100)
@given(_JSON.map(json.dumps) | st.text('a1,;."\n\t[{', max_size=40))
def test_any_file_is_read_or_refused_and_samples_are_finite(saved, text):
    try:
        found = samples(saved(text))
    except BadInput:
        return
    assert all(values and all(map(math.isfinite, values)) for values in found.values())


@pytest.mark.in_process
def test_ingest_makes_a_run_per_history_entry_once_and_keeps_the_good_files(project):
    entries = [
        {
            "commit": {"id": sha},
            "date": date,
            "tool": "pytest",
            "benches": [{"name": "t", "value": 5, "unit": "iter/sec"}],
        }
        for sha, date in (("aa", 1700000000000), ("bb", 1700086400000))
    ]
    history = {"repoUrl": "https://example.invalid/acme/lib", "entries": {"CPU": entries}}
    project.write("out/data.js", f"window.BENCHMARK_DATA = {json.dumps(history)}")
    project.write("out/cut.json", '{"a":\n')
    project.write("out/flat.json", '{"score": 3}')
    project.invoke("ingest", "--path", "out", "--plan").expect(2, "Nothing was changed")
    assert not project.results.exists()
    runs = project.invoke("ingest", "--path", "out", "--better", "higher", "--json").expect(2, "cut.json, line 2").json
    assert runs == project.runs()
    assert [(r["source"]["repo"], r["source"]["sha"], r["started"][:10]) for r in runs[:2]] == [
        ("acme/lib", "aa", "2023-11-14"),
        ("acme/lib", "bb", "2023-11-15"),
    ]
    assert runs[2]["cases"][0]["metrics"] == {"score": {"unit": "", "better": "higher", "samples": [3]}}
    project.invoke("ingest", "--path", "out/data.js").expect(0, "0 new, 2 already there")
    project.invoke("ingest", "--path=out/flat.json", "--better=scroe=lower").expect(0, "fits no metric")
    project.invoke("ingest", "--path=out/flat.json", "--better=score=lower").expect(0, "0 new")
    assert [run["cases"][0]["metrics"]["score"]["better"] for run in project.runs()[2:]] == ["lower"]
    project.invoke("bench", "--resume", "latest").expect(2, "nothing to resume")


@pytest.mark.in_process
def test_ingest_says_what_it_took_for_a_setting_and_refuses_a_key_that_fits_nothing(project):
    project.write("sweep.csv", "fan_out,t_ms\n2,1.5\n4,2.5\n")
    project.invoke("ingest", "--path=sweep.csv", "--key=fanout").expect(2, "no column 'fanout'", "'fan_out'?")
    assert not project.results.exists()
    run = project.invoke("ingest", "--path=sweep.csv", "--json").expect(0, "'fan_out' for a setting", "--key").json
    assert ([case["name"] for case in run["cases"]], len(run["warnings"])) == (["fan_out=2", "fan_out=4"], 1)
    assert "warning" not in project.invoke("ingest", "--path=sweep.csv", "--key=fan_out").expect(0, "0 new").output


@pytest.mark.in_process
def test_ingest_takes_asvs_results_folder(project):
    project.write("asv/benchmarks.json", '{"m.time_a": {"params": [[1]]}, "version": 2}')
    project.write("asv/rig/machine.json", '{"machine": "rig", "num_cpu": "4", "version": 1}')
    project.write("asv/rig/c0ffee00-py.json", '{"commit_hash": "c0ffee00", "results": {"m.time_a": 2}}')
    assert project.invoke("ingest", "--path=asv", "--json").expect(0).json["source"]["sha"] == "c0ffee00"
