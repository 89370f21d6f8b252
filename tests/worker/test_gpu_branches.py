"""The workloads' own code for a GPU, on the stand-in of the `card` fixture."""

import dataclasses
import json
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from nightbench.checkpoints.config import read_architecture
from nightbench.worker import compiling, evidence, llama, micro, protocol, quantization
from nightbench.worker.protocol import Skip
from support.fitted import params_on

pytestmark = [pytest.mark.slow, pytest.mark.in_process]


def answer(job, *arguments):
    protocol.flags.clear()
    return job(*arguments) | {"flags": dict(protocol.flags)}


@pytest.fixture
def run_llama(project, tiny_llama):
    project.invoke("convert", "--model", tiny_llama).expect(0)
    architecture = dataclasses.asdict(read_architecture((tiny_llama / "config.json").read_bytes(), "config.json"))

    def run(card, *assignments, device="cuda"):
        params = params_on(card, "llama", "max_new_tokens=3", *assignments)
        return answer(llama.run, params, device, str(tiny_llama / "model.pth"), architecture, [1, 2])

    return run


def run_micro(card, *assignments):
    return answer(micro.run, params_on(card, "micro", "max_seconds=0.001", *assignments), "cuda")


@pytest.mark.parametrize("card", ["T4"], indirect=True)
def test_an_old_card_runs_the_default_suites_and_skips_what_it_lacks(run_llama, card):
    assert run_llama("T4")["flags"] == {}
    assert run_micro("T4", "shape=2x64x64", "quantization=baseline")["metrics"]["time"]["samples"]
    for recipe in ("quantization=int4wo", "quantization=float8dq"):
        with pytest.raises(Skip, match="compute capability 8"):
            run_micro("T4", "shape=2x128x128", recipe)
    with pytest.raises(Skip, match="sparsity needs a CUDA GPU"):
        run_micro("T4", "shape=2x64x64", "quantization=baseline", "sparsity=block")


@pytest.mark.parametrize("card", ["Intel"], indirect=True)
def test_on_an_intel_card_the_workloads_use_its_clock_and_its_memory(run_llama, card):
    """torch.cuda is as it really is here, so any use of it would fail."""
    card.allocate(3_000_000)
    params = params_on("A100", "micro", "max_seconds=0.001", "shape=2x64x64", "quantization=baseline")
    metrics = micro.run(params, "xpu")["metrics"]
    assert (metrics["peak memory"]["samples"], min(metrics["time"]["samples"]) >= 0.05) == ([3], True)
    assert run_llama("A100", device="xpu")["metrics"]["peak memory"]["samples"] == [0.003]


def test_micro_gives_the_time_of_the_launch_beside_that_of_the_kernels(card):
    metrics = run_micro("A100", "shape=2x64x64", "quantization=baseline")["metrics"]
    time, launch = (metrics[name]["samples"] for name in ("time", "launch time"))
    assert (next(iter(metrics)), len(launch), launch[0] / time[0]) == (
        "time",
        len(time),
        pytest.approx(4 / 50, rel=0.1),
    )


def test_micros_peak_memory_leaves_out_the_workspace_of_cublas(card):
    card.use_cublas()
    card.allocate(3_000_000)
    assert run_micro("A100", "shape=2x64x64", "quantization=baseline")["metrics"]["peak memory"]["samples"] == [3]


@pytest.mark.parametrize(
    ("counter", "words"), [("cudagraph_skips", "without them"), ("cudagraph_partitions", "2 parts")]
)
def test_lost_cuda_graphs_flag_only_a_case_that_asked_for_them(run_llama, card, counter, words):
    card.inductor[counter] = 2
    assert words in run_llama("A100")["flags"]["no-cuda-graphs"]
    assert not run_llama("A100", "compile_scope=block")["flags"]
    plain = ["shape=2x64x64", "quantization=baseline"]
    assert words in run_micro("A100", *plain, "compile_mode=reduce-overhead")["flags"]["no-cuda-graphs"]
    assert not run_micro("A100", *plain, "compile_mode=max-autotune-no-cudagraphs")["flags"]


def test_a_profile_counts_the_graphs_launched_for_a_token(run_llama, card, monkeypatch, tmp_path):
    events = [{"name": "cudaGraphLaunch"}, {"name": "cudaLaunchKernel"}, {"ph": "M"}] * 4
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    monkeypatch.setattr(evidence, "save_trace", lambda *_: None)
    assert run_llama("A100", "profile=true")["details"]["graph_launches_per_token"] == 1


@pytest.mark.parametrize("mode", ["eager", "default"])
def test_int8dq_is_skipped_where_int_mm_refuses(run_llama, card, mode):
    case = ["quantization=int8dq", f"compile_mode={mode}"]
    for shape, reason in (("16x64x64", "more than 16 rows"), ("17x60x64", "multiples of 8")):
        with pytest.raises(Skip, match=reason):
            run_micro("A100", *case, f"shape={shape}")
    # Two sequences of 16 tokens are 32 rows.
    for runs in (["shape=17x64x64"], ["shape=2x64x64", "model_type=transformer_block"]):
        assert run_micro("A100", *case, *runs)["details"]["quantized_share"] == 1
    with pytest.raises(Skip, match="this case has 16"):
        run_llama("A100", "quantization=int8dq", "batch_size=16", f"compile={str(mode != 'eager').lower()}")


@pytest.mark.parametrize("card", ["H100"], indirect=True)
def test_the_gpus_recipes_make_torchaos_configs(card):
    int4 = quantization.recipe_config("int4wo-64-hqq", "cuda", torch.bfloat16)
    assert (int4.group_size, int4.int4_packing_format, int4.int4_choose_qparams_algorithm) == (
        64,
        "tile_packed_to_4d",
        "hqq",
    )
    for recipe, granularity in (("float8dq-row", "PerRow"), ("float8dq", "PerTensor")):
        assert granularity in repr(quantization.recipe_config(recipe, "cuda", torch.bfloat16).granularity)
    for recipe in ("int4wo", "float8dq-row"):
        with pytest.raises(Skip, match="needs bfloat16"):
            quantization.recipe_config(recipe, "cuda", torch.float16)


def test_block_sparsity_converts_the_pruned_weights(card):
    model, _ = micro.build("linear", "2x128x128", torch.float32, "cpu")
    assert quantization.sparsify(model, "block")["quantized_layers"] == 1


def test_without_torchaos_sparsity_2_4_is_torchs_own_and_block_is_skipped(card, monkeypatch):
    quantization.recipe_config("int8wo", "cuda", torch.float16)  # imports torchao while it is whole
    for module in ("torchao.sparsity", "torchao.sparsity.sparse_api"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", lambda weight: TwoTensor(weight.data, weight.data))
    model, _ = micro.build("linear", "2x128x128", torch.float16, "cpu")
    with pytest.raises(Skip, match=r"removed torchao\.sparsity"):
        quantization.sparsify(model, "block")
    assert quantization.sparsify(model, "2:4")["quantized_layers"] == 1
    assert (model[0].weight.a.reshape(-1, 4) != 0).sum(1).max() == 2


def test_the_trial_of_the_quantized_kernels_sets_each_rule_beside_what_happened(card, monkeypatch):
    def int_mm_as_on_a_card(x, weight):
        if len(x) <= 16:
            raise RuntimeError("self.size(0) needs to be greater than 16, but got 16")
        return x.int() @ weight.int()

    monkeypatch.setattr(torch, "_int_mm", int_mm_as_on_a_card)
    found = {kernel["name"]: kernel for kernel in quantization.quantized_kernels("cuda")["kernels"]}
    assert [bool(kernel["skipped"]) for kernel in found.values()] == [True, False, False, True]
    assert [bool(found[f"_int_mm with {rows} rows"]["error"]) for rows in (16, 17)] == [True, False]
    # The CPU has neither of these kernels as a card has it, but their shapes can be checked.
    with FakeTensorMode():
        assert (quantization._int4("cpu").shape, quantization._float8("cpu").shape) == ((1, 256), (256, 256))


def test_compiling_needs_triton_and_pythons_headers(monkeypatch, tmp_path):
    compiling.require_compiler("cuda")
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    for name in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(Skip, match=r"Python\.h"):
        compiling.require_compiler("cuda")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(Skip, match="needs Triton"):
        compiling.require_compiler("cuda")


@pytest.mark.parametrize(("mode", "tf32"), [("default", False), ("reduce-overhead", True)])
def test_dynamos_check_turns_tf32_off_where_the_compiled_code_can_follow(card, monkeypatch, mode, tf32):
    from nightbench.worker import dynamo

    seen, outputs = [], dynamo.Step.outputs
    monkeypatch.setattr(
        dynamo.Step, "outputs", lambda step: seen.append(torch.backends.cudnn.allow_tf32) or outputs(step)
    )
    sets = ["model=resnet18", "layers=1", "batch_size=1", "mode=training", "max_seconds=0.001", f"compile_mode={mode}"]
    monkeypatch.setitem(dynamo._RESNET18, "hidden_sizes", [4] * 4)
    monkeypatch.setitem(
        dynamo._MODELS, "resnet18", ("ResNetForImageClassification", dynamo._RESNET18 | {"embedding_size": 4})
    )
    card.use_cublas()
    result = dynamo.run(params_on("A100", "dynamo", *sets), "cuda")
    errors = result["details"]["errors_against_float64"]
    assert result["metrics"]["peak memory"]["samples"] == [0], "cuBLAS's workspace is all that this card holds"
    assert (seen, torch.backends.cudnn.allow_tf32) == ([tf32] * 3, True)
    assert 0 < errors["gradients"]["eager"] < 1e-2
