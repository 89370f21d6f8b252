"""Causes in parts that do the same work in another time. Noise looks like that too, so they must stand out."""

from collections import defaultdict
from collections.abc import Iterator

from nightbench.judge.causes import native
from nightbench.judge.causes.graph import name_of
from nightbench.judge.causes.parts import Lead, Ledger, Part, duration, inputs_of
from nightbench.model.evidence import Origin, PartKind
from nightbench.model.verdict import CauseKind

_LEAST_SLOWER, _NEARLY_ALL = 0.08, 0.7  # of the call
_FEWEST_SAMPLES, _MOST_OF_IT, _OTHER_YARDSTICK = 4, 0.6, 1.1
_OF_PYTHON = (PartKind.PYTHON, PartKind.FUNCTION, PartKind.WRAPPER)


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
        symbol = native.between_operators(ledger, seconds)
        is_seen = symbol or sum(row.samples for row in part.rows) >= _FEWEST_SAMPLES
        if factor >= python_factor and seconds >= least and is_seen:
            yield _python_lead(part, seconds, symbol, ledger)


def _details(part: Part, ledger: Ledger) -> str:
    if part.kind is PartKind.GENERATED:
        other = ledger.other_builds.get("inductor's compiler")
        return f", on the same inputs, built with {other[1]} instead of {other[0]}" if other else ", on the same inputs"
    row = part.rows[0]
    target, _, source = row.dtypes.partition(", ")
    text = f", on the same {inputs_of(row) or 'inputs'}"
    if part.name == "aten::copy_" and source not in ("", target):
        text = f", to convert the same {row.shapes.partition(', ')[0]} from {source} to {target}"
    inside = f" inside {row.within}" if row.within else ""
    return f"{text}{inside}{ledger.where(part)}; {native.of_operator(ledger, part.name)}"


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
    extra: dict[str, float] = defaultdict(float)
    for use, sign in ((part.head, ledger.sign), (part.base, -ledger.sign)):
        for row in use.rows:
            extra[row.function] += sign * row.seconds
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
