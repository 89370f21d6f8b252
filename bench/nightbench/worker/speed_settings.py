"""The settings and libraries of this process that bear on speed."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from . import configs

_VARIABLE = re.compile(
    r"(G?OMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|MALLOC|ATEN|CUBLAS|CUDNN|NCCL)_\w+|PYTORCH_\w*ALLOC_CONF"
    r"|LD_PRELOAD|CUDA_LAUNCH_BLOCKING|NVIDIA_TF32_OVERRIDE|THP_MEM_ALLOC_ENABLE|TORCH(DYNAMO|_COMPILE)_DISABLE"
)
_FOLDER = re.compile(r"[^:\s]*/")  # each build of an environment lies in another
_LIBRARY = re.compile(r"(Math Kernel Library|MKL-DNN|CuDNN|CUDA Runtime|OpenMP) (?:Version )?v?([\d.]+)")

Readers = dict[str, Callable[[], Any]]


def describe(device: str) -> dict[str, Any]:
    variables = {name: _FOLDER.sub("", value)[:200] for name, value in os.environ.items() if _VARIABLE.fullmatch(name)}
    attention = ("flash", "mem_efficient", "math", "cudnn")
    return {
        "settings": _read(_everywhere() | (_on_gpu() if device == "cuda" else _on_cpu())),
        "variables": variables,
        "attention": [name for name in attention if getattr(torch.backends.cuda, f"{name}_sdp_enabled", bool)()],
        "libraries": {"torch": str(torch.__version__), **dict(_LIBRARY.findall(torch.__config__.show()))},
        "config": configs.current(),
    }


def _read(readers: Readers) -> dict[str, Any]:
    found = {}
    for name, reader in readers.items():
        with suppress(AttributeError, RuntimeError):  # this version of torch lacks it
            found[name] = reader()
    return found


def _everywhere() -> Readers:
    return {
        "threads": torch.get_num_threads,
        "float32_matmul_precision": torch.get_float32_matmul_precision,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
        "anomaly_detection": torch.is_anomaly_enabled,
    }


def _on_cpu() -> Readers:
    backends: Any = torch.backends
    return {
        "usable_cores": lambda: len(os.sched_getaffinity(0)),
        "cpu_capability": lambda: backends.cpu.get_cpu_capability(),
        "mkldnn.enabled": lambda: backends.mkldnn.enabled,
        "mkldnn.matmul.fp32_precision": lambda: backends.mkldnn.matmul.fp32_precision,
        "flush_denormal": lambda: float("1e-320") * 1.0 == 0,
    }


def _on_gpu() -> Readers:
    cuda: Any = torch.backends.cuda
    cudnn: Any = torch.backends.cudnn
    return {
        "cuda.matmul.allow_tf32": lambda: cuda.matmul.allow_tf32,
        "cuda.matmul.fp32_precision": lambda: cuda.matmul.fp32_precision,
        "cuda.preferred_blas_library": lambda: str(cuda.preferred_blas_library()),
        "cudnn.enabled": lambda: cudnn.enabled,
        "cudnn.benchmark": lambda: cudnn.benchmark,
        "cudnn.deterministic": lambda: cudnn.deterministic,
        "cudnn.allow_tf32": lambda: cudnn.allow_tf32,
    }
