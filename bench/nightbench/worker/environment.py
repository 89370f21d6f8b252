"""The short jobs that tell the host about an environment. Each imports torch itself, as `inventory` must not."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import platform
import re
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module, metadata
from typing import Any

from .protocol import Problem

_CONFIGS = ("torch._inductor.config", "torch._dynamo.config")
# These settings differ between folders or machines, and say nothing about the code that is generated.
_INCIDENTAL = re.compile(r"(_dir|_dir_root|_path|_file|_file_name|compile_threads)$|(^|\.)_")


def release_of(version: str) -> tuple[int, ...]:
    """Its major and minor number."""
    return tuple(map(int, version.split(".")[:2]))


def inventory(with_modules: bool = False) -> dict[str, Any]:
    """The interpreter's packages. `with_modules` adds the top-level modules in which each has files."""
    packages, origins, modules = {}, {}, {}
    for distribution in metadata.distributions():
        fields = distribution.metadata
        name = canonical_name(fields["Name"] if fields and "Name" in fields else "")
        if not name or name in packages:
            continue
        packages[name] = fields["Version"]
        if origin := distribution.read_text("direct_url.json"):
            origins[name] = json.loads(origin)
        if with_modules:
            modules[name] = _modules_of(distribution)
    return {
        "python": platform.python_version(),
        "prefix": sys.prefix,
        "site_packages": sysconfig.get_path("purelib"),
        "packages": dict(sorted(packages.items())),
        "origins": origins,
        "modules": modules,
        "search_path": os.environ.get("PYTHONPATH", ""),
    }


def canonical_name(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def _modules_of(distribution: metadata.Distribution) -> list[str]:
    tops = re.findall(r"(?m)^(\w+)(?:/[^,\n]*)?\.py(?:,|$)", distribution.read_text("RECORD") or "")
    return sorted(filter(str.isidentifier, set(tops)))


def installed(package: str) -> dict[str, Any]:
    """The file of each of its top-level modules, and whether it has compiled code. An editable one lists no files."""
    modules, record = [re.sub(r"^pytorch.(triton).*", r"\1", package).replace("-", "_")], ""
    with suppress(metadata.PackageNotFoundError):
        distribution = metadata.distribution(package)
        modules += _modules_of(distribution) or (distribution.read_text("top_level.txt") or "").split()
        record = distribution.read_text("RECORD") or ""
    places = {name: path for name, path in locate(modules).items() if not name.startswith("__")}
    folders = [os.path.dirname(path) for path in places.values() if path.endswith("__init__.py")]
    names = (name for folder in folders for _, _, names in os.walk(folder) for name in names)
    return {"places": places, "is_compiled": ".so," in record or any(name.endswith(".so") for name in names)}


def locate(modules: list[str]) -> dict[str, str]:
    """The file from which each top-level module would be imported, if it is none of Python's own."""
    specs = filter(None, map(importlib.util.find_spec, filter(str.isidentifier, modules)))
    places = {spec.name: str(spec.origin) for spec in specs if spec.has_location}
    standard = sysconfig.get_path("stdlib")
    return {name: path for name, path in places.items() if "-packages" in path or not path.startswith(standard)}


def probe(device: str) -> dict[str, Any]:
    """Says which torch is imported, and proves that it computes on the device."""
    import torch

    built_for_gpu = torch.version.cuda or torch.version.hip
    if device == "auto":
        usable = (name for name in ("cuda", "xpu") if hasattr(torch, name) and getattr(torch, name).is_available())
        device = next(usable, "cpu")
    elif device == "cuda-if-built":  # on a machine with a GPU, a CUDA build that cannot use it must not fall back
        device = "cuda" if built_for_gpu else "cpu"
    if device == "cuda" and not built_for_gpu:
        raise Problem(f"torch {torch.__version__} was built without CUDA")
    # is_available() is also true on a card for which the build has no kernels.
    ones = torch.ones(8, 8, device=device)
    if (total := (ones @ ones).sum().item()) != 8**3:
        raise Problem(f"a matrix product on {device} gave {total} instead of {8**3}")
    gpu: Any = None if device == "cpu" else getattr(torch, device)
    return {
        "version": str(torch.__version__),
        "git_version": torch.version.git_version,
        "cuda": torch.version.cuda,
        "file": torch.__file__,
        "device": device,
        "device_name": gpu and gpu.get_device_name(),
        "device_id": gpu and _if_known(lambda: gpu.get_device_properties(0).uuid),
        "capability": list(torch.cuda.get_device_capability()) if device == "cuda" else None,
        "threads": torch.get_num_threads(),
        # The instructions that torch's kernels use. One CPU name comes with and without AVX-512.
        "cpu_capability": _if_known(lambda: torch.backends.cpu.get_cpu_capability()),
    }


def _if_known(read: Callable[[], object]) -> str | None:
    """Old versions of torch lack it."""
    with suppress(AttributeError):
        return str(read())
    return None


def prove_swap(modules: list[str], device: str | None) -> dict[str, Any]:
    """The version and the file of each swapped module. A swapped Triton must also work with inductor."""
    found = {name: import_module(name) for name in modules}
    if "triton" in modules and device == "cuda":
        import torch

        x = torch.arange(64.0, device=device)
        if not torch.allclose(torch.compile(lambda x: x.sin() + 1, fullgraph=True)(x), x.sin() + 1, atol=1e-3):
            raise Problem("a compiled sin(x) + 1 gives wrong values")
    elif "triton" in modules and device and importlib.util.find_spec("torch._inductor"):
        import_module("torch._inductor.compile_fx")  # no kernel can run here, but this import reaches into Triton
    return {name: [str(getattr(m, "__version__", "")), getattr(m, "__file__", None)] for name, m in found.items()}


def configs() -> dict[str, Any]:
    """The defaults of inductor's and dynamo's config."""
    for name in _CONFIGS:
        with suppress(ImportError):
            import_module(name)
    return compiler_config()


def compiler_config() -> dict[str, Any]:
    """The plain values of those configs that are imported, by full name."""
    found = {}
    for config in filter(None, map(sys.modules.get, _CONFIGS)):
        for key in list(getattr(config, "_config", None) or _attributes(config)):
            with suppress(Exception):  # a value may be computed when it is read
                value = functools.reduce(getattr, key.split("."), config)
                if not _INCIDENTAL.search(key) and len(text := json.dumps(value, allow_nan=False)) < 200:
                    found[f"{config.__name__}.{key}"] = json.loads(text)
    return found


def _attributes(holder: Any) -> Iterator[str]:
    """The keys of a config that is an ordinary module, with classes as its sections."""
    for key, value in vars(holder).items():
        if isinstance(value, type) and value.__module__ in _CONFIGS:
            yield from (f"{key}.{inner}" for inner in _attributes(value))
        else:
            yield key


def system_report() -> str:
    """The description of the system that PyTorch's issue tracker asks for."""
    collect_env: Any = import_module("torch.utils.collect_env")
    with suppress(AttributeError, RuntimeError):  # some versions cannot do without pip, which uv does not install
        return str(collect_env.get_pretty_env_info())
    collect_env.get_pip_packages = lambda *_, **__: ("pip3", "")
    return str(collect_env.get_pretty_env_info())


def gpu_load(seconds: float) -> dict[str, Any]:
    """Keeps the GPU busy with matrix products, so that the host can see what the driver reports under load."""
    import torch

    matrix = torch.randn(2048, 2048, dtype=torch.float16, device="cuda")
    torch.mm(matrix, matrix)  # loads cuBLAS
    start = time.time() + 0.5  # by then the clock has left its idle state
    while time.time() < start + seconds:
        for _ in range(20):
            torch.mm(matrix, matrix)
        torch.cuda.synchronize()
    return {"timed": [[start, time.time()]], "pid": os.getpid()}
