"""What the samples of native code say of an operator that does the same work in another time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nightbench.base.words import listed
from nightbench.judge.causes.parts import MOST_NAMED, Ledger
from nightbench.model.evidence import SYMBOLS, Symbol

_FEWEST_SAMPLES, _NOTABLE, _LEFT, _OTHER_VECTORS = 12, 0.1, 0.25, 0.2
# Waiting threads, and what the profiler and the samplers cost.
_AROUND = ("python", "libpython", "libgomp", "libiomp", "libomp", "the operating system")


class _Samples:
    """Of one side, inside one operator."""

    def __init__(self, symbols: Sequence[Symbol], within: str) -> None:
        self.rows = [row for row in symbols if row.within == within and not row.library.startswith(_AROUND)]
        self.count = sum(row.samples for row in self.rows)
        self.seconds: dict[str, float] = defaultdict(float)
        for row in self.rows:
            self.seconds[_title(row)] += row.seconds
        self.sizes = {_title(row): row.size for row in reversed(self.rows)}  # of a template's hottest instance

    def lacked_by(self, other: "_Samples") -> list[str]:
        least = _NOTABLE * max(sum(self.seconds.values()), sum(other.seconds.values()))
        return [name for name, own in self.seconds.items() if own >= least and other.seconds.get(name, 0) < _LEFT * own]

    def vector_share(self, bits: int) -> float:
        return sum(row.vector_samples.get(bits, 0) for row in self.rows) / self.count


def _title(symbol: Symbol) -> str:
    return f"{symbol.name} in {symbol.library}" if symbol.name else f"code in {symbol.library or 'no file'}"


def of_operator(ledger: Ledger, operator: str) -> str:
    """What has changed in it, or else what is known and what is not."""
    old, new = (_Samples(side.symbols, operator) for side in (ledger.base, ledger.head))
    if ledger.head.device != "cpu":
        return "it launches the same kernels"
    if ledger.head.by_step:
        return "a trace does not show what its native code does"
    if min(old.count, new.count) < _FEWEST_SAMPLES:
        why = ledger.head.lacks.get(SYMBOLS) or ledger.base.lacks.get(SYMBOLS) or "there are too few samples of it"
        return f"the change lies inside this operator, and what its native code does is not known, as {why}"
    if not (changes := list(_changes(old, new))):
        return f"it runs {_title(new.rows[0])} as before, and the samples do not show why its time differs"
    if compilers := ledger.other_builds.get("torch's compiler"):
        changes.append(f"torch was built with {compilers[1]} instead of {compilers[0]}")
    return f"its native code changed: {'; '.join(changes)}"


def _changes(old: _Samples, new: _Samples) -> Iterator[str]:
    gone, added = (listed(names, MOST_NAMED) for names in (old.lacked_by(new), new.lacked_by(old)))
    hottest = _title(new.rows[0])
    if (then := old.sizes.get(hottest)) and then != (now := new.sizes[hottest]):
        yield f"{hottest} is other machine code, of {now:,} bytes instead of {then:,}"
    if gone or added:
        both = f"{added} runs in place of {gone}"
        yield both if gone and added else f"it now also runs {added}" if added else f"it no longer runs {gone}"
    for bits in (512, 256):
        if abs((after := new.vector_share(bits)) - (before := old.vector_share(bits))) >= _OTHER_VECTORS:
            kind = "AVX-512" if bits == 512 else "AVX2"
            yield f"{after:.0%} of its time is in {kind} instructions instead of {before:.0%}"


def between_operators(ledger: Ledger, seconds: float) -> str | None:
    """The native function, as of an extension, that holds most of the `seconds` which Python has gained or lost."""
    old, new = (_Samples(side.symbols, "") for side in (ledger.faster, ledger.slower))
    extra = {name: own - old.seconds.get(name, 0) for name, own in new.seconds.items()}
    name = max(extra, key=extra.__getitem__, default=None)
    return name if name and new.count >= _FEWEST_SAMPLES and extra[name] > seconds / 2 else None
