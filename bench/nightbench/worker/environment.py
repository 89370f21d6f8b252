"""Job: list the interpreter's packages, without importing any."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import os
import platform
import re
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import Any

from .protocol import Problem


def inventory(with_modules: bool = False) -> dict[str, Any]:
    """`with_modules` adds the top-level modules in which each distribution has files."""
    packages: dict[str, str] = {}
    origins: dict[str, Any] = {}
    modules: dict[str, list[str]] = {}
    for distribution in metadata.distributions():
        fields = distribution.metadata
        name = re.sub(r"[-_.]+", "-", fields["Name"] if fields and "Name" in fields else "").lower()
        if not name or name in packages:
            continue
        packages[name] = fields["Version"]
        if origin := distribution.read_text("direct_url.json"):
            origins[name] = json.loads(origin)
        if with_modules:
            modules[name] = _top_level_modules(distribution)
    return {
        "python": platform.python_version(),
        "prefix": sys.prefix,
        "site_packages": sysconfig.get_path("purelib"),
        "packages": dict(sorted(packages.items())),
        "origins": origins,
        "modules": modules,
    }


def _top_level_modules(distribution: metadata.Distribution) -> list[str]:
    paths = (line.split(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines())
    tops = {path.split("/")[0].removesuffix(".py") for path in paths if path.endswith(".py")}
    return sorted(top for top in tops if top.isidentifier())


def probe(device: str) -> dict[str, Any]:
    """`cuda-if-built` is for a machine with a GPU: a CUDA build that cannot use it must fail, not fall back."""
    import torch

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


def prove_swap(modules: list[str], device: str | None) -> dict[str, Any]:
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


MODULES = ("torch._inductor.config", "torch._dynamo.config")
# These differ between folders or machines, and say nothing about the code that is generated.
_INCIDENTAL = re.compile(r"(_dir|_dir_root|_path|_file|_file_name|compile_threads)$|(^|\.)_")


def configs() -> dict[str, Any]:
    for name in MODULES:
        with suppress(ImportError):
            importlib.import_module(name)
    return compiler_config()


def compiler_config() -> dict[str, Any]:
    """By full name, those that are plain values."""
    found = {}
    for module in (name for name in MODULES if name in sys.modules):
        config = sys.modules[module]
        for key in list(getattr(config, "_config", None) or _attributes(config)):
            with suppress(Exception):  # a value may be computed when it is read
                value = functools.reduce(getattr, key.split("."), config)
                if not _INCIDENTAL.search(key) and len(text := json.dumps(value, allow_nan=False)) < 200:
                    found[f"{module}.{key}"] = json.loads(text)
    return found


def _attributes(holder: Any) -> Iterator[str]:
    """Of a config that is an ordinary module, with classes as its sections."""
    for key, value in vars(holder).items():
        if not key.startswith("_"):
            is_section = isinstance(value, type) and value.__module__ in MODULES
            yield from (f"{key}.{inner}" for inner in _attributes(value)) if is_section else [key]


def system_report() -> str:
    from torch.utils import collect_env

    module: Any = collect_env
    try:
        return str(module.get_pretty_env_info())
    except (AttributeError, RuntimeError):  # some versions cannot do without pip, which uv does not install
        module.get_pip_packages = lambda *_, **__: ("pip3", "")
        return str(module.get_pretty_env_info())


_WIDTH, _PRODUCTS_AT_ONCE = 2048, 20
_RAMP_SECONDS = 0.5  # for the clock to leave its idle state


def gpu_load(seconds: float) -> dict[str, Any]:
    import torch

    matrix = torch.randn(_WIDTH, _WIDTH, dtype=torch.float16, device="cuda")

    def multiply_for(duration: float) -> list[float]:
        start = time.time()
        while time.time() - start < duration:
            for _ in range(_PRODUCTS_AT_ONCE):
                torch.mm(matrix, matrix)
            torch.cuda.synchronize()
        return [start, time.time()]

    torch.mm(matrix, matrix)  # loads cuBLAS
    multiply_for(_RAMP_SECONDS)
    return {"timed": [multiply_for(seconds)], "pid": os.getpid()}
