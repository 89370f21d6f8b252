import dataclasses
import platform

import pytest
import torch

from nightbench.envs.environment import Interpreter
from nightbench.worker import compiling, llama
from nightbench.worker.protocol import Problem
from nightbench.workloads.base import CaseContext
from nightbench.workloads.llama import _with_short_spins
from support.models import Layout, save_model
from support.project import commit_all, git

TINY = ["--set", "model=tiny", "--set", "max_new_tokens=8", "--set", "num_samples=3"]
EAGER = [*TINY, "--set", "compile=false"]


@pytest.mark.slow
@pytest.mark.in_process
def test_the_record_holds_samples_versions_machine_and_source(project, model, probe_in_process):
    sha = commit_all(project.root)
    git(project.root, "remote", "add", "origin", "https://someone:hunter2hunter2@example.invalid/acme/models.git")
    result = project.bench(*EAGER, "--set", "batch_size=2", "--json").expect(0, "median", "spread", "is stored in")
    run = result.json
    assert [run] == project.runs()
    assert (run["format"], run["status"], run["variant"]) == (1, "ok", None)
    assert run["source"].items() >= {"repo": "acme/models", "branch": "main", "sha": sha, "dirty": False}.items()
    assert run["environment"]["torch"]["git_version"] == torch.version.git_version
    assert {"torch", "pytest"} <= set(run["environment"]["packages"])
    assert "\x1b" not in result.output
    [case] = run["cases"]
    assert (case["workload_version"], case["details"]["prompt_tokens"]) == (1, 5)
    samples = {name: metric["samples"] for name, metric in case["metrics"].items()}
    # Two layers and the final norm, plus the output layer, in bfloat16. The embeddings do not count.
    size = 2 * (2 * (128 * 64 + 64 * 64 + 3 * 96 * 64 + 2 * 64) + 64 + 97 * 64)
    assert samples["model size"] == [size / 1e9]
    assert len(samples["tok/s"]) == 3
    columns = (samples[name] for name in ("tok/s", "mem/s", "decode tok/s", "time to first token"))
    for rate, bandwidth, decode_rate, first_ms in zip(*columns, strict=True):
        assert rate == pytest.approx(8 / (first_ms / 1e3 + 7 / decode_rate))
        assert bandwidth == pytest.approx(rate * size / 1e9)
    assert samples["peak memory"][0] < 0.01 and size / 1e9 <= samples["held memory"][0] < 0.01


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.parametrize(
    ("sets", "graphs", "reductions"),
    [
        (["compile_prefill=true"], 6, True),  # embedding, block and output, for the prefill and for decoding
        (["compile_scope=model", "matvec=linear"], 1, False),  # stock torch.compile, as on a GPU
    ],
)
@pytest.mark.usefixtures("worker_in_process", "without_inductor")
def test_no_graph_breaks_or_compiles_twice(project, model, sets, graphs, reductions):
    flags = [f"--set={text}" for text in ("compile=true", "prompt_length=9", *sets)]
    [case] = project.bench(*TINY, *flags, "--json").expect(0).json["cases"]
    details = case["details"]
    assert (details["prompt_tokens"], details["graphs"]) == (9, graphs)
    assert details["compile_options"]["reductions"] == reductions
    assert case["metrics"]["compile time"]["samples"] == [details["warm_up_seconds"]]


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.usefixtures("shared_headers", "worker_in_process")
def test_inductor_compiles_a_whole_prefill_and_a_cached_start_has_its_own_name(project):
    save_model(project.root / "tiny", Layout(config={"num_hidden_layers": 1}))
    sets = ["compile_prefill=true", "compile_scope=model", "matvec=linear", "temperature=0"]
    flags = [*EAGER, *(f"--set={text}" for text in sets), "--json"]
    cold, warm = (project.bench(*flags).expect(0).json["cases"][0] for _ in range(2))
    assert (cold["details"]["graphs"], "compile time" in cold["metrics"]) == (1, True)
    assert set(cold["metrics"]) ^ set(warm["metrics"]) == {"compile time", "compile time (cached)"}


@pytest.mark.slow
@pytest.mark.in_process
def test_recipes_run_where_the_device_has_them(project, model, worker_in_process):
    recipes = 'quantization=["none", "int8wo", "int8dq", "float8wo", "int4wo", "float8dq"]'
    cases = project.bench(*EAGER, "--set", recipes, "--json").expect(0).json["cases"]
    assert [case["status"] for case in cases] == ["ok"] * 4 + ["skipped"] * 2
    assert all("needs a CUDA GPU" in case["error"] for case in cases[4:])
    for case in cases[1:4]:
        assert case["details"]["quantized_layers"] == case["details"]["linear_layers"] == 9
        assert case["metrics"]["model size"]["samples"] < cases[0]["metrics"]["model size"]["samples"]


@pytest.mark.slow
@pytest.mark.in_process
def test_without_a_compiler_the_case_is_skipped_and_a_run_of_skips_fails(project, model, worker_in_process):
    project.env["CXX"] = "no-such-compiler"
    project.bench(*TINY, "--set", "compile=true").expect(6, "needs a C++ compiler", "no case ran")
    assert [(run["status"], run["cases"][0]["status"]) for run in project.runs()] == [("failed", "skipped")]


@pytest.mark.slow
@pytest.mark.in_process
def test_a_model_pth_without_a_tokenizer_runs_on_random_tokens(project, model, worker_in_process):
    project.invoke("convert", "--model", "tiny").expect(0)
    for name in ("tokenizer.json", "model.safetensors"):
        (model / name).unlink()
    run = project.bench(*EAGER, "--set", "model=tiny/model.pth", "--json").expect(0).json
    assert any("no tokenizer.json" in warning for warning in run["warnings"])


@pytest.mark.slow
@pytest.mark.in_process
def test_more_tokens_than_the_context_holds_are_refused(project, model, worker_in_process):
    project.bench(*EAGER, "--set", "max_new_tokens=500").expect(2, "context of 128")


@pytest.mark.parametrize(("damage", "message"), [(torch.neg, "differs from eager"), (torch.log, "NaN")])
def test_a_wrong_kernel_is_no_result(damage, message):
    class Wrong:
        def eager_step(self, tokens, positions):
            return tokens, torch.tensor([1.0, -2.0])

        prefill_step = eager_step

        def prefill(self, prompt):
            return prompt

        def decode_step(self, tokens, positions):
            return tokens, damage(torch.tensor([1.0, -2.0]))

    with pytest.raises(Problem, match=message):
        llama._check_against_eager(Wrong(), torch.zeros(1, 1))


@pytest.mark.parametrize(
    ("seconds", "num_samples", "taken", "why"),
    [
        ([9.0, 9.5, 9.1, 9.2, 9.3], None, 2, "time"),
        ([30.0, 31.0, 32.0], None, 2, "time"),
        ([1.0, 1.01, 1.005, 1.0], None, 3, "tight"),
        ([0.3, 0.4, 0.5, 0.3, 0.3, 0.3], None, 5, "count"),
        ([9.0] * 8, 7, 7, "count"),
        ([0.1] * 8, 1, 1, "count"),
    ],
)
def test_sampling_stops_when_more_adds_nothing_unless_a_count_is_given(seconds, num_samples, taken, why):
    params = {"num_samples": num_samples, "max_seconds": 10}
    reasons = [llama._reason_to_stop(seconds[:count], params) for count in range(1, taken + 1)]
    assert reasons == [None] * (taken - 1) + [why]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere a spin is too short to bound")
@pytest.mark.parametrize(
    ("given", "spins"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)]
)
def test_short_spins_yield_to_the_users_own_choice(monkeypatch, given, spins):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    unused = {field.name: None for field in dataclasses.fields(CaseContext)}
    context = CaseContext(**unused | {"interpreter": Interpreter("python", given)})
    assert _with_short_spins(context).interpreter.variables.get("GOMP_SPINCOUNT") == spins


def test_cached_graphs_are_keyed_by_the_cpus_vector_width(monkeypatch):
    tags = []
    for width in ("AVX512", "AVX2"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda width=width: width)
        with torch.compiler.config.patch(cache_key_tag="mine"):
            compiling.require_compiler("cpu")
            tags.append(torch.compiler.config.cache_key_tag)
    assert tags == ["mineAVX512", "mineAVX2"]
