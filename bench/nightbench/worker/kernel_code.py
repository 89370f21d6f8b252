"""What the compiler has made of a Triton kernel, read from its cubin and its IR with the tools in Triton's wheel."""

from __future__ import annotations

import functools
import linecache
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from importlib import import_module
from typing import Any

from .allocations import all_objects
from .places import GENERATED, origin_of
from .protocol import Problem

_INSTRUCTION = re.compile(r'(?m)^\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+ )?(\w+)|^\s*//## File "(.*?)", line (\d+)')
_OPERATION = re.compile(r"(?m)^\s+(?:%.*? = )?\"?((?:tt\w*|nvws|scf|math)\.\w+)")
_BUFFER = re.compile(r"ttg\.local_alloc.*!ttg\.memdesc<(\w+).* loc\((#loc\d*)\)$", re.MULTILINE)
_PLACES = re.compile(r"(?m)^#loc.*\n| loc\((?:[^()]|\([^()]*\))*\)")
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion")
_MOST_LINES, _MOST_IN_EVIDENCE = 40, 4


def _tool(name: str, cubin: bytes, *flags: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        path = getattr(import_module("triton").knobs.nvidia, name).path
        finished = subprocess.run([path, *flags, file.name], capture_output=True, text=True, check=False)
    if finished.returncode:
        raise Problem(f"Triton's {name} cannot read the kernel: {finished.stderr.strip()}")
    return finished.stdout


@functools.cache
def resources(name: str, cubin: bytes) -> tuple[int, int]:
    """A thread's registers, and its bytes of local memory. Triton's `n_spills` is a quarter of those."""
    listing = _tool("cuobjdump", cubin, "--dump-resource-usage")
    if not (found := re.search(rf"Function {re.escape(name)}:\s+REG:(\d+) STACK:(\d+) \S+ LOCAL:(\d+)", listing)):
        raise Problem(f"cuobjdump gives no registers for {name}: {listing[-300:]}")
    return int(found[1]), int(found[2]) + int(found[3])


def _machine_code(cubin: bytes) -> tuple[Counter[str], Counter[tuple[str, int]]]:
    """Its instructions by their kind, and by the user's line that they come from. NOPs only pad it."""
    kinds, lines, line, is_placed = Counter[str](), Counter[tuple[str, int]](), ("", 0), False
    for kind, file, number in _INSTRUCTION.findall(
        _tool("nvdisasm", cubin, "--print-code", "--print-line-info-inline")
    ):
        if kind:
            kinds[kind] += kind != "NOP"
            lines[line] += kind != "NOP"
            is_placed = False
        elif not is_placed:  # the innermost of the inlined functions comes first
            line, is_placed = (file, int(number)), not _is_tritons(file)
    if not kinds:
        raise Problem("nvdisasm lists no instruction of the kernel")
    return +kinds, lines


def _is_tritons(file: str) -> bool:
    return "/triton/language/" in file or file.endswith("/triton_helpers.py")


def _file_name(path: str) -> str:
    return "generated code" if origin_of(path)[0] == GENERATED else os.path.basename(path)


def _place(reference: str, ir: str) -> str:
    """Of a location in the IR, which may name others: an inlined function's, and then its caller's."""
    definition = re.search(rf"(?m)^{reference} = loc\((.*)\)$", ir)
    if found := definition and re.match(r'"(.*)":(\d+):\d+', definition[1]):
        return "" if _is_tritons(found[1]) else f"{_file_name(found[1])}:{found[2]}"
    return (
        next(filter(None, (_place(other, ir) for other in re.findall(r"#loc\d*", definition[1]))), "")
        if definition
        else ""
    )


def arguments_of(kernel: Any) -> dict[str, str]:
    """Each one's type or constant value, and the compiler's options."""
    signature, constants = getattr(kernel.src, "signature", {}), getattr(kernel.src, "constants", {})
    found = {str(name): str(kind) for name, kind in signature.items()}
    for place, value in constants.items():
        if isinstance(place, tuple) and len(place) == 1:
            value = getattr(value, "value", value)
            text = getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value))
            found[kernel.src.fn.arg_names[place[0]]] = text[:80]
    return found | {key: str(value) for key in _OPTIONS if (value := getattr(kernel.metadata, key, None)) is not None}


def describe(kernel: Any, name: str) -> tuple[dict[str, Any], str]:
    """A `CompiledKernel`'s part of the evidence, and its IR without the numbers that any change moves."""
    cubin, ir = kernel.asm["cubin"], kernel.asm.get("ttgir", "")
    (registers, spills), (kinds, lines) = resources(kernel.name, cubin), _machine_code(cubin)
    facts = {"registers": registers, "spills": spills, "shared memory": kernel.metadata.shared}
    assembler = re.search(rb"Cuda compilation tools, release [\d.]+, V([\d.]+)", cubin)
    description = {
        "name": name,
        "facts": facts | {"instructions": sum(kinds.values())},
        "instructions": kinds,
        "lines": [
            {"file": _file_name(file), "line": line, "source": linecache.getline(file, line).strip()[:100]}
            | {"amount": count}
            for (file, line), count in lines.most_common(_MOST_LINES)
            if file and line
        ],
        "operations": Counter(_OPERATION.findall(ir)),
        "buffers": [(kind, _place(reference, ir)) for kind, reference in _BUFFER.findall(ir)],
        "arguments": arguments_of(kernel),
        "source": getattr(getattr(kernel.src, "fn", None), "src", ""),
        "assembler": assembler[1].decode() if assembler else "",
    }
    return description, re.sub(r"%[\w#]+", "%", _PLACES.sub("", ir))


def with_compiled(profiled: list[dict[str, Any]]) -> dict[str, Any]:
    """Adds to the kernels of a profile what is known of the costliest that Triton has loaded onto the card.

    An autotuner loads many under one name. The profile's registers and shared memory tell which has won.
    """
    if not (profiled and (compiler := sys.modules.get("triton.compiler.compiler"))):
        return {}
    loaded = [each for each in all_objects() if type(each) is compiler.CompiledKernel and hasattr(each, "asm")]
    kernels, code = list(profiled), list[tuple[str, str]]()
    for place, row in enumerate(profiled):
        named = {each.hash: each for each in loaded if each.name == row["name"] and "cubin" in each.asm}
        wanted = row["facts"]["registers"], row["facts"]["shared memory"]
        fitting = [k for k in named.values() if (resources(k.name, k.asm["cubin"])[0], k.metadata.shared) == wanted]
        if len(fitting) == 1 and len(code) < _MOST_IN_EVIDENCE:
            kernels[place], ir = describe(fitting[0], row["name"])
            code.append((row["name"], ir))
    return {"kernels": kernels, "kernel_code": code}
