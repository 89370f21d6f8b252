"""Samples the native code that this process runs, with Linux's `perf`, and names it.

perf takes seconds to load the half a million symbols of torch. So it reports only addresses, and the few that are hot
are looked up here.
"""

from __future__ import annotations

import bisect
import ctypes
import mmap
import os
import platform
import re
import select
import shutil
import signal
import struct
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

Sample = tuple[float, int]  # when, on the clock of `perf_counter`, and the address of the instruction
_HERTZ, _PATIENCE_SECONDS, _MOST_ROWS = 4000, 5, 150
_SYMBOL_TABLE, _DYNAMIC_SYMBOLS, _FUNCTION, _KERNEL_ADDRESSES = 2, 11, 2, 1 << 63
# Templates that run the loop or the task which they are given, and say nothing of it.
_RUNS_ANOTHER = re.compile(
    r"function_ref|callback_fn|^_M_|loop_2d|parallel|(cpu|serial|vectorized|basic)_(kernel|loop)"
)
# Of a mangled name: the length of an identifier, or else a code, which may have digits too.
_TOKEN = re.compile(r"L?(\d{1,4})|[ST][\dA-Z]*_|L[a-z]\d+E|\d*_|.")


class Perf:
    """It starts at once and samples nothing until `begin`, so that its start overlaps other work."""

    def __init__(self, folder: str, stack: ExitStack) -> None:
        if not (program := shutil.which("perf")):
            raise RuntimeError("perf is not installed")
        self._program, self._folder, self._data = program, folder, os.path.join(folder, "perf.data")
        (reads, self._orders), (self._answers, writes) = os.pipe(), os.pipe()
        # With `reads` open, a perf that has ended is no SIGPIPE.
        for descriptor in (self._orders, self._answers, reads):
            stack.callback(os.close, descriptor)
        argv = [program, "record", "--event=cpu-clock", f"--freq={_HERTZ}", "--clockid=monotonic", "--delay=-1"]
        argv += ["--no-buildid", "--no-buildid-cache", "--no-bpf-event", f"--control=fd:{reads},{writes}"]
        argv += [f"--pid={os.getpid()}", f"--output={self._data}"]
        quiet: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        try:
            self._process = stack.enter_context(subprocess.Popen(argv, pass_fds=(reads, writes), **quiet))
        finally:
            os.close(writes)
        stack.callback(self._process.kill)

    def begin(self) -> None:
        os.write(self._orders, b"enable\n")
        if not (select.select([self._answers], [], [], _PATIENCE_SECONDS)[0] and os.read(self._answers, 16)):
            self._process.kill()
            raise RuntimeError(f"perf does not sample: {' '.join(os.fsdecode(self._process.communicate()[0]).split())}")

    def end(self) -> list[Sample]:
        self._process.send_signal(signal.SIGINT)
        self._process.communicate(timeout=_PATIENCE_SECONDS)
        # It finds no symbols to load under our folder.
        argv = [self._program, "script", f"--input={self._data}", f"--symfs={self._folder}", "--fields=time,ip"]
        printed = subprocess.run(argv, capture_output=True, check=True, timeout=_PATIENCE_SECONDS).stdout
        return [(float(time), int(address, 16)) for time, address in re.findall(rb"([\d.]+): +([0-9a-f]+)", printed)]


class _Symbol(NamedTuple):
    library: str
    name: str = ""  # mangled
    size: int = 0


def symbol_rows(samples: Sequence[tuple[int, str]], calls: int) -> list[dict[str, Any]]:
    """From each sample's address and operator, a row for each native function inside each operator."""
    known = dict(_look_up(sorted({address for address, _ in samples})))
    widths: dict[tuple[str, _Symbol], Counter[int]] = defaultdict(Counter)
    for address, operator in samples:
        symbol, bits = known.get(address, (_Symbol("the operating system" if address >= _KERNEL_ADDRESSES else ""), 0))
        widths[operator, symbol][bits] += 1
    return [
        {
            "within": operator,
            **symbol._asdict(),
            "name": _short_name(symbol.name),
            "samples": (count := sum(bits.values())),
            "seconds": round(count / _HERTZ / calls, 9),
            "vector_samples": {width: number for width, number in bits.items() if width},
        }
        for (operator, symbol), bits in sorted(widths.items(), key=lambda item: -sum(item[1].values()))[:_MOST_ROWS]
    ]


def _look_up(addresses: list[int]) -> Iterator[tuple[int, tuple[_Symbol, int]]]:
    """For each address in a file's code: its function, and the bits of the vectors that its instruction works on."""
    with open("/proc/self/maps", errors="replace") as maps:
        mapped = re.findall(r"(?m)^(\w+)-(\w+) r-x. (\w+) \S+ \d+ +(/.+)$", maps.read()) if addresses else []
    for *numbers, path in mapped:
        start, end, offset = (int(number, 16) for number in numbers)
        inside = addresses[bisect.bisect_left(addresses, start) : bisect.bisect_left(addresses, end)]
        library = re.sub(r"(-[0-9a-f]{8,})?\.(cpython|abi3|so|\d).*", "", os.path.basename(path))
        library = "the generated code" if re.match(r"c[a-z2-7]{51}", library) else library
        places, functions = [address - start + offset for address in inside], {}
        if places:
            with suppress(OSError, ValueError, LookupError, struct.error), open(path, "rb") as file:
                functions = _functions_at(places, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        for address, place in zip(inside, places):
            bits = _vector_bits(ctypes.string_at(address, min(4, end - address)))
            yield address, (_Symbol(library, *functions.get(place, ())), bits)


def _functions_at(places: list[int], elf: mmap.mmap) -> dict[int, tuple[str, int]]:
    """The name and the size of the function at each of the sorted offsets in a 64-bit ELF file."""
    [table_at], [count] = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [struct.unpack_from("<4xI8xQQQI", elf, table_at + 64 * number) for number in range(count)]
    by_kind = {section[0]: section for section in sections}
    _, _, start, length, names = by_kind.get(_SYMBOL_TABLE) or by_kind[_DYNAMIC_SYMBOLS]
    [shift, *_] = (address - at for _, address, at, size, _ in sections if address and at <= places[0] < at + size)
    wanted, found = [*(place + shift for place in places), 1 << 64], {}
    near = {(address >> 20) - back for address in wanted for back in (0, 1)}  # no function has a megabyte
    for name, kind, value, size in struct.iter_unpack("<IB3xQQ", elf[start : start + length]):
        if value >> 20 not in near or kind & 15 != _FUNCTION:
            continue
        first = bisect.bisect_left(wanted, value)
        if wanted[first] < value + size:
            at = sections[names][2] + name
            function = os.fsdecode(elf[at : elf.find(b"\0", at)]), size
            found.update(dict.fromkeys(places[first : bisect.bisect_left(wanted, value + size)], function))
    return found


def _vector_bits(instruction: bytes) -> int:
    """256 or 512 by the VEX or EVEX prefix of x86, and else 0."""
    first, second, third, fourth = instruction.ljust(4, b"\0") if platform.machine() == "x86_64" else bytes(4)
    if first == 0x62:
        return {1: 256, 2: 512}.get(fourth >> 5 & 3, 0)
    return 256 if {0xC5: second, 0xC4: third}.get(first, 0) & 4 else 0


def _short_name(symbol: str) -> str:
    """The function that a person would search the source for. A kernel's loop is a lambda deep in a template.

    libstdc++ demangles no name of over 1,024 characters, as many of these are.
    """
    text, names, at = symbol.partition(".")[0], [list[str]()], 0  # without the suffix of a compiler's clone
    while text.startswith("_Z") and (token := _TOKEN.match(text, at)):
        at = token.end() + int(token[1] or 0)
        if not token[1]:
            names.append([])
        elif (word := text[token.end() : at]) and not word.startswith("_GLOBAL__"):
            names[-1].append(word)
    names = [name for name in names if name and not _RUNS_ANOTHER.search(name[-1])]
    functions = [name for name in names if re.match(r"_*[a-z]\w\w\w", name[-1]) and name[-1] != "native"]
    *scopes, last = next(iter(functions or names), [text])
    return "::".join([*(scope for scope in scopes[-1:] if scope[0].isupper()), last])[:120]
