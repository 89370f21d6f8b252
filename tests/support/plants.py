"""A `function` suite of real torch code. Each case gets its own kind of slowdown where PLANTED is set."""

import importlib
import os
import time

# By case: the kind of its true cause, and a word of that cause's sentence.
CAUSES = {
    "added_copy": ("operator", "aten::copy_"),
    "wider_dtype": ("operator", "float64"),
    "larger_shape": ("operator", "shapes"),
    "strided_input": ("operator", "non-contiguous"),
    "unfused_norm": ("operator", "in place of aten::native_layer_norm"),
    "math_attention": ("kernel", "from the flash kernel to math"),
    "fewer_threads": ("setting", "threads"),
    "python_overhead": ("python", "validate()"),
    "sleep": ("python", "wait_for_data()"),
    "lost_fusion": ("kernel", "generated code"),
    "graph_break": ("graph-break", "plants.py:"),
    "recompiles": ("recompile", "scaled"),
}


def write_suite(project, plants=tuple(CAUSES), max_seconds=0.3):
    """Returns the flags that choose it."""
    with open(__file__) as source:
        project.write("suites/plants.py", source.read())
    keys = {"params": {"max_seconds": max_seconds}, "matrix": {"plant": list(plants)}}
    project.write("suites/plants.toml", {"workload": "function", "entry": "plants.py:make", **keys})
    return ["--suite", "plants"]


def is_true_cause(case):
    kind, word = CAUSES[case["case"].removeprefix("plant=")]
    return bool(case["causes"]) and case["causes"][0]["kind"] == kind and word in case["causes"][0]["text"]


def make(params, device):
    import torch

    torch.set_num_threads(1)
    return globals()[params["plant"]](torch, bool(os.environ.get("PLANTED")))


def _layer(torch, rows=256, dtype=None):
    x, w = torch.randn(rows, 256, dtype=dtype), torch.randn(256, 256, dtype=dtype)
    return lambda: (x @ w).relu()


def added_copy(torch, planted):
    layer = _layer(torch)

    def run():
        y = layer()
        for _ in range(8 * planted):
            y = y.t().contiguous()
        return y

    return run


def wider_dtype(torch, planted):
    return _layer(torch, dtype=torch.float64 if planted else torch.float32)


def larger_shape(torch, planted):
    return _layer(torch, rows=448 if planted else 256)


def strided_input(torch, planted):
    x, y = torch.randn(2, 512, 512)
    y = y.t() if planted else y
    return lambda: (x + y).sum()


def unfused_norm(torch, planted):
    x = torch.randn(256, 512)

    def by_hand():
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt()

    return by_hand if planted else lambda: torch.nn.functional.layer_norm(x, (512,))


def math_attention(torch, planted):
    q, k, v = torch.randn(3, 1, 4, 512, 32)
    torch.backends.cuda.enable_flash_sdp(not planted)
    return lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v)


def fewer_threads(torch, planted):
    torch.set_num_threads(1 if planted else 2)
    return _layer(torch, rows=4096)


def validate(count):
    return {str(number): number for number in range(count)}


def python_overhead(torch, planted):
    layer = _layer(torch)
    return lambda: (validate(3000 if planted else 10), layer())


def wait_for_data(seconds):
    if seconds:
        time.sleep(seconds)


def sleep(torch, planted):
    layer = _layer(torch)
    return lambda: (wait_for_data(0.0003 * planted), layer())


def lost_fusion(torch, planted):
    x = torch.randn(512, 512)

    def chain(x):
        for step in range(6):
            x = (x * 1.5 + step).abs()
            if planted:
                x = torch.ops._inductor_test.realize(x)
        return x

    importlib.import_module("torch._inductor.test_operators")

    compiled = torch.compile(chain, options={"max_fusion_size": 1} if planted else None)
    return lambda: compiled(x)


def graph_break(torch, planted):
    x = torch.randn(512, 512)

    @torch.compile
    def chain(x):
        y = (x * 2).abs()
        if planted:
            torch._dynamo.graph_break()
        return y * 3 + 1

    return lambda: chain(x)


def recompiles(torch, planted):
    x = torch.randn(512, 512)
    torch._dynamo.config.cache_size_limit = 2

    @torch.compile
    def scaled(x, tag):
        return ((x * 2 + len(tag)).abs() * 3 + 1).abs() - x

    return lambda: scaled(x, f"{time.monotonic():15.6f}" if planted else "always the same")
