"""Ranks commits that could not be measured, by the words that they share with what the case runs."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from nightbench.model.evidence import Evidence

_WORD = re.compile(r"[A-Z]?[a-z][a-z\d]+|[A-Z][A-Z\d]+(?![a-z])")
_OF_OTHER_DEVICES = re.compile(r"cuda|cudnn|mps|rocm|hip|xpu|vulkan|\.cuh?$", re.IGNORECASE)
_NOTABLE = 0.1  # of the call


def _words(texts: Iterable[str]) -> set[str]:
    return {word.lower() for text in texts for word in _WORD.findall(text)}


def clues_in(evidence: Evidence) -> list[str]:
    """The names of what takes much of the call."""
    rows = [*(evidence.operators or ()), *evidence.functions]
    least = _NOTABLE * sum(row.seconds for row in rows)
    names = [f"{row.name} {row.within} {row.dtypes} {row.function}" for row in rows if row.seconds >= least]
    return names + [symbol.name for symbol in evidence.symbols if symbol.seconds >= least]


def likeliest_first(commits: Mapping[str, tuple[str, Sequence[str]]], clues: Iterable[str], on_cpu: bool) -> list[str]:
    """`commits` have their subject and their paths. A word counts for more the fewer of them have it."""
    wanted = _words(clues)
    shared = {sha: _words([subject, *paths]) & wanted for sha, (subject, paths) in commits.items()}
    frequency = Counter(word for words in shared.values() for word in words)

    def likelihood(sha: str) -> tuple[bool, float]:
        is_elsewhere = on_cpu and all(map(_OF_OTHER_DEVICES.search, commits[sha][1]))
        return not is_elsewhere, sum(math.log((len(commits) + 1) / frequency[word]) for word in shared[sha])

    return sorted(commits, key=likelihood, reverse=True)
