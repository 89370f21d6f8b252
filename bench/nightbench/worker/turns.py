"""The worker's half of taking turns with the other side of a comparison.

The worker reports, and waits for the host's word. The host stops the whole process while the other side works.
"""

from __future__ import annotations

import json
import os
from typing import IO, Any

_pipes: list[IO[str]] = []  # to the host, and from it


def join(folder: str) -> None:
    """Returns when this side may set its case up."""
    _pipes.extend(open(os.path.join(folder, name), mode) for name, mode in (("reports", "w"), ("words", "r")))  # noqa: SIM115
    os.register_at_fork(after_in_child=_pipes.clear)
    wait()


def are_taken() -> bool:
    """Whether another side's calls run between ours, so that a counter of the whole GPU would count both."""
    return bool(_pipes)


def wait(**report: Any) -> bool:
    """Returns whether to take another turn."""
    print(json.dumps(report), file=_pipes[0], flush=True)
    word = _pipes[1].readline().strip()
    if word == "alone":
        _pipes.clear()
    return word == "go"
