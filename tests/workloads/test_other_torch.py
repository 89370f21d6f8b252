"""Each built-in workload in the interpreter that WORKER_PYTHON names, whose torch may be too old for these tests' own
packages. transformers, in this process, says what is right."""

import os
import subprocess

import pytest

from support.models import LAYOUTS, greedy_tokens, reference, save_model

PYTHON = os.environ.get("WORKER_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.in_process,
    pytest.mark.usefixtures("shared_headers"),
    pytest.mark.skipif(not PYTHON, reason="WORKER_PYTHON names no interpreter"),
]


def cases_of(project, suite, *assignments):
    sets = (f"--set={text}" for text in (*assignments, "max_seconds=0.1"))
    cases = project.invoke("bench", "--python", PYTHON, "--suite", suite, *sets, "--json").expect(0).json["cases"]
    assert {case["status"] for case in cases} == {"ok"}
    return cases


def require(package):
    script = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    if subprocess.run([PYTHON, "-c", script], check=False).returncode:
        pytest.skip(f"WORKER_PYTHON has no {package}")


@pytest.mark.parametrize(
    ("layout", "modes"), [("qwen3", "[false, true]"), ("phi-4-mini", "false"), ("llama-2", "false")]
)
def test_llama_writes_what_transformers_writes(project, layout, modes):
    folder = save_model(project.root / "model", LAYOUTS[layout])
    greedy = ["dtype=float32", "temperature=0", "max_new_tokens=12"]
    expected = greedy_tokens(reference(folder), [1, 2, 3, 4, 5], 12)
    for case in cases_of(project, "llama", "model=model", f"compile={modes}", *greedy):
        assert case["details"]["first_tokens"] == expected


def test_micro_compiles_its_baseline(project):
    [case] = cases_of(project, "micro", "shape=2x64x64", "quantization=baseline", "compile_mode=max-autotune")
    assert case["details"]["agreement_with_eager_db"] > 30


def test_micro_quantizes(project):
    require("torchao")
    cases = cases_of(project, "micro", "shape=2x64x64", "quantization=int8dq", "compile_mode=eager")
    assert 0 < cases[1]["metrics"]["relative error"]["samples"][0] < 0.05


def test_dynamo_trains(project):
    require("transformers")
    small = ["model=distilgpt2", "layers=1", "batch_size=1", "sequence_length=4"]
    [case] = cases_of(project, "dynamo", *small, "mode=training")
    assert case["details"]["errors_against_float64"]["gradients"]["compiled"] < 1e-4


def test_llm_perf_generates(project, model):
    require("transformers")
    small = ["model=tiny", "prompt_length=8", "max_new_tokens=4"]
    [case] = cases_of(project, "llm-perf", *small, "attention=sdpa", "subset=unquantized", "dtype=float32")
    assert 0 < case["details"]["token_times_over_wall_time"] <= 1
