"""The kernels of the `kernels` suite. A change here moves its numbers, so it needs another name for its case."""

import torch
import triton
import triton.language as tl


@triton.jit
def matmul(a, b, out, rows, columns, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    row = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    column = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    inner = tl.arange(0, K)
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, depth, K):
        left = tl.load(a + row * depth + start + inner[None, :], row < rows, 0.0)
        right = tl.load(b + (start + inner[:, None]) * columns + column, column < columns, 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(out + row * columns + column, total, (row < rows) & (column < columns))


tuned_matmul = triton.autotune(
    [
        triton.Config({"M": 64, "N": 64, "K": 32}, num_warps=4, num_stages=4),
        triton.Config({"M": 128, "N": 128, "K": 64}, num_warps=4, num_stages=3),
        triton.Config({"M": 128, "N": 256, "K": 64}, num_warps=8, num_stages=3),
    ],
    key=["rows", "columns", "depth"],
)(matmul)


@triton.jit
def attention(q, k, v, out, length, scale, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """Causal, with a running softmax. `length` is a multiple of both blocks."""
    head = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    queries = tl.load(q + head + query[:, None] * WIDTH)
    largest = tl.full((QUERIES,), float("-inf"), tl.float32)
    weight = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * QUERIES, KEYS):
        key = start + tl.arange(0, KEYS)
        scores = tl.dot(queries, tl.trans(tl.load(k + head + key[:, None] * WIDTH))) * scale
        scores = tl.where(query[:, None] >= key[None, :], scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        fading, shares = tl.exp(largest - new_largest), tl.exp(scores - new_largest[:, None])
        values = tl.load(v + head + key[:, None] * WIDTH)
        total = tl.dot(shares.to(values.dtype), values, total * fading[:, None])
        largest, weight = new_largest, weight * fading + tl.sum(shares, 1)
    tl.store(out + head + query[:, None] * WIDTH, total / weight[:, None])


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    place = tl.program_id(0) * width + column
    row = tl.load(x + place, column < width, float("-inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + place, powers / tl.sum(powers, 0), column < width)


@triton.jit
def rms_norm(x, weight, out, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    place = tl.program_id(0) * width + column
    row = tl.load(x + place, column < width, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row, 0) / width + 1e-6)
    tl.store(out + place, row * scale * tl.load(weight + column, column < width), column < width)


def gated_norm(x, gate, weight):
    return torch.nn.functional.layer_norm(x * torch.nn.functional.silu(gate), weight.shape, weight)


def setup(params, device):
    size, dtype = 4096, torch.float32 if params["kernel"] == "matmul-tf32x3" else torch.float16
    a, b, c, out = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(4))

    def tiles(config):
        return size // config["M"], size // config["N"]

    return {
        "matmul": lambda: tuned_matmul[tiles](a, b, out, size, size, size, PRECISION=None),
        "matmul-tf32x3": lambda: matmul[tiles](a, b, out, size, size, size, M=16, N=16, K=16, PRECISION="tf32x3"),
        "attention": lambda: attention[size // 128, 32](a, b, c, out, size, 128**-0.5, 128, 128, 64, num_warps=8),
        "softmax": lambda: softmax[(size,)](a, out, size, size, num_warps=8),
        "norm": lambda: rms_norm[(size,)](a, b[0], out, size, size, num_warps=8),
        "inductor": lambda: torch.compile(gated_norm)(a, b, c[0]),
    }[params["kernel"]]
