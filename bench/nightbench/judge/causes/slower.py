"""Causes in parts that do the same work in another time. Noise looks like that too, so they must stand out."""

from collections.abc import Iterator, Sequence

from nightbench.base.words import listed
from nightbench.judge.causes.graph import name_of
from nightbench.judge.causes.parts import MOST_NAMED, Lead, Ledger, Part, duration, totals
from nightbench.model.evidence import SYMBOLS, Origin, PartKind, Symbol
from nightbench.model.verdict import CauseKind

_LEAST_SLOWER, _NEARLY_ALL = 0.08, 0.7  # of the call
_FEWEST_SAMPLES, _MOST_OF_IT, _OTHER_YARDSTICK = 4, 0.6, 1.1
_OF_PYTHON = (PartKind.PYTHON, PartKind.FUNCTION, PartKind.WRAPPER)
_FEWEST_NATIVE_SAMPLES, _NOTABLE, _LEFT, _OTHER_VECTORS = 12, 0.1, 0.25, 0.2
# Waiting threads, and what the profiler and the samplers cost.
_AROUND = ("python", "libpython", "libgomp", "libiomp", "libomp", "the operating system")


def interpreter(ledger: Ledger) -> Iterator[Lead]:
    """Another build of Python, on which the yardstick has moved as the call's Python has."""
    builds = ledger.other_builds.get("interpreter")
    if builds and (factor := ledger.yardstick**ledger.sign) >= _OTHER_YARDSTICK:
        parts = [part for part in ledger.open if part.kind in _OF_PYTHON]
        expected = (factor - 1) * sum(min(part.base.seconds, part.head.seconds) for part in parts)
        text = f"the interpreter is Python {builds[1]}, instead of {builds[0]}"
        yield Lead(CauseKind.SETTING, "interpreter", text, min(expected, ledger.extra(*parts)))


def slower_parts(ledger: Ledger, operator_factor: float, python_factor: float, call_seconds: float) -> Iterator[Lead]:
    least, unclaimed = _LEAST_SLOWER * call_seconds, ledger.open
    for part in ledger.claim(lambda part: ledger.extra(part) >= least):
        if part.kind in (PartKind.OPERATOR, PartKind.GENERATED):
            if ledger.factor(part) >= operator_factor:
                yield part.lead(f"{part.title} takes {part.times}{_details(part, ledger)}", ledger.extra(part))
            continue
        # Python feels a busy core more than the operators do, and the yardstick is Python.
        factor = ledger.factor(part) / max(1.0, (ledger.yardstick / ledger.pace) ** ledger.sign)
        # Time that only moved between neighbours, after a renaming or by the luck of the samples, is no cause.
        kinds = (part.kind,) if part.kind is PartKind.COMPILING else (*_OF_PYTHON, PartKind.GENERATED)
        seconds = min(ledger.extra(part), ledger.extra(*(other for other in unclaimed if other.kind in kinds)))
        symbol = _native_function(ledger, seconds)
        is_seen = symbol or sum(row.samples for row in part.rows) >= _FEWEST_SAMPLES
        if factor >= python_factor and seconds >= least and is_seen:
            yield _python_lead(part, seconds, symbol, ledger)


def _details(part: Part, ledger: Ledger) -> str:
    if part.kind is PartKind.GENERATED:
        other = ledger.other_builds.get("inductor's compiler")
        return f", on the same inputs, built with {other[1]} instead of {other[0]}" if other else ", on the same inputs"
    row = part.rows[0]
    target, _, source = row.dtypes.partition(", ")
    text = f", on the same {row.inputs or 'inputs'}"
    if part.name == "aten::copy_" and source not in ("", target):
        text = f", to convert the same {row.shapes.partition(', ')[0]} from {source} to {target}"
    inside = f" inside {row.within}" if row.within else ""
    return f"{text}{inside}{ledger.where(part)}; {_native_code(ledger, part.name)}"


def _python_lead(part: Part, seconds: float, symbol: str | None, ledger: Ledger) -> Lead:
    if part.kind is PartKind.COMPILING:
        return Lead(CauseKind.RECOMPILE, "torch.compile", f"compiling in the timed calls takes {part.times}", seconds)
    graphs, row = ledger.graphs, max(part.rows, key=lambda row: row.seconds)
    spent = part.times if part.base.seconds else duration(part.head.seconds)
    outside = f"spends {spent} outside any operator{f', in {symbol}' if symbol else ''}"
    key, owner = _innermost(part, ledger), f"{row.name}() at {row.file}:{row.line}"
    if (function := graphs.functions.get(key)) and function.origin is Origin.PACKAGE:
        edited, under = " has changed, and" if key in graphs.edited else "", f"; under {owner}" if row.name else ""
        text = f"{graphs.title(key, with_line=True)}{edited} {outside}{under}"
        return Lead(CauseKind.PYTHON, name_of(key), text, seconds, functions=[key])
    if part.kind is PartKind.PYTHON and not row.name:  # the timer calls native code itself
        return Lead(CauseKind.KERNEL, str(symbol), f"the call {outside}", seconds)
    if not row.name:
        return Lead(CauseKind.PYTHON, "torch.compile", f"torch.compile's own overhead takes {part.times}", seconds)
    inside = f" (most of it in {graphs.title(key)})" if function and function.origin is Origin.STANDARD else ""
    return Lead(CauseKind.PYTHON, row.name, f"{owner} {outside}{inside}", seconds)


def _innermost(part: Part, ledger: Ledger) -> str:
    """The function that holds most of what the part has gained or lost, if one does."""
    signs = (part.head, ledger.sign), (part.base, -ledger.sign)
    extra = totals((row.function, sign * row.seconds) for use, sign in signs for row in use.rows)
    key = max(extra, key=extra.__getitem__)
    return key if extra[key] >= _MOST_OF_IT * sum(extra.values()) else ""


def whole_call(ledger: Ledger) -> Iterator[Lead]:
    """Where pairs have proved a change, a part that is nearly all of the call on both sides must hold it."""
    least = _NEARLY_ALL * ledger.base_seconds, _NEARLY_ALL * sum(part.head.seconds for part in ledger.parts)
    for part in ledger.parts:
        is_all = part.base.seconds > least[0] and part.head.seconds > least[1]
        if is_all and part.kind in (PartKind.OPERATOR, PartKind.GENERATED) and not part.change:
            speed = "slower" if ledger.is_slowdown else "faster"
            yield part.lead(f"{part.title} is nearly all of the call, and is {speed}{_details(part, ledger)}", None)


class _Samples:
    """The samples of native code on one side, inside one operator."""

    def __init__(self, symbols: Sequence[Symbol], within: str) -> None:
        self.rows = [row for row in symbols if row.within == within and not row.library.startswith(_AROUND)]
        self.count = sum(row.samples for row in self.rows)
        self.seconds = totals((_title(row), row.seconds) for row in self.rows)
        self.sizes = {_title(row): row.size for row in reversed(self.rows)}  # of a template's hottest instance

    def lacked_by(self, other: "_Samples") -> list[str]:
        least = _NOTABLE * max(sum(self.seconds.values()), sum(other.seconds.values()))
        return [name for name, own in self.seconds.items() if own >= least and other.seconds.get(name, 0) < _LEFT * own]

    def vector_share(self, bits: int) -> float:
        return sum(row.vector_samples.get(bits, 0) for row in self.rows) / self.count


def _title(symbol: Symbol) -> str:
    return f"{symbol.name} in {symbol.library}" if symbol.name else f"code in {symbol.library or 'no file'}"


def _native_code(ledger: Ledger, operator: str) -> str:
    """What has changed in an operator's native code, or else what is known of it and what is not."""
    old, new = (_Samples(side.symbols, operator) for side in (ledger.base, ledger.head))
    if ledger.head.device != "cpu":
        return "it launches the same kernels"
    if ledger.head.by_step:
        return "a trace does not show what its native code does"
    if min(old.count, new.count) < _FEWEST_NATIVE_SAMPLES:
        why = ledger.head.lacks.get(SYMBOLS) or ledger.base.lacks.get(SYMBOLS) or "there are too few samples of it"
        return f"the change lies inside this operator, and what its native code does is not known, as {why}"
    if not (changes := list(_native_changes(old, new))):
        return f"it runs {_title(new.rows[0])} as before, and the samples do not show why its time differs"
    if compilers := ledger.other_builds.get("torch's compiler"):
        changes.append(f"torch was built with {compilers[1]} instead of {compilers[0]}")
    return f"its native code changed: {'; '.join(changes)}"


def _native_changes(old: _Samples, new: _Samples) -> Iterator[str]:
    gone, added = (listed(names, MOST_NAMED) for names in (old.lacked_by(new), new.lacked_by(old)))
    hottest = _title(new.rows[0])
    if (then := old.sizes.get(hottest)) and then != (now := new.sizes[hottest]):
        yield f"{hottest} is other machine code, of {now:,} bytes instead of {then:,}"
    if gone and added:
        yield f"{added} runs in place of {gone}"
    elif gone or added:
        yield f"it now also runs {added}" if added else f"it no longer runs {gone}"
    for bits, kind in ((512, "AVX-512"), (256, "AVX2")):
        if abs((after := new.vector_share(bits)) - (before := old.vector_share(bits))) >= _OTHER_VECTORS:
            yield f"{after:.0%} of its time is in {kind} instructions instead of {before:.0%}"


def _native_function(ledger: Ledger, seconds: float) -> str | None:
    """The native function, as of an extension, that holds most of the `seconds` which Python has gained or lost."""
    old, new = (_Samples(side.symbols, "") for side in (ledger.faster, ledger.slower))
    extra = {name: own - old.seconds.get(name, 0) for name, own in new.seconds.items()}
    name = max(extra, key=extra.__getitem__, default=None)
    return name if name and new.count >= _FEWEST_NATIVE_SAMPLES and extra[name] > seconds / 2 else None
