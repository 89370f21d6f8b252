"""gpt-fast's model.pth in terms of Hugging Face's tensors: the whole mapping, in one table."""

from collections.abc import Iterator
from dataclasses import dataclass

from nightbench.checkpoints.config import Architecture

EMBEDDINGS, OUTPUT, HF_OUTPUT = "tok_embeddings.weight", "output.weight", "lm_head.weight"


@dataclass(frozen=True)
class Part:
    """A source tensor. Several are stacked row-wise."""

    name: str
    shape: tuple[int, ...]
    # Hugging Face rotates row j of a head with row j + d/2; gpt-fast rotates neighbours.
    interleave_heads_of: int | None = None


def layout(arch: Architecture) -> dict[str, list[Part]]:
    tensors = {EMBEDDINGS: [Part("model.embed_tokens.weight", (arch.vocab, arch.width))]}
    for layer in range(len(arch.windows)):
        tensors |= dict(_layer(arch, f"layers.{layer}"))
    tensors["norm.weight"] = [Part("model.norm.weight", (arch.width,))]
    tensors[OUTPUT] = [Part(HF_OUTPUT, (arch.vocab, arch.width))]
    return tensors


def _layer(arch: Architecture, layer: str) -> Iterator[tuple[str, list[Part]]]:
    q_rows, kv_rows, head = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim, arch.head_dim
    qkv = [("self_attn.q_proj", q_rows, head), ("self_attn.k_proj", kv_rows, head)]
    linears: list[tuple[str, int, bool, list[tuple[str, int, int | None]]]] = [
        ("attention.wqkv", arch.width, arch.qkv_bias, [*qkv, ("self_attn.v_proj", kv_rows, None)]),
        ("attention.wo", q_rows, arch.out_bias, [("self_attn.o_proj", arch.width, None)]),
        ("feed_forward.w1", arch.width, arch.mlp_bias, [("mlp.gate_proj", arch.mlp_width, None)]),
        ("feed_forward.w3", arch.width, arch.mlp_bias, [("mlp.up_proj", arch.mlp_width, None)]),
        ("feed_forward.w2", arch.mlp_width, arch.mlp_bias, [("mlp.down_proj", arch.width, None)]),
    ]
    for name, columns, has_bias, sources in linears:
        for kind, rest in (("weight", (columns,)), ("bias", ()))[: 1 + has_bias]:
            parts = [Part(f"model.{layer}.{source}.{kind}", (rows, *rest), by) for source, rows, by in sources]
            yield f"{layer}.{name}.{kind}", parts
    for name, source in (("attention_norm", "input_layernorm"), ("ffn_norm", "post_attention_layernorm")):
        yield f"{layer}.{name}.weight", [Part(f"model.{layer}.{source}.weight", (arch.width,))]
