"""Job: say where the swapped modules are imported from, and that a swapped Triton compiles on a GPU."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

from .protocol import Problem


def run(modules: list[str], device: str | None) -> dict[str, Any]:
    imported = {name: importlib.import_module(name) for name in modules}
    if device and "triton" in modules:
        _compile_with_triton(device)
    return {
        name: [str(getattr(module, "__version__", "")), getattr(module, "__file__", None)]
        for name, module in imported.items()
    }


def _compile_with_triton(device: str) -> None:
    import torch

    if device != "cuda":
        # No kernel can run here, but inductor reaches into Triton as it is imported.
        if importlib.util.find_spec("torch._inductor"):
            importlib.import_module("torch._inductor.compile_fx")
        return

    def tiny(x: torch.Tensor) -> torch.Tensor:
        return x.sin() + 1

    x = torch.arange(64.0, device=device)
    if not torch.allclose(torch.compile(tiny, fullgraph=True)(x), tiny(x), atol=1e-3):
        raise Problem("a compiled sin(x) + 1 gives wrong values")
