"""Files that earlier releases stored."""

import json
import os
import shutil
from pathlib import Path

import jsonschema
import pytest

from nightbench.base.files import sha256_of
from nightbench.guard.journal import boot_id
from nightbench.workloads.suite import schema_of
from support.gpus import A100
from support.wheels import add_wheel

FORMAT_1 = Path(__file__).with_name("format1")


@pytest.mark.in_process
def test_a_run_opens_and_its_lock_rebuilds(project, index):
    stored = json.loads((FORMAT_1 / "run/run.json").read_text())
    jsonschema.validate(stored, schema_of("run"))
    folder = shutil.copytree(FORMAT_1 / "run", project.results / stored["id"])
    assert project.runs() == [stored]
    project.invoke("upload", "--to", "out#format=v3").expect(0, "files sent: 1")
    project.invoke("check").expect(0, "0 of the 5 earlier runs")
    add_wheel(index.folder / "whl/nightly/cpu", "torch", stored["environment"]["packages"]["torch"])
    again = (
        project.invoke("bench", "--env", folder / "lock", *project.script_suite("hello", ""), "--json").expect(0).json
    )
    assert again["environment"]["packages"] == stored["environment"]["packages"]


def test_a_journal_is_replayed(project):
    project.gpus.add(A100)
    before = project.gpus.settings()
    project.gpus.set(0, locked=1275, persistence=1)
    for path in shutil.copytree(FORMAT_1 / "journal", project.state / f"journal-{os.getuid()}/1-a").iterdir():
        path.write_text(path.read_text().replace("@BOOT@", boot_id()).replace("@STATE@", str(project.state)))
    project.invoke("cleanup").expect(0, "restore locked clock")
    assert (project.gpus.settings(), project.leftovers()) == (before, [])


def test_checkpoint_manifests_still_spare_the_download_and_the_conversion(project, model):
    folder = shutil.copytree(model, project.cache / "checkpoints/acme/tiny")
    download, converted = (json.loads(path.read_text()) for path in sorted(FORMAT_1.glob("checkpoint/*"), reverse=True))
    # The model is made by today's transformers, so only the figures that describe its files are brought up to date.
    download["files"] = {name: (folder / name).stat().st_size for name in download["files"]}
    weights = converted["sources"]["model.safetensors"]
    weights["size"], converted["config_sha256"] = (
        download["files"]["model.safetensors"],
        sha256_of(folder / "config.json"),
    )
    os.utime(folder / "model.safetensors", ns=(0, weights["modified"]))
    (folder / "model.pth").write_bytes(bytes(converted["size"]))
    (folder / "nightbench-download.json").write_text(json.dumps(download))
    (folder / "model.pth.json").write_text(json.dumps(converted))
    project.invoke("convert", "--model", "acme/tiny", "--offline").expect(0, "already downloaded", "already converted")
