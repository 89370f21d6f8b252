"""What the compiler has made of a Triton kernel, read from its cubin and its IR with the tools in Triton's wheel."""

from __future__ import annotations

import functools
import hashlib
import io
import linecache
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from importlib import import_module
from types import ModuleType
from typing import Any

from .protocol import Problem, all_objects

_INSTRUCTION = re.compile(r'(?m)^\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+ )?(\w+)|^\s*//## File "(.*?)", line (\d+)')
_OPERATION = re.compile(r"(?m)^\s+(?:%.*? = )?\"?((?:tt\w*|nvws|scf|math)\.\w+)")
_BUFFER = re.compile(r"ttg\.local_alloc.*!ttg\.memdesc<(\w+).* loc\((#loc\d*)\)$", re.MULTILINE)
_PLACES = re.compile(r"(?m)^#loc.*\n| loc\((?:[^()]|\([^()]*\))*\)")
_NUMBERS = re.compile(r"(?<=%)[\w#]+|(?:(?<=#shared)|(?<=#blocked)|(?<=#linear)|(?<=#mma))\d+")
_GENERATED = re.compile(r"c[a-z2-7]{51}\.py")  # inductor names a file by its digest
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion")
_MOST_LINES, _MOST_IN_EVIDENCE = 40, 8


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
    """A thread's registers, and its bytes of local memory."""
    listing = _tool("cuobjdump", cubin, "--dump-resource-usage")
    if not (found := re.search(rf"Function {re.escape(name)}:\s+REG:(\d+) STACK:(\d+) \S+ LOCAL:(\d+)", listing)):
        raise Problem(f"cuobjdump gives no registers for {name}: {listing[-300:]}")
    return int(found[1]), int(found[2]) + int(found[3])


def _spills(kernel: Any) -> int:
    """The bytes that ptxas says it stores. Local memory also holds arrays, as that of a cosine, so it is no measure."""
    if not resources(kernel.name, kernel.asm["cubin"])[1]:
        return 0
    knobs, target = import_module("triton").knobs.nvidia, kernel.metadata.target
    backend, log = import_module("triton.compiler.compiler").make_backend(target), io.StringIO()
    with knobs.scope(), redirect_stdout(log):
        knobs.dump_ptxas_log = True
        backend.make_cubin(kernel.asm["ptx"], {}, kernel.metadata, target.arch)
    if not (stores := re.findall(r"(\d+) bytes spill stores", log.getvalue())):
        raise Problem(f"ptxas says nothing of the spills of {kernel.name}")
    return sum(map(int, stores))


def _machine_code(cubin: bytes) -> tuple[Counter[str], Counter[tuple[str, int]]]:
    """Its instructions by their kind, and by the user's line that they come from. NOPs only pad it."""
    kinds, lines, line, is_placed = Counter[str](), Counter[tuple[str, int]](), ("", 0), False
    listing = _tool("nvdisasm", cubin, "--print-code", "--print-line-info-inline")
    for kind, file, number in _INSTRUCTION.findall(listing):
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
    return "generated code" if _GENERATED.fullmatch(name := os.path.basename(path)) else name


@functools.cache
def _as_imported(path: str) -> str:
    """This process's own copy of a file. A kernel from Triton's cache names that of whichever checkout built it."""
    files = (str(vars(module).get("__file__")) for module in list(sys.modules.values()) if type(module) is ModuleType)
    namesakes = [file for file in files if os.path.basename(file) == os.path.basename(path)]
    return max(namesakes, key=lambda file: len(os.path.commonprefix([file[::-1], path[::-1]])), default="")  # noqa: RUF071


def _place(reference: str, ir: str) -> str:
    """Of a location in the IR, which may name others: an inlined function's, and then its caller's."""
    if not (definition := re.search(rf"(?m)^{reference} = loc\((.*)\)$", ir)):
        return ""
    if found := re.match(r'"(.*)":(\d+):\d+', definition[1]):
        return "" if _is_tritons(found[1]) else f"{_file_name(found[1])}:{found[2]}"
    return next(filter(None, (_place(other, ir) for other in re.findall(r"#loc\d*", definition[1]))), "")


def as_text(constant: object) -> str:
    """The same in every process, as it may be part of an entry's name."""
    value = getattr(constant, "value", constant)
    return (getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value)))[:80]


def arguments_of(kernel: Any) -> dict[str, str]:
    """Each one's type or constant value, and the compiler's options."""
    signature, constants = getattr(kernel.src, "signature", {}), getattr(kernel.src, "constants", {})
    found, aligned = {}, {place[0] for place, facts in getattr(kernel.src, "attrs", {}).items() if facts}
    for place, (name, kind) in enumerate(signature.items()):
        is_unaligned = place not in aligned and re.match(r"\*|[iu](32|64)", str(kind))  # no multiple of 16
        found[str(name)] = f"{kind}:unaligned" if is_unaligned else str(kind)
    for place, value in constants.items():
        if isinstance(place, tuple) and len(place) == 1:
            found[kernel.src.fn.arg_names[place[0]]] = as_text(value)
    return found | {key: str(value) for key in _OPTIONS if (value := getattr(kernel.metadata, key, None)) is not None}


def describe_all(kernels: dict[str, Any]) -> dict[str, Any]:
    """The evidence of Triton's `CompiledKernel`s. Their IR is kept without the numbers that any change moves."""
    with ThreadPoolExecutor(8) as pool:  # the disassembler takes half a second to start
        listings = list(pool.map(_machine_code, [kernel.asm["cubin"] for kernel in kernels.values()]))
    code = {name: _PLACES.sub("", kernel.asm.get("ttgir", "")) for name, kernel in kernels.items()}
    return {
        "kernels": [_describe(name, kernels[name], code[name], *listing) for name, listing in zip(kernels, listings)],
        "kernel_code": [(name, _NUMBERS.sub("", ir)) for name, ir in code.items()],
    }


def _describe(
    name: str, kernel: Any, ir_without_places: str, kinds: Counter[str], lines: Counter[tuple[str, int]]
) -> dict[str, Any]:
    cubin, ir = kernel.asm["cubin"], kernel.asm.get("ttgir", "")
    registers, shared = resources(kernel.name, cubin)[0], kernel.metadata.shared
    facts = {"registers": registers, "spills": _spills(kernel), "shared memory": shared}
    assembler = re.search(rb"Cuda compilation tools, release [\d.]+, V([\d.]+)", cubin)
    return {
        "name": name,
        "facts": facts | {"instructions": sum(kinds.values())},
        "instructions": kinds,
        "lines": [
            {
                "file": _file_name(file),
                "line": line,
                "source": linecache.getline(_as_imported(file), line).strip()[:100],
                "amount": count,
            }
            for (file, line), count in lines.most_common(_MOST_LINES)
            if file and line
        ],
        "operations": Counter(_OPERATION.findall(ir)),
        "buffers": [(kind, _place(reference, ir)) for kind, reference in _BUFFER.findall(ir)],
        "ir_digest": hashlib.sha256(re.sub(r"%[\w#]+", "", ir_without_places).encode()).hexdigest()[:16],
        "arguments": arguments_of(kernel),
        "source": getattr(getattr(kernel.src, "fn", None), "src", ""),
        "assembler": assembler[1].decode() if assembler else "",
    }


def _loaded(kind: type) -> Iterator[Any]:
    """Inductor launches most of its kernels itself, and keeps only the key under which Triton's cache has them."""
    launchers = sys.modules.get("torch._inductor.runtime.static_triton_launcher")
    for each in all_objects():
        if type(each) is kind and hasattr(each, "asm"):
            yield each
        elif launchers and issubclass(type(each), launchers.StaticallyLaunchedTritonKernel):
            cache = import_module("triton.runtime.cache").get_cache_manager(each.hash)
            if files := cache.get_group(f"{each.name[:150]}.json"):
                yield kind(None, files, each.hash)


def with_compiled(profiled: list[dict[str, Any]]) -> dict[str, Any]:
    """Adds to the kernels of a profile what is known of the costliest that Triton has loaded onto the card.

    An autotuner loads many under one name. The profile's registers and shared memory tell which has won.
    """
    if not (profiled and (compiler := sys.modules.get("triton.compiler.compiler"))):
        return {}
    loaded, winners = list(_loaded(compiler.CompiledKernel)), dict[str, Any]()
    for row in profiled:
        named = {each.hash: each for each in loaded if each.name == row["name"] and "cubin" in each.asm}
        wanted = row["facts"]["registers"], row["facts"]["shared memory"]
        fitting = [k for k in named.values() if (resources(k.name, k.asm["cubin"])[0], k.metadata.shared) == wanted]
        if len(fitting) == 1 and len(winners) < _MOST_IN_EVIDENCE:
            winners[row["name"]] = fitting[0]
    found = describe_all(winners)
    return found | {"kernels": [*found["kernels"], *(row for row in profiled if row["name"] not in winners)]}
