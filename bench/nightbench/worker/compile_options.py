"""How the decoder is compiled: the `llama` workload's parameters, with `auto` decided."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from .compiling import usual_options
from .protocol import Skip

_INDUCTOR = {"cpp_wrapper": ["cpp_wrapper"], "autotune": ["max_autotune", "coordinate_descent_tuning"]}


@dataclass(frozen=True)
class CompileOptions:
    device: str
    scope: str = "model"
    reductions: bool = False
    freezing: bool = False
    inductor: dict[str, bool] = field(default_factory=dict)
    attention_as_reduction: bool = False  # even without `reductions`

    @classmethod
    def of(cls, params: dict[str, Any], device: str) -> CompileOptions:
        # Before torch 2.5, a graph belonged to one module, and could not serve another layer.
        is_recent = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 5)
        # A CPU's decoding waits for memory: larger graphs, the C++ wrapper and huge pages gain nothing there, and
        # freezing and autotuning are slower than the fused sum on large products.
        tuned = device == "cpu" and is_recent and not params["freezing"]
        scope = params["compile_scope"] if params["compile_scope"] != "auto" else "block" if tuned else "model"
        matvec = params["matvec"] == "reduction" or (params["matvec"] == "auto" and tuned and params["batch_size"] == 1)
        if not is_recent and (scope == "block" or matvec):
            raise Skip("compile_scope=block and matvec=reduction need torch 2.5 or later")
        inductor = {option: True for name, options in _INDUCTOR.items() if params[name] for option in options}
        if params["matvec"] != "linear":
            inductor.update(usual_options(device))
        # CUDA's attention kernels give one token as few blocks as there are key heads, and leave most SMs idle.
        attention = matvec or (params["matvec"] == "auto" and device == "cuda" and is_recent)
        return cls(device, scope, matvec, params["freezing"], inductor, attention)

    @property
    def cuda_graphs(self) -> bool:
        """Whether decoding asks for them. One block's graph could not keep every layer's weights at one address."""
        return self.device == "cuda" and self.scope == "model"

    def compiler(self, cuda_graphs: bool) -> Any:
        if self.freezing:
            from torch._inductor import config

            config.freezing = True  # dynamo reads it too, before the options below apply
        options: Any = {**self.inductor, **({"triton.cudagraphs": True} if cuda_graphs else {})}
        return functools.partial(torch.compile, fullgraph=True, dynamic=False, options=options or None)
