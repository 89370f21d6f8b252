"""gpt-fast's model.pth in terms of Hugging Face's tensors: the whole mapping, in one table."""

from typing import NamedTuple

from nightbench.checkpoints.config import Architecture

EMBEDDINGS, OUTPUT, HF_OUTPUT = "tok_embeddings.weight", "output.weight", "lm_head.weight"


class Part(NamedTuple):
    """A tensor of Hugging Face's. Several parts are stacked row-wise."""

    name: str
    shape: tuple[int, ...]

    @property
    def is_rotated(self) -> bool:
        """Whether its rows are heads that RoPE turns."""
        return self.name.split(".")[-2] in ("q_proj", "k_proj", "q_norm", "k_norm")


def head_order(arch: Architecture) -> list[int]:
    """Hugging Face rotates row j of a head with row j + d/2; gpt-fast rotates neighbours. Later rows do not turn."""
    pairs = len(arch.rope.frequencies)
    return [*(row for pair in range(pairs) for row in (pair, pair + pairs)), *range(2 * pairs, arch.head_dim)]


def fusions(arch: Architecture) -> dict[str, dict[str, int]]:
    """The projections that Phi-3 stores as one tensor, with the rows of each."""
    q_rows, kv_rows = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    return {
        "self_attn.qkv_proj": {"self_attn.q_proj": q_rows, "self_attn.k_proj": kv_rows, "self_attn.v_proj": kv_rows},
        "mlp.gate_up_proj": {"mlp.gate_proj": arch.mlp_width, "mlp.up_proj": arch.mlp_width},
    }


def layout(arch: Architecture) -> dict[str, list[Part]]:
    # A layer's modules: gpt-fast's name, the sources with their rows, the columns, and whether there is a bias.
    modules: list[tuple[str, dict[str, int], tuple[int, ...], bool]] = [
        ("attention.wqkv", fusions(arch)["self_attn.qkv_proj"], (arch.width,), arch.qkv_bias),
        ("attention.wo", {"self_attn.o_proj": arch.width}, (arch.heads * arch.head_dim,), arch.out_bias),
        ("feed_forward.w1", {"mlp.gate_proj": arch.mlp_width}, (arch.width,), arch.mlp_bias),
        ("feed_forward.w3", {"mlp.up_proj": arch.mlp_width}, (arch.width,), arch.mlp_bias),
        ("feed_forward.w2", {"mlp.down_proj": arch.width}, (arch.mlp_width,), arch.mlp_bias),
        ("attention_norm", {"input_layernorm": arch.width}, (), False),
        ("ffn_norm", {"post_attention_layernorm": arch.width}, (), False),
    ]
    if arch.qk_norm:
        modules += [(f"attention.{x}_norm", {f"self_attn.{x}_norm": arch.head_dim}, (), False) for x in "qk"]
    tensors = {EMBEDDINGS: [Part("model.embed_tokens.weight", (arch.vocab, arch.width))]}
    for layer in (f"layers.{number}" for number in range(len(arch.windows))):
        for name, sources, columns, has_bias in modules:
            parts = {f"model.{layer}.{source}": rows for source, rows in sources.items()}
            tensors[f"{layer}.{name}.weight"] = [Part(f"{p}.weight", (rows, *columns)) for p, rows in parts.items()]
            if has_bias:
                tensors[f"{layer}.{name}.bias"] = [Part(f"{p}.bias", (rows,)) for p, rows in parts.items()]
    tensors["norm.weight"] = [Part("model.norm.weight", (arch.width,))]
    return tensors | {OUTPUT: [Part(HF_OUTPUT, (arch.vocab, arch.width))]}
