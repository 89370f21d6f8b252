import statistics

import pytest
import torch
from torchao.testing.model_architectures import create_model_and_input_data

from nightbench.worker import micro, quantization
from nightbench.worker.protocol import Skip
from nightbench.workloads.suite import load_cases
from support.needs import shared

CONFIG = """
    quantization_config_recipe_names: [int8wo, int8dq, int4wo-32]
    sparsity_config_recipe_names: [2:4, null]
    model_params:
      - matrix_shapes: [{name: custom, shapes: [[4, 64, 128]]}, {name: custom, shapes: [[4, 64, 128]]}]
        high_precision_dtype: torch.float32
        use_torch_compile: false
        model_type: ln_linear_gelu
      - matrix_shapes: [{name: pow2, min_power: 6, max_power: 6}]
        device: cuda
"""


@pytest.mark.parametrize(
    ("name", "shapes", "recipes", "one_shape", "modes"),
    [
        ("dashboard.yml", 6 + 4 + 2 + 4 + 4 + 4, 4, "128000x5120x640", {"max-autotune"}),
        ("benchmark_config.yml", 10 + 1 + 1 + 4 + 3 + 2, 4, "3072x3072x3072", {"max-autotune"}),
        ("benchmark_config_2025-03.yml", 4, 2, "4096x4096x1024", {"max-autotune", "eager"}),
    ],
)
def test_torchaos_own_configs(tmp_path, name, shapes, recipes, one_shape, modes):
    cases = load_cases([str(shared(f"samples/torchao/{name}"))], [], [], tmp_path)
    assert sum(case.params["quantization"] == "baseline" for case in cases) == shapes
    assert len(cases) == shapes * (recipes + 1)
    assert one_shape in {case.params["shape"] for case in cases}
    assert {case.params["compile_mode"] for case in cases} == modes


@pytest.mark.slow
@pytest.mark.in_process
def test_a_torchao_config_runs_with_each_baseline_once(project, worker_in_process):
    project.write("config.yml", CONFIG)
    run = project.bench("--suite", "config.yml", "--set", "max_seconds=0.1", "--json").expect(0, "geometric mean").json
    baseline, *quantized = [case for case in run["cases"] if case["status"] == "ok"]
    assert [case["params"]["quantization"] for case in (baseline, *quantized)] == ["baseline", "int8wo", "int8dq"]
    assert ["needs a CUDA GPU" in case["error"] for case in run["cases"][3:]] == [True] * 7
    before = baseline["metrics"]["time"]["samples"]
    for metrics in (case["metrics"] for case in quantized):
        assert metrics["baseline time"]["samples"] == before
        assert metrics["speedup"]["samples"][0] == statistics.median(before) / metrics["time"]["samples"][0]
        assert 1e-4 < metrics["relative error"]["samples"][0] < 0.03
        assert metrics["model size"]["samples"][0] < baseline["metrics"]["model size"]["samples"][0] / 3


def test_only_brings_the_baseline_along(tmp_path):
    names = [case.name for case in load_cases(["micro"], [], ["*-1x4096*int8wo"], tmp_path)]
    assert names == [f"linear-1x4096x4096-bfloat16-default-{recipe}" for recipe in ("baseline", "int8wo")]


@pytest.mark.slow
@pytest.mark.usefixtures("shared_headers")
@pytest.mark.in_process
def test_a_compiled_case_has_its_compile_time_apart(project, worker_in_process):
    sets = ["shape=2x64x64", "quantization=baseline", "max_seconds=0.1"]
    [case] = project.bench("--suite", "micro", *(f"--set={text}" for text in sets), "--json").expect(0).json["cases"]
    assert case["metrics"]["compile time"]["samples"][0] * 1e3 > max(case["metrics"]["time"]["samples"])


@pytest.mark.parametrize("model_type", ["linear", "ln_linear", "ln_linear_hardswish", "transformer_block"])
def test_our_models_compute_what_torchaos_do(model_type):
    theirs, x = create_model_and_input_data(model_type, 3, 32, 48, torch.float32, "cpu")
    ours, our_x = micro.build(model_type, "3x32x48", torch.float32, "cpu")
    layers = ([m for m in model.modules() if isinstance(m, torch.nn.Linear)] for model in (ours, theirs))
    for mine, other in zip(*layers, strict=True):
        mine.load_state_dict(other.state_dict())
    assert our_x.shape == x.shape
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("recipe", ["int8wo", "int8dq", "float8wo"])
def test_a_recipe_leaves_the_compilers_settings_as_its_baseline_has_them(recipe):
    before = torch._inductor.config.get_config_copy()
    model, _ = micro.build("linear", "2x64x64", torch.bfloat16, "cpu")
    assert quantization.quantize(model, quantization.recipe_config(recipe, "cpu", torch.bfloat16))["quantized_layers"]
    assert torch._inductor.config.get_config_copy() == before


def test_a_recipe_that_torchao_ignores_is_not_measured():
    with pytest.raises(Skip, match="plain int8dq"):
        quantization.recipe_config("int8dq_prefill_wo_decode", "cpu", torch.bfloat16)


def test_pruning_zeroes_the_smaller_half():
    weight = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    fours = quantization.pruned(weight, "2:4").view(-1, 4)
    assert ((fours == 0).sum(1) == 2).all()
    assert torch.equal(fours.abs().amax(1), weight.view(-1, 4).abs().amax(1))
    blocks = quantization.pruned(weight, "block").view(2, 64, 2, 64)
    assert (blocks == 0).all(3).all(1).sum() == 2


@pytest.mark.parametrize(("mlp_width", "share"), [(128, None), (1024, 0.64)])
def test_a_recipe_that_leaves_most_weights_as_they_were_is_skipped(mlp_width, share):
    """As int4wo-128 does with a width of 576, which takes a card."""
    wide, odd = torch.nn.Linear(mlp_width, 576, bias=False), torch.nn.Linear(576, 576, bias=False)
    config = quantization.recipe_config("float8wo", "cpu", torch.float32)
    quantization.quantize(wide, config)
    model = torch.nn.Sequential(wide, odd)
    if share:
        assert quantization._count_changed(model)["quantized_share"] == pytest.approx(share)
    else:
        with pytest.raises(Skip, match=r"1 of the 2 linear layers \(18% of their weights\): a width of 576"):
            quantization._count_changed(model)
