"""How the interpreter, torch and inductor's code were built, and which packages a call runs."""

from __future__ import annotations

import platform
import re
import sys
import sysconfig
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import torch

from .compiling import graphs
from .environment import canonical_name
from .places import PACKAGE

_LIBRARY = re.compile(r"(Math Kernel Library|MKL-DNN|CuDNN|CUDA Runtime|OpenMP) (?:Version )?v?([\d.]+)")
_OF_SPEED = re.compile(
    r"--(?:enable|with|disable)-(?:optimizations|lto|shared|pydebug|gil|bolt|\S*jit|tail-call-interp)"
)


def libraries() -> dict[str, str]:
    return {"torch": str(torch.__version__), **dict(_LIBRARY.findall(torch.__config__.show()))}


def describe(device: str) -> dict[str, str]:
    flags = sorted(set(_OF_SPEED.findall(sysconfig.get_config_var("CONFIG_ARGS") or "")))
    python = f"{platform.python_version()} from {platform.python_compiler().strip()}"
    facts = {"interpreter": f"{python} with {' '.join(flags) or 'no optimizations'}"}
    if compiler := re.search(r"- (GCC|clang|MSVC) ([\d.]+)", torch.__config__.show()):
        facts["torch's compiler"] = " ".join(compiler.groups())
    chooser = sys.modules.get("torch._inductor.cpu_vec_isa") or sys.modules.get("torch._inductor.codecache")
    # Unless inductor has chosen already, asking would run the compiler.
    if device == "cpu" and chooser and chooser.valid_vec_isa_list.cache_info().currsize:
        facts["inductor's vector instructions"] = str(chooser.pick_vec_isa()).lower().replace("invalid_vec_isa", "none")
        if builder := sys.modules.get("torch._inductor.cpp_builder"):
            said = builder.get_compiler_version_info(builder.get_cpp_compiler())
            facts["inductor's compiler"] = " ".join(re.findall(r"(?:gcc|clang) version [\d.]+", said)[:1])
    return facts


def packages_of(functions: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The distributions that have these functions, by the keys of a call's functions."""
    modules = {re.split(r"[/.]", key)[0] for key, function in functions.items() if function["origin"] == PACKAGE}
    modules -= {"torchgen", "functorch"}
    plain = {module for module in modules if any(metadata.distributions(name=module))}
    # Few modules have another name than their distribution, and finding those takes long.
    owners: dict[str, list[str]] = getattr(metadata, "packages_distributions", dict)() if modules - plain else {}
    names = {*plain, *(name for module in modules - plain for name in owners.get(module, [module]))}
    if graphs():  # what was compiled no longer runs as Python
        names |= {name for name in list(sys.modules) if re.fullmatch(r"[A-Za-z]\w*", name)}
        names -= set(getattr(sys, "stdlib_module_names", ()))
    return sorted(map(canonical_name, names))
