"""Several revisions of one model, the user's own cache, and a Hub that is busy."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from nightbench.base.console import Console
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import fetch_snapshot

OLD, NEW = "a" * 40, "b" * 40
WEIGHTS = r"\.safetensors$"


def download(project, *flags):
    found = project.invoke("download", "--model", "acme/tiny", "--json", *flags).expect(0).json
    return found["revision"], Path(found["folder"], "model.safetensors").read_bytes()


def push_new_weights(hub):
    path = hub.folder / "acme/tiny/model.safetensors"
    old = path.read_bytes()
    hub.push(NEW, tag="v1")
    path.write_bytes(old[:-4] + b"anew")
    return old, path.read_bytes()


def finished(folder, model, revision):
    shutil.copytree(model, folder)
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    manifest = {"format": 1, "repo": "acme/tiny", "revision": revision, "commit": OLD, "files": sizes}
    (folder / "nightbench-download.json").write_text(json.dumps(manifest))


def test_asking_for_a_revision_does_not_move_runs_that_ask_for_none(project, hub):
    old, new = push_new_weights(hub)
    assert download(project, "--revision", "v1") == (OLD, old)
    assert download(project) == (NEW, new)
    hub.requests.clear()
    assert download(project, "--revision", OLD) == download(project, "--revision", "v1", "--offline") == (OLD, old)
    assert download(project) == (NEW, new)
    assert not hub.requests


def test_a_commit_that_main_has_left_is_still_here(project, hub):
    download(project)
    old, new = push_new_weights(hub)
    assert download(project, "--revision", "main") == (NEW, new)
    hub.requests.clear()
    assert download(project, "--revision", OLD) == (OLD, old)
    assert not hub.requests


def test_a_tag_that_an_earlier_release_downloaded_serves_that_tag_alone(project, hub, model):
    finished(project.folder / "checkpoints/acme/tiny", model, "v1")
    old, new = push_new_weights(hub)
    project.invoke("download", "--model", "acme/tiny", "--offline").expect(5, f"a revision that is here: {OLD}")
    assert download(project) == (NEW, new)
    assert download(project, "--revision", "v1", "--offline") == (OLD, old)


@pytest.mark.in_process
def test_a_stored_llm_perf_run_finds_its_commit_offline(project, model):
    folder = project.folder / ".transformers/acme/tiny/main/config"
    finished(folder, model, "main")
    runtime = SimpleNamespace(settings=SimpleNamespace(checkpoint_dir=project.folder, offline=True), console=Console())
    assert fetch_snapshot(ModelRef("acme/tiny", OLD), False, False, runtime).folder == folder


def fill_users_cache(project, *patterns):
    """In the layout that huggingface_hub itself writes."""
    code = "import sys, huggingface_hub as h; [h.hf_hub_download('acme/tiny', name) for name in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", code, *patterns], env=project.env, check=True)
    return {path: path.lstat().st_mtime_ns for path in (project.folder / "hf/hub").rglob("*")}


def test_a_model_in_the_users_cache_needs_no_hub_and_the_cache_is_left_alone(project, hub):
    before = fill_users_cache(project, "config.json", "model.safetensors", "tokenizer.json")
    hub.requests.clear()
    assert project.invoke("convert", "--model", "acme/tiny", "--json").expect(0, "taking").json["revision"] == OLD
    assert not hub.requests
    assert {path: path.lstat().st_mtime_ns for path in (project.folder / "hf/hub").rglob("*")} == before
    shutil.rmtree(project.folder / "hf")
    project.invoke("convert", "--model", "acme/tiny", "--offline").expect(0, "already converted")


def test_only_what_the_users_cache_lacks_is_fetched(project, hub):
    fill_users_cache(project, "config.json", "model.safetensors")
    hub.requests.clear()
    download(project)
    assert hub.fetched("tokenizer.json") and not hub.fetched(WEIGHTS)


def test_a_429_is_waited_out_wherever_it_comes(project, hub):
    hub.limit("GET api/models", "GET .*config.json", "HEAD .*tokenizer.json", "GET .*safetensors")
    assert download(project)[0] == OLD
    assert None not in hub.limited.values()


@pytest.mark.parametrize(("ignores_ranges", "breaks"), [(False, 8), (True, 1)])
def test_a_connection_that_breaks_is_taken_up_again(project, hub, ignores_ranges, breaks):
    hub.ignores_ranges, hub.breaks = ignores_ranges, breaks
    assert download(project)[1] == (hub.folder / "acme/tiny/model.safetensors").read_bytes()
    assert ["Range" in headers for headers in hub.fetched(WEIGHTS)] == [False, *[True] * breaks]
