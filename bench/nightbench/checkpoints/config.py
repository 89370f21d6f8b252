"""Reads a model's architecture from config.json, never from its name.

Every RoPE layout is reduced to a list of frequencies, so that the decoder knows only one.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nightbench.base.errors import BadInput, CheckpointFailure
from nightbench.specs.documents import Model, validate


@dataclass(frozen=True)
class Rope:
    frequencies: list[float]  # one for each pair of a head's rows that turns
    amplitude: float
    longest_context: int
    # LongRoPE has other frequencies for a sequence longer than `short_context`.
    long_frequencies: list[float] | None = None
    short_context: int | None = None


class _RopeSettings(Model):
    model_config = ConfigDict(extra="ignore")

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"] = "default"
    rope_theta: float = Field(default=10000.0, gt=1)
    factor: PositiveFloat | None = None
    max_position_embeddings: PositiveInt
    original_max_position_embeddings: PositiveInt | None = None
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
    short_factor: list[PositiveFloat] = []
    long_factor: list[PositiveFloat] = []
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    @property
    def trained_context(self) -> int:
        return self.original_max_position_embeddings or self.max_position_embeddings


def _read_rope(config: Mapping[str, object], head_dim: int, where: str) -> Rope:
    settings = _read_settings(config, where)
    turning = int(head_dim * settings.partial_rotary_factor)
    if turning % 2 or not turning:
        raise ValueError(f"RoPE would turn {turning} of a head's {head_dim} rows, and needs an even number")
    plain = [settings.rope_theta ** (-2 * pair / turning) for pair in range(turning // 2)]
    context = settings.max_position_embeddings
    # Dynamic scaling begins beyond the trained context, where we do not go.
    if settings.rope_type in ("default", "dynamic"):
        return Rope(plain, 1.0, context)
    if settings.rope_type == "yarn":
        return _yarn(plain, settings)
    if settings.rope_type == "longrope":
        return _longrope(plain, settings)
    if not settings.factor:
        raise ValueError(f"{settings.rope_type} RoPE needs a 'factor'")
    if settings.rope_type == "linear":
        return Rope([frequency / settings.factor for frequency in plain], 1.0, int(context * settings.factor))
    low, high = settings.low_freq_factor, settings.high_freq_factor
    if not (low and high and low <= high):
        raise ValueError("llama3 RoPE needs a 'low_freq_factor' and a 'high_freq_factor' no smaller")
    turns = [settings.trained_context * frequency / math.tau for frequency in plain]
    return Rope(_slowed(plain, [1 - _ramp(count, low, high) for count in turns], settings.factor), 1.0, context)


def _read_settings(config: Mapping[str, object], where: str) -> _RopeSettings:
    table = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(table, dict):
        raise ValueError(f"the RoPE settings should be a JSON object, not {table!r}")
    shared = {key: config.get(key) for key in ("rope_theta", "max_position_embeddings", "partial_rotary_factor")}
    trained = {"original_max_position_embeddings": config.get("original_max_position_embeddings")}
    sources = (shared, {"rope_type": table.get("type")}, table, trained)
    given = {key: value for source in sources for key, value in source.items() if value is not None}
    is_phi3 = config.get("model_type") == "phi3"
    if is_phi3 and given.get("rope_type") in ("su", "yarn"):  # its first releases' names
        given["rope_type"] = "longrope"
    settings = validate(_RopeSettings, given, where)
    if settings.partial_rotary_factor != 1 and not is_phi3:
        raise ValueError("partial rotary embeddings are not supported")
    return settings


def _ramp(value: float, low: float, high: float) -> float:
    return min(1.0, max(0.0, (value - low) / ((high - low) or 1e-3)))


def _slowed(frequencies: list[float], shares: list[float], factor: float) -> list[float]:
    """A share of 1 divides a frequency by `factor`, and 0 leaves it."""
    return [f * (1 - share + share / factor) for f, share in zip(frequencies, shares, strict=True)]


def _longrope(plain: list[float], settings: _RopeSettings) -> Rope:
    if not len(settings.short_factor) == len(settings.long_factor) == len(plain):
        raise ValueError(f"longrope needs a 'short_factor' and a 'long_factor' of {len(plain)} numbers each")
    short, long = (
        [frequency / factor for frequency, factor in zip(plain, factors, strict=True)]
        for factors in (settings.short_factor, settings.long_factor)
    )
    context, trained = settings.max_position_embeddings, settings.trained_context
    stretch = max(settings.factor or context / trained, 1)
    amplitude = settings.attention_factor or math.sqrt(1 + math.log(stretch, max(trained, 2)))
    return Rope(short, amplitude, context, long, trained)


def _yarn(plain: list[float], settings: _RopeSettings) -> Rope:
    factor = settings.factor or settings.max_position_embeddings / settings.trained_context

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(settings.trained_context / (times * math.tau), settings.rope_theta)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(settings.beta_fast), pair_that_turns(settings.beta_slow)
    if settings.truncate:
        first, last = math.floor(first), math.ceil(last)
    shares = [_ramp(pair, max(first, 0), min(last, 2 * len(plain) - 1)) for pair in range(len(plain))]
    amplitude = magnitude(1)
    if settings.mscale and settings.mscale_all_dim:
        amplitude = magnitude(settings.mscale) / magnitude(settings.mscale_all_dim)
    context = max(settings.max_position_embeddings, int(settings.trained_context * factor))
    return Rope(_slowed(plain, shares, factor), settings.attention_factor or amplitude, context)


# What transformers assumes where a config is silent.
_FAMILY_DEFAULTS: dict[str, dict[str, float]] = {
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
        return _architecture(json.loads(content), where)
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise CheckpointFailure(f"{where} is not valid JSON: {error}") from error
    except BadInput as error:
        raise CheckpointFailure(str(error)) from error
    except ValueError as error:
        raise CheckpointFailure(f"{where}: {error}") from error


def _architecture(document: object, where: str) -> Architecture:
    if not isinstance(document, dict):
        raise ValueError("a model's config is a JSON object")
    if (family := str(document.get("model_type"))) not in _FAMILY_DEFAULTS:
        raise ValueError(f"the model type {family!r} is not supported. Use one of {', '.join(_FAMILY_DEFAULTS)}")
    if document.get("quantization_config"):
        raise ValueError("pre-quantized checkpoints are not supported. Use the original, with `--set quantization=`")
    document = _FAMILY_DEFAULTS[family] | document
    config = validate(_Config, document, where)
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    if head_dim % 2 or not head_dim:
        raise ValueError(f"the head size is {head_dim}, and rotary embeddings need an even one")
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
        rope=_read_rope(document, head_dim, where),
        qk_norm=config.model_type == "qwen3",
    )
