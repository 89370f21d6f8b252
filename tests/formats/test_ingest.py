"""Several result files at once: which are one series, in what order, and what is stored already."""

import json
import os
from datetime import datetime
from pathlib import Path

import pytest

from nightbench.base.errors import BadInput
from nightbench.formats.ingest import Importer
from nightbench.formats.readers import read_files
from nightbench.history import store
from nightbench.model.run import SourceRecord

CLONED = 1_767_225_600  # a modification time


def write(folder, files, step=0):
    """A number stands for a file with that latency. Each file is `step` seconds younger than the one before."""
    for place, (name, content) in enumerate(files.items()):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content if isinstance(content, dict) else {"latency_ms": content}))
        os.utime(path, (CLONED + step * place,) * 2)
    return {folder / name: Path(name) for name in files}


def ingested(folder, names, *keys):
    reports, problems = read_files(names, keys, "--key")
    assert not problems
    runs = Importer(folder / "store", SourceRecord()).runs_of(reports, names)
    return sorted((run for own in runs.values() for run in own), key=lambda run: run.started)


def latencies(runs):
    return [run.cases[0].metrics["latency_ms"].median for run in runs]


@pytest.mark.parametrize(
    ("first", "second"),
    [("bert", "gpt"), ("resnet18", "resnet50"), ("bs1", "bs2"), ("512", "1024"), ("a/result", "b/result")],
)
def test_files_of_different_things_are_refused_until_a_key_says_what_they_are(tmp_path, first, second):
    names = write(tmp_path, {f"{first}.json": 1, f"{second}.json": 5}, step=60)
    with pytest.raises(BadInput, match=r"both give 'latency_ms'.*--key file.*--key none"):
        ingested(tmp_path, names)
    assert [run.cases[0].name for run in ingested(tmp_path, names, "file")] == [first, second]
    assert [run.cases[0].name for run in ingested(tmp_path, names, "none")] == ["json", "json"]


@pytest.mark.parametrize("files", ["run1 run7", "0 1", "result_1 result_2", "9f1c2e7 b04d11a", "1767225600 1767312000"])
def test_numbered_files_are_one_series_if_their_order_is_known(tmp_path, files):
    files = {f"{name}.json": value for value, name in enumerate(files.split(), 1)}
    assert latencies(ingested(tmp_path, write(tmp_path, files, step=60))) == [1, 2]
    with pytest.raises(BadInput, match="their order is unknown"):
        ingested(tmp_path, write(tmp_path, files))


def test_files_with_different_metrics_do_not_clash(tmp_path):
    assert len(ingested(tmp_path, write(tmp_path, {"speed.json": 1, "memory.json": {"peak_mb": 9}}))) == 2


@pytest.mark.parametrize("form", ["%Y-%m-%d", "bert_%Y%m%d", "%Y.%m.%d-%H%M", "%Y/%m/%d/out", "m-%Y%m%d%H%M%S"])
def test_dated_files_are_in_the_order_of_their_dates(tmp_path, form):
    files = {f"{datetime(2025, 12, day, 2):{form}}.json": day for day in (3, 11, 1, 9, 2)}
    assert latencies(ingested(tmp_path, write(tmp_path, files))) == [1, 2, 3, 9, 11]


def test_a_cases_name_leaves_out_what_changes_each_night(tmp_path):
    names = write(tmp_path, {"2025-12-01/bert-9f1c2e7.json": 1, "2025-12-02/bert-b04d11a.json": 2})
    assert [run.cases[0].name for run in ingested(tmp_path, names, "file")] == ["bert", "bert"]


def test_a_file_that_is_written_again_under_a_dated_name_is_dated_by_its_change(tmp_path):
    for night in range(3):
        names = write(tmp_path, {"model-2024-05-13.json": night + 1})
        os.utime(*names, (CLONED + night * 86400,) * 2)
        for _ in range(2):
            store.write_run(*ingested(tmp_path, names), tmp_path / "store")
    runs = [store.read_run(tmp_path / "store" / name) for name in sorted(store.folder_names(tmp_path / "store"))]
    assert latencies(runs) == [1, 2, 3]


def test_a_runs_id_is_the_one_that_067068e_gave_it(tmp_path):
    assert ingested(tmp_path, write(tmp_path, {"a.json": 1.5}))[0].id == "20260101T000000Z-json-90247d4b8a"


@pytest.mark.in_process
def test_what_another_release_stored_is_found_and_gets_its_asv_version(project):
    asv = {"commit_hash": "c0", "date": CLONED * 1000, "results": {"m.time_a": 2}}
    for run in ingested(project.root, write(project.root / "in", {"asv.json": asv, "night.json": 1})):
        run.environment.file = run.environment.file.replace("night", "2025-12-01")  # stored by its modification time
        store.write_run(run, project.results)
    before = [run["id"] for run in project.runs()]
    (project.root / "in/night.json").unlink()
    write(project.root / "in", {"asv.json": asv | {"benchmark_version": {"m.time_a": "3f"}}, "2025-12-01.json": 1})
    project.invoke("ingest", "--path=in").expect(0, "0 new, 2 already there")
    assert [(run["id"], run["cases"][0]["params"]) for run in project.runs()] == [
        (before[0], {"asv_version": "3f"}),
        (before[1], {}),
    ]


@pytest.mark.in_process
def test_ingest_says_when_nothing_of_a_file_will_be_judged(project):
    project.write("m.csv", "M,Ours,Theirs\n8,1.5,2.5\n")
    project.invoke("ingest", "--path=m.csv").expect(0, "m.csv: nothing of this file will be judged", "--better")
    assert "nothing of" not in project.invoke("ingest", "--path=m.csv", "--better=lower").expect(0).output
