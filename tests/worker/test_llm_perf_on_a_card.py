"""llm-perf's own code for a GPU, on the stand-in of the `card` fixture."""

import enum
import itertools
import json
import sys
import types

import pytest
import torch

from nightbench.worker import protocol
from nightbench.worker.protocol import Problem, Skip
from support.fitted import params_on

pytestmark = pytest.mark.slow
SMALL_LLM = ["prompt_length=4", "max_new_tokens=3", "max_seconds=0.001", "attention=sdpa"]


@pytest.mark.parametrize("in_turns", [False, True])
def test_llm_perfs_energy_is_that_of_its_own_calls(card, tiny_llama, monkeypatch, in_turns):
    from nightbench.worker import llm_perf, timing

    def let_the_other_side_work(**_):
        card.spend(5.0)
        return "go" if next(goes) < 3 else None

    goes = itertools.count()
    card.keep_time_in(llm_perf)
    monkeypatch.setattr(llm_perf, "_ENERGY_SECONDS", 0.05)
    monkeypatch.setattr(timing, "joules_counter", lambda: lambda: 100 * card.host)
    monkeypatch.setattr(protocol, "takes_turns", lambda: in_turns)
    monkeypatch.setattr(protocol, "wait_for_turn", let_the_other_side_work)
    result = llm_perf.run(params_on("A100", "llm-perf", *SMALL_LLM, "weights=float32"), "cuda", str(tiny_llama))
    first = {name: metric["samples"][0] for name, metric in result["metrics"].items()}
    assert first["decode energy"] == pytest.approx(100 * first["decode latency"] / 1e3, rel=0.1)
    assert first["prefill energy"] == pytest.approx(100 * first["prefill latency"] / 1e3, rel=0.2)
    assert 0.9 < result["details"]["token_times_over_wall_time"] <= 1


@pytest.fixture
def load_llm(card, tiny_llama, monkeypatch):
    """GPTQModel's own kernels need a card, so only the list of their names stands in."""
    from nightbench.worker import llm_perf

    names = enum.Enum("BACKEND", {name.upper(): name for name in ("gptq_exllama_v2", "awq_gemm", "awq_gemv")})
    monkeypatch.setitem(sys.modules, "gptqmodel.utils.backend", types.SimpleNamespace(BACKEND=names))

    def load(weights, *assignments, **config):
        (tiny_llama / "config.json").write_text(
            json.dumps(json.loads((tiny_llama / "config.json").read_text()) | config)
        )
        params = params_on("A100", "llm-perf", *SMALL_LLM, f"weights={weights}", *assignments)
        return llm_perf.load_model(str(tiny_llama), params, "cuda")

    return load


@pytest.mark.parametrize("weights", ["4bit-gptq-exllama-v1", "4bit-awq-exllama-v1"])
def test_a_kernel_that_gptqmodel_has_dropped_is_skipped(load_llm, weights):
    with pytest.raises(Skip, match="has no exllama_v1 kernel"):
        load_llm(weights)


@pytest.mark.parametrize("weights", ["4bit-gptq-exllama-v2", "4bit-awq-gemm"])
def test_a_width_that_the_group_does_not_divide_is_skipped(load_llm, weights):
    with pytest.raises(Skip, match="multiples of 128, and this model has 192"):
        load_llm(weights, intermediate_size=192)


def test_torchao_counts_a_models_layers_without_its_output_layer(load_llm):
    details = load_llm("torchao-int8wo")[1]
    assert (details["quantized_layers"], details["quantized_share"]) == (14, 1)


def test_flash_attention_without_its_package_is_skipped(load_llm):
    with pytest.raises(Skip, match="flash-attn"):
        load_llm("float16", "attention=flash")


@pytest.mark.parametrize(
    ("weights", "sets", "config", "scheme"),
    [
        ("4bit-gptq-exllama-v2", [], {}, {"quant_method": "gptq", "backend": "exllama_v2", "group_size": 128}),
        ("4bit-awq-gemv", [], {}, {"quant_method": "awq", "backend": "gemv", "format": "gemv"}),
        ("8bit-bnb", [], {}, {"quant_method": "bitsandbytes", "load_in_8bit": True}),
        (
            "4bit-awq-gemm",
            ["random_weights=false"],
            {"intermediate_size": 192, "quantization_config": {"quant_method": "awq", "group_size": 64}},
            {"backend": "gemm"},
        ),
    ],
)
def test_what_transformers_is_asked_to_quantize(load_llm, monkeypatch, weights, sets, config, scheme):
    import transformers

    asked, quantizes = {}, False

    def from_pretrained(folder, **options):
        asked.update(options)
        model = transformers.LlamaForCausalLM(options["config"])
        if quantizes:
            model.model.layers[0].mlp.up_proj = torch.nn.Identity()
        return model

    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", from_pretrained)
    with pytest.raises(Problem, match="quantized none of the 15"):
        load_llm(weights, *sets, **config)
    quantizes = True
    assert load_llm(weights, *sets, **config)[1]["quantized_layers"] == 1
    given = (
        asked["quantization_config"].to_dict()
        if "quantization_config" in asked
        else asked["config"].quantization_config
    )
    assert {key: given[key] for key in scheme} == scheme
    if "gptq" in weights:
        assert asked["state_dict"]["model.layers.0.mlp.down_proj.g_idx"].bincount().tolist() == [128] * 4
