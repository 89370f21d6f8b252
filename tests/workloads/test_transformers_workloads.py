"""`llm-perf` and `dynamo`, on real transformers."""

import json
import shutil
import socket

import huggingface_hub
import pytest

from nightbench.base.errors import CheckpointFailure
from nightbench.checkpoints.hub import most_downloaded

SMALL = ["--suite=llm-perf", "--set=prompt_length=8", "--set=max_new_tokens=4", "--set=max_seconds=0.1", "--json"]
ONE = [*SMALL, "--set=attention=sdpa", "--set=subset=unquantized", "--set=dtype=float32"]


@pytest.fixture
def hub_in_process(project, hub, worker_in_process, monkeypatch):
    """huggingface_hub has read its variables by now, so what follows from them is set here."""
    home = project.env["HF_HOME"]
    settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": f"{home}/hub", "HF_TOKEN_PATH": f"{home}/token"}
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(hub.url).model_info)


def test_the_leaderboards_matrix_follows_its_variables_and_set_wins(project, hub):
    hub.most_downloaded = ["acme/tiny", "acme/other"]
    project.env |= {"SUBSET": "unquantized", "MACHINE": "1xT4", "BENCHMARK_TOP_N": "2"}
    cases = project.bench(*SMALL, "--plan").expect(0).json["plan"]["cases"]
    assert len(cases) == 2 * (3 * 3 - 1)
    assert all("machine=1xT4" in case and "float32-flash" not in case for case in cases)
    cases = project.bench(*SMALL, "--plan", "--set=subset=awq", "--set=model=a/b").expect(0).json["plan"]["cases"]
    assert [case.startswith("llm-perf/a/b-4bit-awq-") for case in cases] == [True] * 12
    project.env["SUBSET"] = "torchoa"
    project.bench(*SMALL).expect(2, "SUBSET cannot be", "Did you mean 'torchao'?")


def test_a_hub_that_never_answers_ends_the_listing(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{silent.getsockname()[1]}", token=False)
        monkeypatch.setattr(huggingface_hub, "list_models", api.list_models)
        monkeypatch.setattr("nightbench.checkpoints.hub._TIMEOUT_SECONDS", 0.1)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        with pytest.raises(CheckpointFailure, match="timed out"):
            most_downloaded(1)


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.usefixtures("hub_in_process")
def test_config_alone_is_fetched_and_a_finished_case_is_measured_again_for_a_newer_model(project, hub):
    def on_a_fresh_runner(*models):
        shutil.rmtree(project.env["CHECKPOINT_PATH"], ignore_errors=True)
        return project.bench(*ONE, f"--set=model={json.dumps(models)}", "--set=batch_size=2", "--skip-finished")

    result = on_a_fresh_runner("acme/gone", "acme/tiny").expect(6, "not found")  # a missing model costs its own cases
    case = result.json["cases"][1]
    assert (case["status"], case["details"]["checkpoint"]["revision"]) == ("ok", hub.commit)
    assert not hub.fetched("safetensors")
    first = {name: metric["samples"][0] for name, metric in case["metrics"].items()}
    assert first["decode throughput"] == pytest.approx(2 * 3 / first["decode latency"] * 1e3)
    assert first["prefill throughput"] == pytest.approx(2 / first["prefill latency"] * 1e3)
    assert 0 < first["per-token latency"] < first["decode latency"]
    assert not any("energy" in name for name in first)
    assert on_a_fresh_runner("acme/tiny").expect(0).json["cases"][0]["status"] == "skipped"
    hub.push("b" * 40, "v1")
    assert on_a_fresh_runner("acme/tiny").expect(0).json["cases"][0]["details"]["checkpoint"]["revision"] == "b" * 40


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.usefixtures("hub_in_process")
def test_real_weights_with_torchao_and_what_needs_a_gpu_is_skipped(project, hub):
    flags = [
        "--set=model=acme/tiny",
        "--set=random_weights=false",
        '--set=subset=["torchao", "gptq"]',
        "--set=attention=eager",
    ]
    cases = project.bench(*SMALL, *flags).expect(0).json["cases"]
    assert [case["status"] for case in cases] == ["skipped", "ok", "skipped", "skipped"]
    assert (cases[1]["details"]["quantized_layers"], cases[1]["details"]["linear_layers"]) == (14, 15)
    assert len(hub.fetched("safetensors")) == 1


@pytest.mark.slow
@pytest.mark.in_process
def test_a_model_too_large_is_skipped_before_it_is_built(project, model, worker_in_process):
    config = json.loads((model / "config.json").read_text()) | {"hidden_size": 1 << 20, "intermediate_size": 1 << 20}
    shutil.rmtree(model)
    project.write("huge/config.json", json.dumps(config))
    project.bench(*ONE, "--set=model=huge").expect(6, "skipped: the model is too large")


@pytest.mark.slow
@pytest.mark.in_process
def test_with_python_a_missing_package_is_named(project, probe_in_process):
    project.bench(*SMALL, "--set=subset=bnb", "--set=model=a/b").expect(3, "bitsandbytes", "Install it there")


@pytest.mark.slow
@pytest.mark.usefixtures("shared_headers")
@pytest.mark.in_process
def test_dynamo_training_checks_gradients_and_reports_speedup_and_breaks(project, worker_in_process, monkeypatch):
    from nightbench.worker import dynamo

    name, settings = dynamo._MODELS["distilgpt2"]
    monkeypatch.setitem(dynamo._MODELS, "distilgpt2", (name, settings | {"vocab_size": 96, "n_embd": 48}))
    sets = ["model=distilgpt2", "layers=1", "batch_size=1", "sequence_length=4", "mode=training", "max_seconds=0.1"]
    run = project.bench("--suite=dynamo", *(f"--set={text}" for text in sets), "--json").expect(0).json
    samples = {name: metric["samples"] for name, metric in run["cases"][0]["metrics"].items()}
    assert samples["speedup"] == pytest.approx(
        [a / b for a, b in zip(samples["eager time"], samples["compiled time"], strict=True)]
    )
    assert samples["accuracy"][0] > 60
    assert (samples["graph breaks"], run["cases"][0]["details"]["graphs"]) == ([0], 1)
    assert min(samples["speedup"]) <= run["speedups"]["dynamo"]["geometric_mean"] <= max(samples["speedup"])
