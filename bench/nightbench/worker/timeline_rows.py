"""A timeline's steps as rows of evidence: operators, kernels, waits and idle time. All is per step, in seconds.

The host reads other people's traces with this module too, so it imports only the standard library.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from .timeline import Span, Step, Timeline

Typical = Callable[[Sequence[float]], float]  # of one value for each step
_MOST_NAMES = 300


def time_by_step(steps: Sequence[Step], of_kernels: bool = False) -> dict[str, list[float]]:
    """Of each operator. `of_kernels` counts a kernel's whole length, whatever runs beside it."""
    found: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(steps))
    for number, step in enumerate(steps):
        for span in step.operators:
            length = sum(work.length for work in span.work) if of_kernels else max(span.own, 0)
            found[span.name][number] += length / 1e6
    return found


def operator_rows(steps: Sequence[Step], by_step: dict[str, list[float]], typical: Typical) -> list[dict[str, Any]]:
    """A row for each operator and kind of input. Inputs may vary between steps, so times are judged by operator."""
    groups: dict[tuple[str, ...], list[Span]] = defaultdict(list)
    for step in steps:
        for span in step.operators:
            groups[(span.name, span.launch.within, *span.inputs)].append(span)
    scale = {
        name: typical(times) / sum(times) / 1e6 if sum(times) else 1e-6 / len(steps) for name, times in by_step.items()
    }
    rows = []
    for key, same in groups.items():
        launches: dict[str, list[float]] = defaultdict(list)
        for work in (work for span in same for work in span.work):
            launches[work.name].append(work.length)
        row: dict[str, Any] = {
            **dict(zip(("name", "within", "dtypes", "shapes", "strides"), key)),
            "count": round(len(same) / len(steps), 2),
            "seconds": round(sum(max(span.own, 0) for span in same) * scale[key[0]], 9),
            "kernels": sorted(launches),
            "site": Counter(span.site for span in same).most_common(1)[0][0],
        }
        if launches:
            row["launches"] = [round(len(launches[name]) / len(steps), 4) for name in row["kernels"]]
            row["kernel_seconds"] = [round(sum(launches[name]) * scale[key[0]], 9) for name in row["kernels"]]
        rows.append(row)
    return sorted(rows, key=lambda row: -row["seconds"])


def kernel_rows(steps: Sequence[Step]) -> list[dict[str, Any]]:
    """What each kernel takes of the card, the costliest first. Of two builds under one name, the costlier counts."""
    times: dict[tuple[str, tuple[int, int]], float] = defaultdict(float)
    for step in steps:
        for span in step.work:
            if span.resources:
                times[span.name, span.resources] += span.length
    found: dict[str, dict[str, Any]] = {}
    for name, (registers, shared) in sorted(times, key=lambda key: -times[key]):
        found.setdefault(name, {"name": name, "facts": {"registers": registers, "shared memory": shared}})
    return list(found.values())


def idle_time(timeline: Timeline, steps: Sequence[Step], counts: Callable[[Span | None], bool]) -> dict[str, Any]:
    """When no stream ran, by what the host did. Only the time in a span that `counts` does.

    Without a GPU, all of a step is such time.
    """
    by_path: dict[tuple[str, ...], float] = defaultdict(float)
    around: dict[tuple[str, str], float] = defaultdict(float)
    by_step, queued = [0.0] * len(steps), 0.0
    for number, step in enumerate(steps):
        for start, end, following in step.gaps:
            launch = following.launch if following and following.launch is not following else None
            launched = min(max(start, launch.end), end) if launch else end
            threads = [launch.thread, step.mark.thread] if launch else [step.mark.thread]
            doing = list(timeline.doing(threads, start, launched))
            for span, length in doing:
                if counts(span):
                    by_path[span.path if span else ()] += length
                    by_step[number] += length
            for key in {(span.name, span.within) for span, _ in doing if span and span.is_wait}:
                around[key] += end - start
            if counts(None):
                queued += end - launched
                by_step[number] += end - launched
    inside: dict[str, float] = defaultdict(float)  # an outer name comes before an inner one
    for path, length in by_path.items():
        for name in dict.fromkeys(path):
            inside[name] += length
    waits: dict[tuple[str, str], list[float]] = defaultdict(list)
    for span in (span for step in steps for span in step.spans if span.is_wait):
        waits[span.name, span.within].append(span.length)
    scale, largest = 1e-6 / len(steps), set(sorted(inside, key=lambda name: -inside[name])[:_MOST_NAMES])
    return {
        "by_step": [round(length / 1e6, 9) for length in by_step],
        "queued": queued * scale,
        "inside": {name: round(length * scale, 9) for name, length in inside.items() if name in largest},
        "waits": [
            {"name": key[0], "within": key[1], "count": len(lengths) / len(steps)}
            | {"seconds": sum(lengths) * scale, "idle": around[key] * scale}
            for key, lengths in waits.items()
        ],
    }
