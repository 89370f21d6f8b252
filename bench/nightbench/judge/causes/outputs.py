"""The cause of a changed output: the first operator whose result the other side never had."""

import math
from collections import defaultdict
from collections.abc import Iterator

from nightbench.judge.outputs.gaps import Fit, share, weigh
from nightbench.model.evidence import Step, Trail
from nightbench.model.verdict import Cause, CauseKind

_FOLLOWED = 0.01  # of the tolerance. An error shrinks where it is added to larger values
_MOST_ARGUMENTS = 3


def _error(step: Step, other: Step) -> float:
    if step.odd != other.odd or len(step.numbers) != len(other.numbers):
        return math.inf
    size = math.hypot(*other.numbers[::5]) or math.hypot(*step.numbers[::5]) or 1.0
    return math.dist(step.numbers, other.numbers) / size


def _unmatched(own: Trail, other: Trail) -> list[Step]:
    """The results that the other side never had, and that lead to the output by way of such results alone.

    They are matched by their values, so other operators that give the same are never blamed. The first that is beyond
    rounding comes first.
    """
    steps, errors, by_count = own.steps, dict[int, float](), defaultdict[int, list[Step]](list)
    known = {tuple(step.numbers) for step in other.steps}
    for step in other.steps:
        by_count[math.prod(step.shape)].append(step)
    waiting, found = list(own.results) or list(range(len(steps)))[-20:], []
    while waiting:
        if (number := waiting.pop()) in errors:
            continue
        step = steps[number]
        gaps = (_error(step, alike) for alike in by_count[math.prod(step.shape)])
        errors[number] = 0.0 if tuple(step.numbers) in known else min(gaps, default=math.inf)
        if errors[number] > _FOLLOWED * step.rtol:
            found.append(number)
            waiting += step.inputs
    return [steps[n] for n in sorted(found, key=lambda n: (errors[n] <= steps[n].rtol / 5, n))]


def _named(step: Step) -> str:
    name = f"a tensor of the set-up that {step.operator} reads" if step.is_input else step.operator
    return name + (f" in {step.module}" if step.module else "") + (f" at {step.place}" if step.file else "")


def _role(step: Step) -> object:
    return step.operator, step.is_input, step.function, step.module


def _twin(step: Step, head: Trail, base: Trail, unmatched: list[Step]) -> Step | None:
    """The base's step in the same role: by its turn if both have equally many, and else the first unmatched one."""
    ours, theirs = ([other for other in side.steps if _role(other) == _role(step)] for side in (head, base))
    if len(ours) == len(theirs):
        return next(twin for other, twin in zip(ours, theirs, strict=True) if other is step)
    return next((other for other in unmatched if _role(other) == _role(step) and other.source == step.source), None)


def _difference(step: Step, twin: Step | None, unmatched: list[Step]) -> str:
    if twin and twin.shape != step.shape:
        return f"has the shape {step.shape} instead of {twin.shape}"
    other = twin or next((other for other in unmatched[:1] if other.shape == step.shape), None)
    if not other or (error := _error(step, other)) == math.inf:
        return "gives what the base never has"
    text = f"is the first to differ, by about {share(error)}"
    if not twin:
        return f"{text}, from {_named(other)} on the base"
    keys = [key for key in {**twin.arguments, **step.arguments} if twin.arguments.get(key) != step.arguments.get(key)]
    said = [f"{key} is {step.arguments.get(key)} instead of {twin.arguments.get(key)}" for key in keys]
    return f"{text}: {', '.join(said[:_MOST_ARGUMENTS])}" if said else text


def output_causes(base: Trail, head: Trail, is_compiled: bool) -> Iterator[Cause]:
    if not (base.output and head.output):
        return
    if weigh([base.output], head.output, ()).fit is Fit.SAME:
        if is_compiled:
            text = "run eagerly, the two sides agree, so the difference comes with the compiled code"
            yield Cause(CauseKind.OUTPUT, "torch.compile", text)
        return
    ours, theirs = _unmatched(head, base), _unmatched(base, head)
    twin = _twin(ours[0], head, base, theirs) if ours else None
    # Where the head's first unmatched step is the base's operator as it was, an earlier one may have been dropped.
    is_unchanged = not ours or (twin and twin.arguments == ours[0].arguments and not twin.is_input)
    roles = set(map(_role, head.steps))
    if is_unchanged and (gone := next((s for s in theirs[:1] if not (ours and _role(s) in roles)), None)):
        yield Cause(CauseKind.OUTPUT, gone.operator, f"the head lacks the base's {_named(gone)}")
    if ours:
        yield Cause(CauseKind.OUTPUT, ours[0].operator, f"{_named(ours[0])} {_difference(ours[0], twin, theirs)}")
