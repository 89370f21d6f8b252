"""The cause of a changed output: the first operator whose result the other side never had."""

import math
from collections.abc import Iterator
from functools import cached_property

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


class _Side:
    """Results are matched by their values, so other operators that give the same are never blamed."""

    def __init__(self, own: Trail, other: Trail) -> None:
        self._own, self._by_count = own, dict[int, list[Step]]()
        for step in other.steps:
            self._by_count.setdefault(math.prod(step.shape), []).append(step)
        self._known = {tuple(step.numbers) for step in other.steps}

    def _nearest(self, step: Step) -> float:
        if tuple(step.numbers) in self._known:
            return 0.0
        return min((_error(step, other) for other in self._by_count.get(math.prod(step.shape), ())), default=math.inf)

    @cached_property
    def strays(self) -> list[Step]:
        """Those that lead to the output by way of other strays alone. The first that is beyond rounding comes first."""
        steps, errors = self._own.steps, dict[int, float]()
        waiting = list(self._own.results) or list(range(len(steps)))[-20:]
        while waiting:
            if (number := waiting.pop()) not in errors:
                errors[number] = self._nearest(steps[number])
                waiting += steps[number].inputs if errors[number] > _FOLLOWED * steps[number].rtol else []
        found = [number for number, error in errors.items() if error > _FOLLOWED * steps[number].rtol]
        return [steps[n] for n in sorted(found, key=lambda n: (errors[n] <= steps[n].rtol / 5, n))]


def _named(step: Step) -> str:
    name = f"a tensor of the set-up that {step.operator} reads" if step.is_input else step.operator
    return name + (f" in {step.module}" if step.module else "") + (f" at {step.place}" if step.file else "")


def _difference(step: Step, theirs: list[Step]) -> str:
    """Of the head's first stray, given the base's."""
    alike = (other for other in theirs if (other.operator, other.is_input) == (step.operator, step.is_input))
    twin = next((other for other in alike if (other.function, other.module) == (step.function, step.module)), None)
    if twin and twin.shape != step.shape:
        return f"has the shape {step.shape} instead of {twin.shape}"
    other = twin or next((other for other in theirs if other.shape == step.shape), None)
    error = _error(step, other) if other else math.inf
    text = f"is the first to differ, by {share(error)}" if error < math.inf else "gives what the base never has"
    if twin:
        keys = [
            key for key in {**twin.arguments, **step.arguments} if twin.arguments.get(key) != step.arguments.get(key)
        ]
        said = [f"{key} is {step.arguments.get(key)} instead of {twin.arguments.get(key)}" for key in keys]
        text += f": {', '.join(said[:_MOST_ARGUMENTS])}" if said else ""
    if theirs and theirs[0] is not twin:
        text += f". On the base, the first result that the head lacks is of {_named(theirs[0])}"
    return text


def output_causes(base: Trail, head: Trail, is_compiled: bool) -> Iterator[Cause]:
    if not (base.output and head.output):
        return
    if weigh([base.output], head.output, ()).fit is Fit.SAME:
        if is_compiled:
            text = "run eagerly, the two sides agree, so the difference comes with the compiled code"
            yield Cause(CauseKind.OUTPUT, "torch.compile", text)
        return
    ours, theirs = _Side(head, base).strays, _Side(base, head).strays
    if ours:
        yield Cause(CauseKind.OUTPUT, ours[0].operator, f"{_named(ours[0])} {_difference(ours[0], theirs)}")
    elif theirs:
        yield Cause(CauseKind.OUTPUT, theirs[0].operator, f"the head lacks the result of {_named(theirs[0])}")
