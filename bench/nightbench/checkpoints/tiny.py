"""A tiny Llama with random weights, to try the workloads without a download. It is written without torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from nightbench.checkpoints.config import read_architecture
from nightbench.checkpoints.layout import layout

# The widths are multiples of 128, so that every quantization recipe fits.
_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def save_tiny_llama(folder: Path) -> None:
    """Writes config.json and model.safetensors, as transformers would."""
    config, random = json.dumps(_CONFIG), np.random.default_rng(0)
    parts = (part for parts in layout(read_architecture(config.encode(), "config.json")).values() for part in parts)
    weights = {p.name: random.normal(1.0 if "norm" in p.name else 0.0, 0.05, p.shape).astype("float32") for p in parts}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(config)
    save_file(weights, folder / "model.safetensors")
