"""Our conversion and decoder against transformers, in float32."""

import dataclasses
import json
import sys

import pytest
import torch

from nightbench.base.errors import CheckpointFailure
from nightbench.checkpoints.config import read_architecture
from nightbench.checkpoints.tiny import save_tiny_llama
from nightbench.worker.decoder import Dimensions, load_decoder
from nightbench.worker.llama import CompileOptions, Generator, sample
from support.fitted import params_on
from support.in_process_worker import forget_compiled_code
from support.models import LAYOUTS, greedy_tokens, reference, save_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = ["--set", "dtype=float32", "--set", "temperature=0", "--set", "num_samples=1", "--set", "max_new_tokens=16"]


def our_decoder(folder, batch, length):
    architecture = read_architecture((folder / "config.json").read_bytes(), "config.json")
    decoder = load_decoder(
        str(folder / "model.pth"), Dimensions(**dataclasses.asdict(architecture)), "cpu", torch.float32
    )
    decoder.allocate_cache(batch, length)
    return decoder


@torch.no_grad()
def largest_logit_error(folder, expected_model, vocab):
    """Over a prefill of 12 tokens and 36 single steps, for a batch of two."""
    tokens = torch.randint(vocab, (2, 48), generator=torch.Generator().manual_seed(1))
    decoder = our_decoder(folder, 2, 48)
    ours = [decoder(tokens[:, :12], torch.arange(12))]
    ours += [decoder(tokens[:, at : at + 1], torch.tensor([at])) for at in range(12, 48)]
    return (torch.stack(ours, dim=1) - expected_model(tokens).logits[:, 11:]).abs().max().item()


@pytest.fixture
def converted(layout, project, probe_in_process):
    folder = save_model(project.root / "model", LAYOUTS[layout])
    project.invoke("convert", "--model", folder, "--python", sys.executable).expect(0, "converted")
    return folder


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_and_greedy_tokens_match(converted):
    expected = reference(converted)
    assert largest_logit_error(converted, expected, 97) < 1e-3
    generator, prompt = Generator(our_decoder(converted, 1, 32), 0, 1), [5, 9, 2, 77]
    with torch.no_grad():
        ours = generator.decode(generator.prefill(torch.tensor([prompt])), 4, 19)
    assert ours[0].tolist() == greedy_tokens(expected, prompt, 20)


def assert_compiled_tokens_match(folder):
    forget_compiled_code()
    generator, prompt = Generator(our_decoder(folder, 1, 32), 0, 1), [5, 9, 2, 77]
    options = CompileOptions.of(params_on("cpu", "llama"), "cpu")
    assert (options.scope, options.reductions) == ("block", True)
    generator.compile(options, decode=True, prefill=False)
    with torch.no_grad():
        ours = generator.decode(generator.prefill(torch.tensor([prompt])), 4, 19)
    forget_compiled_code()
    assert ours[0].tolist() == greedy_tokens(reference(folder), prompt, 20)


@pytest.mark.slow
@pytest.mark.in_process
# The other layouts differ from these only in their tables of angles and their masks, which are inputs of the graph.
@pytest.mark.parametrize("layout", ["llama-2", "biases"])
def test_traced_greedy_tokens_match(converted, without_inductor):
    assert_compiled_tokens_match(converted)


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.usefixtures("shared_headers")
@pytest.mark.parametrize("layout", ["qwen3-window"])  # it has all that SmolLM2 lacks: biases, windows, q_norm, k_norm
def test_compiled_greedy_tokens_match(converted):
    assert_compiled_tokens_match(converted)


@pytest.mark.slow
@pytest.mark.usefixtures("shared_headers")
@pytest.mark.thorough
def test_the_real_smollm2_matches_eager_and_compiled(project):
    from tokenizers import Tokenizer

    project.env["NIGHTBENCH_EVIDENCE"] = "false"  # the tiny models' tests take profiles
    run = project.bench(*GREEDY, "--json").expect(0).json
    folder = project.cache / "checkpoints" / SMOLLM2
    expected = reference(folder)
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("Hello, my name is").ids
    assert [case["params"]["compile"] for case in run["cases"]] == [False, True]
    assert [case["details"]["first_tokens"] for case in run["cases"]] == [greedy_tokens(expected, prompt, 16)] * 2
    assert largest_logit_error(folder, expected, 49152) < 1e-3


def test_phi3s_first_name_for_longrope_and_a_short_list_of_factors():
    layout = LAYOUTS["phi-3.5"]
    sizes = {
        "vocab_size": 9,
        "hidden_size": 64,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    factors = {key: layout.rope[key] for key in ("short_factor", "long_factor")}

    def rope(**table):
        config = sizes | {"model_type": "phi3", "max_position_embeddings": 131072, "rope_scaling": factors | table}
        return read_architecture(json.dumps(config).encode(), "config.json").rope

    assert rope(type="su") == rope(type="yarn") == rope(type="longrope")
    assert (rope(type="su").short_context, rope(type="su").amplitude) == (4096, pytest.approx((17 / 12) ** 0.5))
    with pytest.raises(CheckpointFailure, match="'long_factor' of 8 numbers"):
        rope(type="longrope", long_factor=[1.0])


@pytest.mark.slow
@pytest.mark.in_process
def test_the_tiny_llama_is_one_that_transformers_loads(project):
    save_tiny_llama(folder := project.root / "tiny")
    project.invoke("convert", "--model", folder).expect(0, "converted")
    assert largest_logit_error(folder, reference(folder), 512) < 1e-3


def test_sampling_follows_the_softmax_of_the_top_k():
    torch.manual_seed(0)
    logits = torch.tensor([0.0, 2.0, 1.0, -1.0]).repeat(20_000, 1)
    shares = sample(logits, 0.8, 3).flatten().bincount(minlength=4) / 20_000
    assert shares[3] == 0
    assert torch.allclose(shares[:3], (logits[0, :3] / 0.8).softmax(0), atol=0.01)
