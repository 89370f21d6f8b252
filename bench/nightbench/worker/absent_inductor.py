"""Lets torch.compile generate and run its code for a GPU that is not there."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

# These time kernels, keep what a timing chose, or load a kernel without Triton.
_OFF = (
    *("shape_padding", "benchmark_epilogue_fusion", "benchmark_fusion", "coordinate_descent_tuning"),
    *("fx_graph_cache", "autotune_local_cache", "use_static_cuda_launcher", "use_static_triton_launcher"),
    *("joint_graph_constant_folding", "size_asserts", "alignment_asserts"),
)


def pretend_in_inductor(on_launch: Callable[[Any], None]) -> None:
    """Once it is first used, as it is slow to import and may not fit this Triton. `on_launch` gets its autotuner."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    usual, prepare = wrapper.__call__, functools.cache(lambda: _prepare(on_launch))

    def compile_graph(self: Any, graph: Any, inputs: list[Any], **options: Any) -> Any:
        prepare()
        self.config = {key: value for key, value in self.config.items() if key not in (*_OFF, "triton.cudagraphs")}
        tracing: Any = torch._guards.TracingContext.get().fake_mode  # torch 2.10 passes our own fake tensors on
        are_ours = [getattr(each, "fake_mode", tracing) is not tracing for each in inputs]
        return usual(self, graph, [tracing.from_tensor(x) if own else x for x, own in zip(inputs, are_ours)], **options)

    wrapper.__call__ = compile_graph


def _prepare(on_launch: Callable[[Any], None]) -> None:
    config: Any = import_module("torch._inductor.config")
    for name in filter(functools.partial(hasattr, config), _OFF):
        setattr(config, name, False)
    config.compile_threads, config.triton.cudagraphs = 1, False
    import_module("torch._functorch.config").enable_autograd_cache = False  # type: ignore[attr-defined]
    guards: Any = torch._C._dynamo.guards
    guards._empty_strided_cuda = lambda size, strides, dtype: torch.empty_strided(
        size, strides, dtype=dtype, device="cuda"
    )
    guards._reinterpret_tensor = lambda x, size, strides, offset=0: x.as_strided(
        size, strides, x.storage_offset() + offset
    )
    guards.copy_if_misaligned = lambda x: x
    tuner = import_module("torch._inductor.runtime.triton_heuristics").CachingAutotuner
    tuner.precompile, tuner.run = lambda *_, **__: None, lambda self, *_, **__: on_launch(self)
    selection = import_module("torch._inductor.select_algorithm")
    usual = selection.AlgorithmSelectorCache.__call__

    def first_of_triton(self: Any, name: str, choices: list[Any], *arguments: Any, **options: Any) -> Any:
        """Of the ways to do a product. Choosing the fastest would take a card."""
        of_triton = [choice for choice in choices if isinstance(choice, selection.TritonTemplateCaller)]
        return usual(self, name, (of_triton or choices)[:1], *arguments, **options)

    selection.AlgorithmSelectorCache.__call__ = first_of_triton
