"""What the dashboards receive."""

import json
import statistics

import pytest

from nightbench.formats.readers import read_results
from nightbench.stores.base import safe_key
from support.datasets import DatasetHub

# The columns of benchmark.oss_ci_benchmark_v3.
MAP = "extra_info Map(String, String)"
COLUMNS = f"""
    timestamp UInt64, schema_version String, name String, repo String, head_branch String, head_sha String,
    workflow_id UInt64, run_attempt UInt32, job_id UInt64,
    runners Array(Tuple(name String, type String, cpu_info String, cpu_count UInt32, mem_info String,
        avail_mem_in_gb UInt32, gpu_info String, gpu_count UInt32, gpu_mem_info String,
        avail_gpu_mem_in_gb UInt32, {MAP})),
    benchmark Tuple(name String, mode String, dtype String, {MAP}),
    model Tuple(name String, type String, backend String, origins Array(String), {MAP}),
    inputs Map(String, Tuple(dtype String, {MAP})),
    dependencies Map(String, Tuple(repo String, branch String, sha String, version String, {MAP})),
    metric Tuple(name String, benchmark_values Array(Float32), target_value Float32, {MAP})
"""


def hud(path, benchmark):
    """What the HUD's page would show: it filters on repository, branch, benchmark, device and time."""
    import chdb

    query = f"""
        SELECT model.name, benchmark.dtype, metric.name, benchmark.extra_info['compile'],
            arrayAvg(metric.benchmark_values)
        FROM file('{path}', JSONEachRow, '{COLUMNS}')
        WHERE repo = 'pytorch/ao' AND head_branch = 'main' AND benchmark.name = '{benchmark}'
            AND benchmark.mode = 'inference' AND runners[1].name = 'cpu' AND notEmpty(runners[1].type)
            AND workflow_id > 0 AND job_id > 0 AND abs(toInt64(timestamp) - toUnixTimestamp(now())) < 3600
    """
    return {tuple(row[:4]): row[4] for row in json.loads(chdb.query(query, "JSONCompact").bytes())["data"]}


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.xdist_group("s3")
def test_v3_loads_into_clickhouse_and_the_huds_filters_find_our_numbers(project, model, bucket, tmp_path):
    project.env["NIGHTBENCH_EVIDENCE"] = "false"

    def publish(options, *flags):
        url = f"{bucket.url}#format=v3&repo=pytorch/ao&branch=main{options}"
        run = project.bench(*flags, "--upload", url, "--json").expect(0).json
        (path := tmp_path / f"{run['id']}.json.gz").write_bytes(
            bucket.read(next(k for k in bucket.names() if run["id"] in k))
        )
        metrics = run["cases"][-1]["metrics"]
        return path, {name: pytest.approx(statistics.mean(m["samples"]), rel=1e-5) for name, m in metrics.items()}

    path, means = publish("", "--set=model=tiny", "--set=compile=false", "--set=max_new_tokens=4")
    assert hud(path, "TorchAO benchmark") == {}
    assert hud(path, "nightbench llama") == {("tiny", "noquant", name, "false"): mean for name, mean in means.items()}
    sets = ["shape=2x32x64", "quantization=int8wo", "compile_mode=eager", "max_seconds=0.1"]
    path, means = publish("&name=micro-benchmark%20api", "--suite=micro", *(f"--set={text}" for text in sets))
    shown = hud(path, "micro-benchmark api")
    names = {"Fwd Speedup (x)": "speedup", "Bfloat16 Fwd Time (ms)": "baseline time"}
    names |= {"Quantized Fwd Time (ms)": "time", "Allocated Memory (MB)": "peak memory"}
    for theirs, ours in names.items():
        assert shown["int8wo-2-32-64", "int8wo", theirs, "false"] == means[ours]


@pytest.mark.in_process
def test_v3_and_custom_json_in_a_folder_read_back_the_same(project):
    project.write("out.json", '{"latency_ms": [1, 2, 6], "tok/s": 40, "loss": 3, "bad_ms": NaN}')
    run = project.invoke("ingest", "--path", "out.json", "--json").expect(0).json
    project.invoke("upload", "--to", "v3#format=v3", "--to", "gab#format=github-action-benchmark").expect(0)
    [report] = read_results(path := project.root / "v3" / f"{run['id']}.json")
    assert {name: m.as_json() for name, m in report.readings[0].metrics.items()} == run["cases"][0]["metrics"]
    assert "job_id" not in json.loads(path.read_text())[0]
    found = {
        path.name: [(e["name"], e["value"], e["unit"]) for e in json.loads(path.read_text())]
        for path in project.root.glob("gab/*")
    }
    assert found == {
        "ingest-smaller-is-better.json": [("json: latency_ms", 2, "ms")],
        "ingest-bigger-is-better.json": [("json: tok/s", 40, "tok/s")],
    }


@pytest.mark.in_process
def test_nothing_to_upload_is_an_error_and_a_format_that_cannot_fit_is_refused_early(project):
    suite = project.script_suite("fails", "raise SystemExit(1)")
    project.bench(*suite, "--upload", "out#format=llm-perf").expect(2, "takes llm-perf cases")
    project.bench(*suite, "--upload", "out#formt=v3").expect(2, "Did you mean 'format'?")
    for url in ("ftp://host/x", "s3:/bucket"):
        project.bench(*suite, "--upload", url).expect(2, "give a folder")
    assert not project.results.exists()
    project.bench(*suite, "--upload", "out#format=v3").expect(7, "nothing to upload")


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "..\\x", "./.."])
def test_no_name_leaves_the_destination(name):
    assert {"", ".", ".."}.isdisjoint(safe_key("top", name).split("/"))


@pytest.mark.slow
def test_llm_perf_goes_to_the_hub_in_one_commit(project, model):
    hub = DatasetHub(project.folder / "datasets")
    project.env |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_may_only_read", "HF_HUB_DISABLE_XET": "1"}
    project.env["NIGHTBENCH_EVIDENCE"] = "false"
    sets = ["model=tiny", "attention=sdpa", "weights=float32", "prompt_length=8", "max_new_tokens=4", "max_seconds=0.1"]
    flags = ["--suite=llm-perf", *(f"--set={text}" for text in sets), "--json"]
    url = "hf://datasets/acme/perf#format=llm-perf"
    project.bench(*flags, "--upload", url).expect(7, "may not write")
    project.env["HF_TOKEN"], hub.lost_answers = hub.token, 1
    project.bench(*flags, "--upload", url.replace("acme", "gone")).expect(7, "does not exist")
    run = project.bench(*flags, "--upload", url).expect(0).json
    project.invoke("upload", "--to", url).expect(0, "already there")
    hub.close()
    assert hub.commits == [f"Add {run['id']}"]
    folder = "tiny-float32-sdpa-pytorch/tiny"
    assert set(hub.files) == {f"{folder}/benchmark{part}.json" for part in ("", "_config", "_report")}
    [report] = read_results(project.write("back.json", hub.files[f"{folder}/benchmark.json"].decode()))
    theirs, ours = report.readings[0].metrics, run["cases"][0]["metrics"]
    assert theirs["decode latency"].samples == pytest.approx([ms / 1e3 for ms in ours["decode latency"]["samples"]])
    assert theirs["decode throughput"].samples == pytest.approx(
        [statistics.harmonic_mean(ours["decode throughput"]["samples"])]
    )
