"""The causes of a longer compile time: more graphs, and the phases by torch's own timers."""

from collections.abc import Iterator, Sequence
from statistics import median

from nightbench.base.words import counted, figure
from nightbench.model.evidence import Compiler
from nightbench.model.run import CaseRecord
from nightbench.model.verdict import Cause, CauseKind

_PHASES = {
    "tracing": "tracing, by dynamo,",
    "autograd": "autograd's tracing",
    "inductor": "inductor",
    "native": "the native compiler",
    "backend": "the rest of the backend",
}
_LEAST_SHARE = 0.1


def more_graphs(base: Compiler, head: Compiler) -> Iterator[Cause]:
    if head.graphs <= base.graphs:
        return
    text, name = f"{counted(head.graphs, 'graph')} are compiled instead of {base.graphs}", "graphs"
    guards = {(old.file, old.name): old.failed_guards for old in base.recompiles}
    breaks = {(old.file, old.source) for old in base.graph_breaks}
    if again := next((new for new in head.recompiles if new.failed_guards > guards.get((new.file, new.name), 0)), None):
        text, name = f"{text}: {again.name} at {again.file}:{again.line} is recompiled ({again.reason})", "recompiles"
    elif broken := next((new for new in head.graph_breaks if (new.file, new.source) not in breaks), None):
        text += f": a new graph break at {broken.file}:{broken.line} ({broken.reason})"
    yield Cause(CauseKind.COMPILE, name, text)


def phases(
    base: Sequence[CaseRecord], head: Sequence[CaseRecord], is_slowdown: bool, only: str = ""
) -> Iterator[Cause]:
    sides = [[found for entry in side if (found := entry.details.get("compile_phases"))] for side in (base, head)]
    if not all(sides):
        return
    seconds = {name: [median(each.get(name, 0) for each in side) for side in sides] for name in _PHASES}
    more = {
        name: (new - old) * (1 if is_slowdown else -1) for name, (old, new) in seconds.items() if only in ("", name)
    }
    total = sum(extra for extra in more.values() if extra > 0)
    for name in sorted(more, key=lambda name: -more[name]):
        if total and (share := round(more[name] / total, 2)) >= _LEAST_SHARE:
            old, new = (figure(round(value, 2)) for value in seconds[name])
            text = f"{_PHASES[name]} takes {new} s instead of {old} s" + (
                "" if only else f": {share:.0%} of the difference"
            )
            yield Cause(CauseKind.COMPILE, name.replace("native", "native compiler"), text, share)
