"""Reads a model's architecture from config.json, never from its name."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nightbench.base.errors import BadInput, CheckpointFailure
from nightbench.checkpoints.rope import Rope, read_rope
from nightbench.specs.documents import Model, validate

# What transformers assumes where a config is silent.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
    "phi3": {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
}


class _Config(Model):
    model_config = ConfigDict(extra="ignore", protected_namespaces=())

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: NonNegativeInt | None = None
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28
    layer_types: list[str] | None = None

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.hidden_act not in ("silu", "swish"):
            raise ValueError(f"the activation '{self.hidden_act}' is not supported, only silu")
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have one entry per layer")
        return self

    def windows(self) -> list[int | None]:
        layers = range(self.num_hidden_layers)
        if self.model_type in ("mistral", "phi3"):
            return [self.sliding_window or None for _ in layers]
        if self.model_type not in ("qwen2", "qwen3") or not self.use_sliding_window:
            return [None for _ in layers]
        if self.layer_types:
            return [self.sliding_window if kind == "sliding_attention" else None for kind in self.layer_types]
        return [self.sliding_window if layer >= self.max_window_layers else None for layer in layers]


@dataclass(frozen=True)
class Architecture:
    vocab: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    windows: list[int | None]  # one per layer: how far back its attention looks
    rope: Rope
    qk_norm: bool = False  # each head's query and key is normalised


def read_architecture(content: bytes, where: str) -> Architecture:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointFailure(f"{where} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise CheckpointFailure(f"{where} is not a model's config: expected a JSON object")
    family = document.get("model_type")
    if not isinstance(family, str) or family not in _FAMILY_DEFAULTS:
        raise CheckpointFailure(
            f"{where}: the model type {family!r} is not supported. Use a model of type {', '.join(_FAMILY_DEFAULTS)}"
        )
    if document.get("quantization_config"):
        raise CheckpointFailure(
            f"{where}: pre-quantized checkpoints are not supported. Use the original model with `--set quantization=`"
        )
    try:
        return _architecture(_FAMILY_DEFAULTS[family] | document, where)
    except BadInput as error:
        raise CheckpointFailure(str(error)) from error


def _architecture(document: Mapping[str, Any], where: str) -> Architecture:
    config = validate(_Config, document, where)
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    if head_dim % 2 or not head_dim:
        raise BadInput(f"{where}: the head size is {head_dim}, and rotary embeddings need an even one")
    attention_bias = config.attention_bias and config.model_type in ("llama", "qwen3")
    return Architecture(
        vocab=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        qkv_bias=config.model_type == "qwen2" or attention_bias,
        out_bias=attention_bias,
        mlp_bias=config.model_type == "llama" and config.mlp_bias,
        windows=config.windows(),
        rope=read_rope(document, head_dim, where),
        qk_norm=config.model_type == "qwen3",
    )
