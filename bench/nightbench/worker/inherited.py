"""The pages of libraries that a template has in memory.

A fork maps them only as it uses them, so its peak memory would be 60 MB below that of a new process.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable
from contextlib import suppress

_PRESENT = b"0" * 128 + b"1" * 128  # the top bit of an entry of the page map
_of_template: dict[range, int] = {}  # by the pages of a mapping, a bit for each that is present


def note_pages() -> None:
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        files = (fields for fields in map(bytes.split, maps) if fields[1] in (b"r--p", b"r-xp") and fields[4] != b"0")
        spans = [range(*(int(end, 16) // mmap.PAGESIZE for end in fields[0].split(b"-"))) for fields in files]
        _of_template.update(_present(spans))


def unmapped_bytes() -> int:
    """Zero in a process that was not forked."""
    own = _present(_of_template) if _of_template else {}
    return mmap.PAGESIZE * sum(bin(pages & ~own[span]).count("1") for span, pages in _of_template.items())


def _present(spans: Iterable[range]) -> dict[range, int]:
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        entries = {span: os.pread(pagemap.fileno(), 8 * len(span), 8 * span.start) for span in spans}
    return {span: int(b"0" + text[7::8].translate(_PRESENT), 2) for span, text in entries.items()}
