"""Tiny random models of each family and layout, saved by transformers itself."""

import json
from dataclasses import dataclass, field

_SIZES = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}


@dataclass(frozen=True)
class Layout:
    family: str = "llama"
    config: dict = field(default_factory=dict)
    rope: dict = field(default_factory=dict)
    old_rope_keys: bool = True
    sharded: bool = False
    pickled: bool = False
    dtype: str = "float32"


def _llama3(factor):
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return scaling | {"rope_theta": 500000.0, "original_max_position_embeddings": 32}


def _longrope(pairs):
    factors = {
        "short_factor": [1 + pair / 4 for pair in range(pairs)],
        "long_factor": [*map(float, range(2, pairs + 2))],
    }
    return {"rope_type": "longrope", "original_max_position_embeddings": 32, **factors}


_PHI3 = {"pad_token_id": 0, "eos_token_id": 2, "original_max_position_embeddings": 32}
LAYOUTS = {
    "llama-2": Layout(config={"num_key_value_heads": 4}, sharded=True, pickled=True, dtype="float16"),
    "llama-3": Layout(rope={"rope_theta": 500000.0}, sharded=True, dtype="bfloat16"),
    "llama-3.1": Layout(rope=_llama3(8.0)),
    "llama-3.2": Layout(config={"tie_word_embeddings": True, "head_dim": 32}, rope=_llama3(32.0), old_rope_keys=False),
    "smollm2": Layout(config={"tie_word_embeddings": True, "rms_norm_eps": 1e-5}, rope={"rope_theta": 100000}),
    "tied-bin": Layout(config={"tie_word_embeddings": True}, pickled=True),
    "biases": Layout(config={"attention_bias": True, "mlp_bias": True}, rope={"rope_type": "linear", "factor": 2.0}),
    "dynamic": Layout(rope={"rope_type": "dynamic", "factor": 2.0}),
    "mistral": Layout("mistral", {"sliding_window": 5, "head_dim": 8}, {"rope_theta": 1e6}),
    "mistral-0.3": Layout("mistral", {"sliding_window": None}, old_rope_keys=False),
    "qwen2": Layout("qwen2", {"tie_word_embeddings": True}, {"rope_theta": 1e6}),
    "qwen2-window": Layout("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen2-yarn": Layout("qwen2", rope={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}),
    "qwen3": Layout("qwen3", {"tie_word_embeddings": True, "head_dim": 32}, {"rope_theta": 1e6}, dtype="bfloat16"),
    "qwen3-window": Layout(
        "qwen3",
        {
            "head_dim": 8,
            "attention_bias": True,
            "use_sliding_window": True,
            "sliding_window": 6,
            "max_window_layers": 1,
        },
        old_rope_keys=False,
    ),
    "phi-3": Layout("phi3", _PHI3 | {"num_key_value_heads": 4, "sliding_window": 7}, sharded=True),
    "phi-3.5": Layout("phi3", _PHI3, _longrope(8)),
    "phi-4-mini": Layout(
        "phi3",
        _PHI3 | {"tie_word_embeddings": True},
        _longrope(6) | {"partial_rotary_factor": 0.75},
        old_rope_keys=False,
    ),
}


def save_model(folder, layout):
    import torch
    import transformers

    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 10000.0} | layout.rope
    config = transformers.AutoConfig.for_model(layout.family, **_SIZES | layout.config, rope_parameters=dict(rope))
    model = transformers.AutoModelForCausalLM.from_config(config)
    # The default weights are so small that attention is uniform, and a wrong RoPE would go unnoticed.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model = model.to(getattr(torch, layout.dtype))
    model.save_pretrained(folder, max_shard_size="50KB" if layout.sharded else "1GB")
    if layout.pickled:
        _pickle_weights(folder)
    if layout.old_rope_keys:
        saved = json.loads((folder / "config.json").read_text())
        del saved["rope_parameters"]
        saved["rope_theta"] = rope.pop("rope_theta")
        saved["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        (folder / "config.json").write_text(json.dumps(saved))
    _save_tokenizer(folder)
    return folder


def _pickle_weights(folder):
    import torch
    from safetensors.torch import load_file

    for shard in folder.glob("*.safetensors"):
        torch.save(load_file(shard), folder / f"pytorch_{shard.stem}.bin")
        shard.unlink()
    if (index := folder / "model.safetensors.index.json").exists():
        text = index.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
        (folder / "pytorch_model.bin.index.json").write_text(text)
        index.unlink()


def _save_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["?", "Hello", ",", "my", "name", "is"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def reference(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def greedy_tokens(model, prompt, count):
    import torch

    tokens = torch.tensor([prompt])
    with torch.no_grad():
        for _ in range(count):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], dim=1)
    return tokens[0, len(prompt) :].tolist()
