"""Keeps page faults out of a profile.

Whether glibc reuses a freed tensor's pages depends on how its heap happens to lie, and the profiler's own data moves
the heap. A short kernel would take fifteen times as long in one profile as in another.
"""

from __future__ import annotations

import ctypes
import resource

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_BLOCK = 32 << 20  # glibc maps a larger one anew each time, whatever it is told
_FEW_FAULTS, _TIMES_AS_MANY, _MOST_BYTES = 16, 4, 64 << 20


class Heap:
    def __init__(self) -> None:
        self._is_glibc = hasattr(libc := ctypes.CDLL(None), "mallopt")
        if self._is_glibc:
            libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
            libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        self._faults, self._budget = _faults(), 4 * _MOST_BYTES

    def stay_ahead(self) -> None:
        """If it has grown since the last time, the pages that it will grow into are touched now."""
        grown = _faults() - self._faults
        if self._is_glibc and grown > _FEW_FAULTS:
            wanted = min(_TIMES_AS_MANY * grown * resource.getpagesize(), _MOST_BYTES, self._budget)
            block, self._budget = min(wanted, _LARGEST_BLOCK // 2), self._budget - wanted
            blocks = [b"x" * block for _ in range(wanted // block)] if block else []
            del blocks
        self._faults = _faults()


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
