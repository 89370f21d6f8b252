"""Bisection over candidates of which some cannot be tested, and the search for the few changes that matter."""

import itertools
from collections.abc import Callable, Mapping, Sequence


def bounds(candidates: Sequence[str], marks: Mapping[str, str]) -> tuple[int, int]:
    """The indexes of the last good and the first bad. The two ends count as such."""
    bad = next((index for index, name in enumerate(candidates) if marks.get(name) == "bad"), len(candidates) - 1)
    return max((index for index in range(bad) if marks.get(candidates[index]) == "good"), default=0), bad


def next_candidate(candidates: Sequence[str], marks: Mapping[str, str]) -> str | None:
    good, bad = bounds(candidates, marks)
    untried = [name for name in candidates[good + 1 : bad] if name not in marks]
    return untried[len(untried) // 2] if untried else None


def smallest_set(changes: Sequence[str], suffices: Callable[[Sequence[str]], bool]) -> Sequence[str]:
    """Delta debugging: a set that suffices, from which no single change can be left out.

    All the changes together are taken to suffice. The same set may be asked about twice.
    """
    pieces = 2
    while len(changes) > 1:
        cuts = [len(changes) * piece // pieces for piece in range(pieces + 1)]
        alone = [changes[start:end] for start, end in itertools.pairwise(cuts)]
        without = [[change for change in changes if change not in piece] for piece in alone] if pieces > 2 else []
        if found := next(filter(suffices, alone), None):
            changes, pieces = found, 2
        elif found := next(filter(suffices, without), None):
            changes, pieces = found, pieces - 1
        elif pieces < len(changes):
            pieces = min(2 * pieces, len(changes))
        else:
            break
    return changes
