import json
import signal
import struct
import sys
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from nightbench.base.errors import CheckpointFailure
from nightbench.checkpoints.config import read_architecture
from nightbench.checkpoints.convert import read_safetensors
from support.models import LAYOUTS, save_model
from support.needs import on_small_disk
from support.project import SHARED, wait_until

MODEL = ["--model", "acme/tiny"]
WEIGHTS = r"\.safetensors$"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_one_set_of_weights_is_fetched_once_at_a_recorded_revision(project, hub):
    for name in ("pytorch_model.bin", "original/consolidated.00.pth", "onnx/model.onnx"):
        (hub.folder / "acme/tiny" / name).parent.mkdir(exist_ok=True)
        (hub.folder / "acme/tiny" / name).write_text("the same weights again")
    assert project.invoke("download", *MODEL, "--json").expect(0).json["revision"] == hub.commit
    folder = project.folder / "checkpoints/acme/tiny"
    names = {path.name for path in folder.glob("[!.]*")}
    assert names == {"config.json", "model.safetensors", "tokenizer.json", "nightbench-download.json"}
    hub.requests.clear()
    hub.commit = "b" * 40
    assert project.invoke("convert", *MODEL, "--json").expect(0).json["path"] == str(folder / "model.pth")
    project.invoke("convert", *MODEL, "--offline").expect(0, "already downloaded", "already converted")
    assert not hub.requests
    assert project.invoke("download", *MODEL, "--revision", "main", "--json").expect(0).json["revision"] == "b" * 40
    assert not hub.fetched(WEIGHTS)


def test_a_killed_download_resumes(project, hub):
    weights = hub.folder / "acme/tiny/model.safetensors"
    weights.write_bytes(bytes(range(256)) * 100_000)
    hub.stall_after = 22_000_000
    process = project.start("invoke", "download", *MODEL)
    folder = project.folder / "checkpoints/acme/tiny"
    wait_until(lambda: any(path.stat().st_size > 1e7 for path in folder.glob(".model*.download")))
    process.send_signal(signal.SIGKILL)
    project.finish(process)
    project.invoke("download", *MODEL, "--offline").expect(5, "no finished download")
    hub.stall_after = None
    project.invoke("download", *MODEL).expect(0, "resuming model.safetensors")
    assert hub.fetched(WEIGHTS)[-1]["Range"].startswith("bytes=")
    assert (folder / "model.safetensors").read_bytes() == weights.read_bytes()


def test_a_download_with_the_wrong_checksum_is_not_kept(project, hub):
    hub.corrupt = True
    project.invoke("download", *MODEL).expect(5, "wrong checksum")
    assert not list(project.folder.glob("checkpoints/acme/tiny/*model.safetensors*"))


def test_each_way_to_be_refused_has_its_own_message(project, hub):
    hub.token = "hf_the_right_one"
    project.invoke("download", *MODEL).expect(5, "gated, and no token is set")
    project.env["HUGGING_FACE_HUB_TOKEN"] = "hf_some_other_one"
    project.invoke("download", *MODEL).expect(5, "has not been granted")
    project.invoke("download", "--model", "acme/tinny").expect(5, "was not found")
    project.invoke("download", *MODEL, "--revision", "v9").expect(5, "no revision 'v9'")
    assert not hub.fetched(WEIGHTS)
    project.env["HF_TOKEN"] = hub.token
    project.invoke("download", *MODEL).expect(0)
    hub.close()
    project.invoke("download", "--model", "acme/other").expect(5, "cannot reach the Hub")


def test_an_unsupported_model_is_refused_before_its_weights_or_an_environment(project, hub):
    edit_config(hub.folder / "acme/tiny", model_type="gpt2")
    project.invoke("bench", "--env", "pinned", "--set", "model=acme/tiny").expect(5, "'gpt2' is not supported")
    assert not hub.fetched(WEIGHTS)
    assert not project.cache.exists()


@pytest.mark.in_process
@pytest.mark.slow
def test_the_layout_is_gpt_fasts_and_loads_by_mmap(project, model):
    project.invoke("convert", "--model", model, "--out", "out/m.pth").expect(0)
    ours = torch.load(project.root / "out/m.pth", mmap=True, weights_only=True)
    theirs = load_file(model / "model.safetensors")
    q, k, v = (theirs[f"model.layers.1.self_attn.{name}_proj.weight"] for name in "qkv")
    rotated = (rows.view(-1, 2, 8, 64).transpose(1, 2).reshape(-1, 64) for rows in (q, k))
    assert torch.equal(ours["layers.1.attention.wqkv.weight"], torch.cat([*rotated, v]))
    assert torch.equal(ours["layers.0.feed_forward.w3.weight"], theirs["model.layers.0.mlp.up_proj.weight"])
    assert ours["output.weight"].data_ptr() == ours["tok_embeddings.weight"].data_ptr()
    assert all(tensor.data_ptr() % 64 == 0 for tensor in ours.values())
    assert zipfile.ZipFile(project.root / "out/m.pth").testzip() is None


@pytest.mark.in_process
@pytest.mark.parametrize(
    "dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
)
def test_each_dtype_is_kept_bit_for_bit_beside_tensors_of_another(project, model, dtype):
    theirs = load_file(model / "model.safetensors")
    theirs = {name: rows if "norm" in name else rows.to(getattr(torch, dtype)) for name, rows in theirs.items()}
    save_file({name: rows.clone() for name, rows in theirs.items()}, model / "model.safetensors")
    project.invoke("convert", "--model", model).expect(0)
    ours = torch.load(model / "model.pth", mmap=True, weights_only=True)
    q, k, v = (theirs[f"model.layers.1.self_attn.{name}_proj.weight"].double() for name in "qkv")
    rotated = (rows.view(-1, 2, 8, 64).transpose(1, 2).reshape(-1, 64) for rows in (q, k))
    assert ours["layers.1.attention.wqkv.weight"].dtype == getattr(torch, dtype)
    assert torch.equal(ours["layers.1.attention.wqkv.weight"].double(), torch.cat([*rotated, v]))
    assert torch.equal(ours["output.weight"].double(), theirs["model.embed_tokens.weight"].double())
    assert torch.equal(ours["norm.weight"], theirs["model.norm.weight"])


def rewrite_header(shard, change):
    content = shard.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    change(*[entry for name, entry in header.items() if name != "__metadata__"][:2])
    encoded = json.dumps(header).encode()
    shard.write_bytes(struct.pack("<Q", len(encoded)) + encoded + content[end:])


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda one, other: other.update(one), "damaged"),  # two tensors in the same bytes
        (lambda one, other: one.update(data_offsets=[0, 2**63]), "damaged"),
        (lambda one, other: one.update(shape=[2**40, 2**40]), "damaged"),
        (lambda one, other: one.update(shape=[-1]), "damaged"),
        (lambda one, other: one.update(dtype="F128"), "damaged"),
        (lambda one, other: one.update(dtype={"F32": "I32"}.get(one["dtype"], "I16")), "not supported"),
    ],
)
def test_a_header_that_lies_is_refused(project, model, change, message):
    rewrite_header(model / "model.safetensors", change)
    project.invoke("convert", "--model", model).expect(5, "model.safetensors", message)
    assert not list(model.glob("*model.pth*"))


@pytest.mark.in_process
def test_conversion_is_redone_when_either_side_has_changed(project, model):
    project.invoke("convert", "--model", model).expect(0, "converted:")
    (model / "model.pth").write_bytes((model / "model.pth").read_bytes()[:5000])
    assert "already" not in project.invoke("convert", "--model", model).expect(0).output
    weights = load_file(model / "model.safetensors")
    save_file(weights | {"model.norm.weight": torch.zeros(64)}, model / "model.safetensors")
    project.invoke("convert", "--model", model).expect(0)
    assert not torch.load(model / "model.pth")["norm.weight"].any()


@pytest.mark.in_process
def test_a_file_of_the_users_is_never_overwritten(project, model):
    (model / "model.pth").write_text("mine")
    project.invoke("convert", "--model", model, "--out", model / "model.pth").expect(5, "did not write it")
    assert project.invoke("convert", "--model", model, "--json").expect(0).json["path"].startswith(str(project.cache))
    assert (model / "model.pth").read_text() == "mine"


@pytest.mark.parametrize(
    ("layout", "damage", "message"),
    [
        ("llama-3", lambda shard: shard.write_bytes(shard.read_bytes()[:-10]), "truncated"),
        ("llama-3", lambda shard: shard.write_bytes(b""), "truncated"),
        ("llama-3", lambda shard: shard.write_bytes(shard.read_bytes() + b"more"), "damaged"),
        ("llama-3", lambda shard: shard.write_bytes(b"\xff" * 8 + shard.read_bytes()[8:]), "damaged"),
        ("phi-3", lambda shard: edit_config(shard.parent, num_key_value_heads=2), "qkv_proj.weight of shape"),
        ("llama-3", lambda shard: shard.unlink(), "lacks model-00002"),
        ("llama-3", lambda shard: shard.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        ("llama-3", lambda shard: edit_config(shard.parent, num_hidden_layers=3), "is missing"),
        ("llama-3", lambda shard: edit_config(shard.parent, num_hidden_layers=1), "no place for"),
        ("llama-3", lambda shard: edit_config(shard.parent, num_key_value_heads=4), "has shape"),
        ("llama-2", lambda shard: shard.write_bytes(shard.read_bytes()[:-100]), "truncated"),
        ("llama-2", lambda shard: torch.save({"code": not_a_tensor}, shard), "more than tensors"),
    ],
)
@pytest.mark.slow
@pytest.mark.in_process
def test_damaged_weights_leave_nothing_that_looks_finished(project, layout, damage, message):
    folder = save_model(project.root / "model", LAYOUTS[layout])
    damage(next(folder.glob("*model-00002*")))
    project.invoke("convert", "--model", folder, "--python", sys.executable).expect(5, message)
    assert not list(folder.glob("*model.pth*"))


def not_a_tensor():
    """Something that is not a tensor, for a pickle to hold."""


@pytest.mark.parametrize(("size", "task"), [("100k", "download"), ("400k", "convert")])
def test_a_full_disk_is_named(project, hub, size, task):
    project.invoke(task, *MODEL, wrapper=on_small_disk(project.folder / "checkpoints", size)).expect(5, "too full")
    assert not list(project.folder.glob("checkpoints.after/acme/tiny/*model.pth*"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": "wide"}, "'hidden_size' should be an integer"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope needs a 'short_factor'"),
        ({"rope_scaling": {"type": "linear"}}, "needs a 'factor'"),
        ({"quantization_config": {"bits": 4}}, "pre-quantized"),
        ({"hidden_act": "gelu"}, "only silu"),
    ],
)
def test_a_config_we_cannot_follow_is_refused(model, changes, message):
    edit_config(model, **changes)
    with pytest.raises(CheckpointFailure, match=message):
        read_architecture((model / "config.json").read_bytes(), "config.json")


@pytest.mark.parametrize("path", sorted(SHARED.glob("samples/hf-config/*.json")), ids=lambda path: path.stem)
def test_real_configs_give_transformers_frequencies(path):
    import transformers
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    content = json.loads(path.read_text())
    config = transformers.AutoConfig.for_model(**content)
    ours = read_architecture(path.read_bytes(), path.name)
    assert (ours.kv_heads, len(ours.windows)) == (config.num_key_value_heads, config.num_hidden_layers)
    assert torch.allclose(torch.tensor(ours.rope.frequencies), LlamaRotaryEmbedding(config).inv_freq, rtol=1e-5, atol=0)


_JSON = st.recursive(
    st.none() | st.integers(-1, 40) | st.sampled_from(["F32", "x"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), inner)
    ),
)


@given(header=st.dictionaries(st.just("t"), _JSON) | _JSON)
def test_any_safetensors_header_is_read_within_the_file_or_refused(tmp_path_factory, header):
    path, encoded = tmp_path_factory.getbasetemp() / "fuzzed.safetensors", json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + bytes(16))
    try:
        tensors = read_safetensors(path)
    except CheckpointFailure as failure:
        assert "damaged" in str(failure)
    else:
        assert all(0 <= tensor.size <= 16 for tensor in tensors.values())
