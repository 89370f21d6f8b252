"""What inductor and Triton make of the compiled workloads on old and new cards. Nothing here runs a kernel."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

from nightbench.checkpoints.config import read_architecture
from support.fitted import cases_on
from support.project import REPOSITORY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("lowering"),
    pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels only for Linux"),
]

ONE_LAYER_OF_SMOLLM2 = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
ONE_LAYER_OF_SMOLLM2 |= {"num_hidden_layers": 1, "num_attention_heads": 9, "num_key_value_heads": 3}
CASES = [
    "T4 llama compile=true temperature=0",
    "A100 llama compile=true",
    "A100 triton model_type=linear shape=4096x4096x4096",
    "A100 triton model_type=transformer_block shape=1x4096x4096",
    "T4 triton model_type=linear shape=1x4096x4096",
    "T4 triton model_type=linear shape=4096x4096x4096",
    "A100 micro quantization=baseline shape=256x1024x1024",
    "T4 micro quantization=int8wo shape=1x4096x4096",
    "A100 micro quantization=float8wo shape=1x4096x4096",
    "A100 micro quantization=int8dq shape=256x1024x1024",
    "A100 micro quantization=int8dq shape=16x1024x1024 compile_mode=max-autotune",
    "T4 micro quantization=int8dq shape=16x1024x1024 compile_mode=max-autotune",
    "T4 dynamo model=distilgpt2 layers=1 sequence_length=16",
]


def request_for(text):
    card, suite, *assignments = text.split()
    case = cases_on(card, suite, *assignments)[-1]
    architecture = read_architecture(json.dumps(ONE_LAYER_OF_SMOLLM2).encode(), "config.json")
    return {
        "card": card,
        "workload": case.suite.file.workload,
        "params": case.params,
        "backends": case.suite.file.env.get("TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS", "ATEN,TRITON"),
        "architecture": dataclasses.asdict(architecture),
    }


@pytest.fixture(scope="module")
def lowered(tmp_path_factory):
    """By the start of a line of CASES. One process serves all, as the imports take longer than most cases."""
    folder = tmp_path_factory.mktemp("lowering")
    (folder / "cases.json").write_text(json.dumps({text: request_for(text) for text in CASES}))
    paths = os.pathsep.join(str(REPOSITORY / name) for name in ("bench", "tests"))
    env = os.environ | {"PYTHONPATH": paths, "TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder)}
    argv = [sys.executable, "-m", "support.lowered_cases", "cases.json", "reports.json"]
    subprocess.run(argv, cwd=folder, env=env, check=True)
    reports = json.loads((folder / "reports.json").read_text())
    return lambda start: next(report for text, report in reports.items() if text.startswith(start))


def targets_of(report):
    return {kernel["target"] for kernel in report["kernels"] if kernel["is_elf"]}


@pytest.mark.parametrize(("card", "target", "calls"), [("T4", "sm_75", []), ("A100", "sm_80", ["topk"])])
def test_a_decoding_step_is_one_cuda_graph_of_triton_kernels(lowered, card, target, calls):
    report = lowered(f"{card} llama")
    assert (report["library_calls"], targets_of(report)) == (calls, {target})
    assert (report["cuda_graphs"], report["partitions"]) == (True, 0)


@pytest.mark.parametrize(("model", "layers"), [("linear", 1), ("transformer_block", 4)])
def test_in_the_triton_suite_only_triton_may_write_a_product(lowered, model, layers):
    report = lowered(f"A100 triton model_type={model}")
    assert (report["choices"], report["library_calls"], targets_of(report)) == (["triton"], [], {"sm_80"})
    assert sum(kernel["tensor_cores"] for kernel in report["kernels"]) >= layers


def test_a_small_card_runs_the_triton_suites_one_row_and_skips_the_rest(lowered):
    report = lowered("T4 triton model_type=linear shape=1x")
    assert (report["library_calls"], targets_of(report)) == ([], {"sm_75"})
    assert "68 SMs" in lowered("T4 triton model_type=linear shape=4096x")["skipped"]


def test_the_default_mode_leaves_products_to_cublas(lowered):
    assert lowered("A100 micro quantization=baseline")["library_calls"] == ["mm"]
    report = lowered("T4 dynamo")
    assert (report["choices"], targets_of(report)) == (["library"], {"sm_75"})


def test_int8_weights_are_unpacked_in_the_products_own_kernel(lowered):
    report = lowered("T4 micro quantization=int8wo")
    assert (report["library_calls"], len(report["kernels"])) == ([], 1)


def test_float8_weights_compile_on_a_card_whose_triton_lacks_the_type(lowered):
    assert targets_of(lowered("A100 micro quantization=float8wo")) == {"sm_80"}


def test_int8dq_calls_int_mm_unless_max_autotune_has_a_triton_product(lowered):
    assert lowered("A100 micro quantization=int8dq shape=256x")["library_calls"] == ["_int_mm"]
    assert "triton" in lowered("A100 micro quantization=int8dq shape=16x")["choices"]
    assert "more than 16 rows" in lowered("T4 micro quantization=int8dq shape=16x")["skipped"]
