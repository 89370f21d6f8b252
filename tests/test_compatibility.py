"""What users rely on: the public names, and files of format 1."""

import inspect
import json
import os
import shutil
from pathlib import Path

import jsonschema

import nightbench
from nightbench.base.files import sha256_of
from nightbench.formats.writers import FORMATS
from nightbench.formats.writers.options import Options
from nightbench.guard.journal import boot_id
from nightbench.specs.settings import Layer
from nightbench.workloads import WORKLOADS
from nightbench.workloads.schemas import schema_of
from support.gpus import A100
from support.project import REPOSITORY
from support.wheels import add_wheel

FORMAT_1 = Path(__file__).with_name("format1")


def public_names():
    for name in nightbench.__all__:
        if inspect.isclass(found := getattr(nightbench, name)):
            yield from (f"class {name}.{key}" for key in vars(found) if not key.startswith("_"))
        else:
            yield f"function {name}({', '.join(inspect.signature(found).parameters)})"
    for name in ("run", "start", "defer"):
        yield f"method chain().{name}({', '.join(inspect.signature(getattr(nightbench.chain(), name)).parameters)})"
    for name, task in nightbench.task_namespace().tasks.items():
        yield from (f"task {name} --{argument.name}" for argument in task.get_arguments())
    yield from (f"setting {name}" for name in Layer.model_fields)
    yield from (f"envspec {path.stem}" for path in REPOSITORY.glob("envspecs/*.toml"))
    yield from (f"suite {path.stem}" for path in REPOSITORY.glob("bench/nightbench/suites/*.toml"))
    yield from (f"format {name}" for name in FORMATS)
    yield from (f"upload option {name}" for name in Options.model_fields)
    for kind in ("env", "run"):
        for table, keys in {kind: (schema := schema_of(kind)), **schema["$defs"]}.items():
            yield from (f"key {table}.{key}" for key in keys["properties"])
    for name, workload in WORKLOADS.items():
        yield from (f"workload {name} key {key}" for key in workload.suite_file.model_fields)
        yield from (f"workload {name} parameter {key}" for key in workload.parameter_names() or ())


def test_the_public_interface_is_as_listed():
    listed = set(Path(__file__).with_name("interface.txt").read_text().splitlines())
    assert not listed - set(public_names()), "these were released, and must keep working"
    assert not set(public_names()) - listed, "add these to interface.txt: they become a promise"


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
