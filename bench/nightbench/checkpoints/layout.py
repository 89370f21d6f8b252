"""gpt-fast's model.pth in terms of Hugging Face's tensors: the whole mapping, in one table."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nightbench.checkpoints.config import Architecture

EMBEDDINGS, OUTPUT, HF_OUTPUT = "tok_embeddings.weight", "output.weight", "lm_head.weight"
FUSED_QKV = "model.layers.0.self_attn.qkv_proj.weight"


@dataclass(frozen=True)
class Part:
    """Rows of a source tensor. Several parts are stacked row-wise."""

    name: str
    shape: tuple[int, ...]  # of the whole source
    rows: range
    is_rotated: bool = False  # its rows are heads that RoPE turns


def _whole(name: str, *shape: int, is_rotated: bool = False) -> Part:
    return Part(name, shape, range(shape[0]), is_rotated)


def head_order(arch: Architecture) -> list[int]:
    """Hugging Face rotates row j of a head with row j + d/2; gpt-fast rotates neighbours. Later rows do not turn."""
    pairs = len(arch.rope.frequencies)
    return [*(row for pair in range(pairs) for row in (pair, pair + pairs)), *range(2 * pairs, arch.head_dim)]


def layout(arch: Architecture, fused: bool = False) -> dict[str, list[Part]]:
    """A `fused` source, such as Phi-3, has one tensor for q, k and v, and one for gate and up."""
    tensors = {EMBEDDINGS: [_whole("model.embed_tokens.weight", arch.vocab, arch.width)]}
    for layer in (f"layers.{number}" for number in range(len(arch.windows))):
        tensors |= dict(_linears(arch, layer, fused)) | dict(_norms(arch, layer))
    tensors["norm.weight"] = [_whole("model.norm.weight", arch.width)]
    tensors[OUTPUT] = [_whole(HF_OUTPUT, arch.vocab, arch.width)]
    return tensors


def _linears(arch: Architecture, layer: str, fused: bool) -> Iterator[tuple[str, list[Part]]]:
    q_rows, kv_rows = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    qkv = _sources("self_attn", {"q": q_rows, "k": kv_rows, "v": kv_rows}, "qkv" if fused else None)
    gate, up = _sources("mlp", {"gate": arch.mlp_width, "up": arch.mlp_width}, "gate_up" if fused else None)
    for name, columns, has_bias, sources in (
        ("attention.wqkv", arch.width, arch.qkv_bias, qkv),
        ("attention.wo", q_rows, arch.out_bias, _sources("self_attn", {"o": arch.width})),
        ("feed_forward.w1", arch.width, arch.mlp_bias, [gate]),
        ("feed_forward.w3", arch.width, arch.mlp_bias, [up]),
        ("feed_forward.w2", arch.mlp_width, arch.mlp_bias, _sources("mlp", {"down": arch.width})),
    ):
        for kind, rest in (("weight", (columns,)), ("bias", ()))[: 1 + has_bias]:
            parts = [replace(p, name=f"model.{layer}.{p.name}.{kind}", shape=(*p.shape, *rest)) for p in sources]
            yield f"{layer}.{name}.{kind}", parts


def _sources(module: str, rows: dict[str, int], fused_as: str | None = None) -> list[Part]:
    """Of these projections of a module, without the layer's name and the columns."""
    parts, first = [], 0
    for name, count in rows.items():
        shape = (sum(rows.values()) if fused_as else count,)
        parts.append(Part(f"{module}.{fused_as or name}_proj", shape, range(first, first + count), name in ("q", "k")))
        first += count if fused_as else 0
    return parts


def _norms(arch: Architecture, layer: str) -> Iterator[tuple[str, list[Part]]]:
    for name, source in (("attention_norm", "input_layernorm"), ("ffn_norm", "post_attention_layernorm")):
        yield f"{layer}.{name}.weight", [_whole(f"model.{layer}.{source}.weight", arch.width)]
    for name in ("q_norm", "k_norm") if arch.qk_norm else ():
        gains = _whole(f"model.{layer}.self_attn.{name}.weight", arch.head_dim, is_rotated=True)
        yield f"{layer}.attention.{name}.weight", [gains]
