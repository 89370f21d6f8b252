"""github-action-benchmark's custom JSON. The action takes one direction per file."""

from collections import defaultdict

from nightbench.base.files import slug
from nightbench.base.words import figure
from nightbench.formats.writers.base import Job, good_samples
from nightbench.model.run import Metric
from nightbench.model.units import Better
from nightbench.stores.base import Item, json_bytes


def items(job: Job) -> list[Item]:
    # The action is told a file's name beforehand, so the name holds no id.
    stem = slug("-".join(filter(None, (job.options.name or job.run.environment.name, job.run.variant))))
    files = {"smaller-is-better": _points(job, "lower"), "bigger-is-better": _points(job, "higher")}
    return [Item(f"{stem}-{name}.json", json_bytes(points)) for name, points in files.items() if points]


def _points(job: Job, better: Better) -> list[dict[str, object]]:
    """Cases with one title make one point."""
    pooled, flags = defaultdict[tuple[str, str], list[float]](list), defaultdict[str, set[str]](set)
    for case in job.run.cases:
        for name, samples in good_samples(case).items():
            if case.metrics[name].better == better:
                pooled[f"{case.title}: {name}", case.metrics[name].unit] += samples
                flags[f"{case.title}: {name}"].update(case.flags)
    points = []
    for (name, unit), samples in pooled.items():
        metric, extra = Metric(unit=unit, better=better, samples=samples), f"run {job.run.id}"
        if torch := job.run.environment.packages.get("torch"):
            extra += f", torch {torch}"
        if flags[name]:
            extra += f", flagged: {', '.join(sorted(flags[name]))}"
        points.append({"name": name, "unit": unit, "value": metric.median, "extra": extra})
        if metric.spread is not None:
            points[-1]["range"] = f"+- {figure(metric.spread * abs(metric.median))}"
    return points
