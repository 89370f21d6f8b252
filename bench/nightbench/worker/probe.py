"""Job: say which torch is imported, and prove that it computes on the device."""

from __future__ import annotations

from typing import Any

import torch

from .protocol import Problem


def run(device: str) -> dict[str, Any]:
    """`cuda-if-built` is for a machine with a GPU: a CUDA build that cannot use it must fail, not fall back."""
    built_for_gpu = torch.version.cuda or torch.version.hip
    if device == "auto":
        has_xpu = hasattr(torch, "xpu") and torch.xpu.is_available()
        device = "cuda" if torch.cuda.is_available() else "xpu" if has_xpu else "cpu"
    elif device == "cuda-if-built":
        device = "cuda" if built_for_gpu else "cpu"
    if device == "cuda" and not built_for_gpu:
        raise Problem(f"torch {torch.__version__} was built without CUDA")
    # is_available() is also true on a card for which the build has no kernels.
    ones = torch.ones(8, 8, device=device)
    if (total := (ones @ ones).sum().item()) != 8**3:
        raise Problem(f"a matrix product on {device} gave {total} instead of {8**3}")
    return {
        "version": str(torch.__version__),
        "git_version": torch.version.git_version,
        "cuda": torch.version.cuda,
        "file": torch.__file__,
        "device": device,
        "device_name": None if device == "cpu" else getattr(torch, device).get_device_name(),
        "capability": list(torch.cuda.get_device_capability()) if device == "cuda" else None,
        "threads": torch.get_num_threads(),
    }
