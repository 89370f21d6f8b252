"""Bisection over candidates of which some cannot be tested."""

from collections.abc import Mapping, Sequence


def bounds(candidates: Sequence[str], marks: Mapping[str, str]) -> tuple[int, int]:
    """The indexes of the last good and the first bad. The two ends count as such."""
    bad = next((index for index, name in enumerate(candidates) if marks.get(name) == "bad"), len(candidates) - 1)
    return max((index for index in range(bad) if marks.get(candidates[index]) == "good"), default=0), bad


def next_candidate(candidates: Sequence[str], marks: Mapping[str, str]) -> str | None:
    good, bad = bounds(candidates, marks)
    untried = [name for name in candidates[good + 1 : bad] if name not in marks]
    return untried[len(untried) // 2] if untried else None
