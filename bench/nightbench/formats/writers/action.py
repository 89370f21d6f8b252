"""github-action-benchmark's custom JSON. The action takes one direction per file."""

import statistics

from nightbench.base.files import slug
from nightbench.formats.writers.base import Job, good_metrics
from nightbench.model.run import Metric
from nightbench.model.summary import figure
from nightbench.stores.items import Item, json_bytes

_FILES = {"lower": "smaller-is-better", "higher": "bigger-is-better"}


def items(job: Job) -> list[Item]:
    run = job.run
    pooled: dict[tuple[str, str, str], list[float]] = {}
    flags: dict[str, set[str]] = {}
    for case in run.cases:
        for name, metric in good_metrics(case):
            key = (metric.better or "", f"{case.title}: {name}", metric.unit)
            pooled.setdefault(key, []).extend(metric.samples)
            flags.setdefault(key[1], set()).update(case.flags)
    torch = run.environment.packages.get("torch")
    extra = f"run {run.id}" + (f", torch {torch}" if torch else "")
    files: dict[str, list[dict[str, object]]] = {}
    for (better, name, unit), samples in pooled.items():
        median, share = statistics.median(samples), Metric(unit=unit, better=None, samples=samples).spread
        doubts = f", flagged: {', '.join(sorted(flags[name]))}" if flags[name] else ""
        entry: dict[str, object] = {"name": name, "unit": unit, "value": median, "extra": extra + doubts}
        if share is not None:
            entry["range"] = f"+- {figure(share * abs(median))}"
        files.setdefault(better, []).append(entry)
    # The action is told a file's name beforehand, so the name holds no id.
    stem = slug("-".join(filter(None, (job.options.name or run.environment.name, run.variant))))
    return [
        Item(f"{stem}-{word}.json", json_bytes(files[better])) for better, word in _FILES.items() if better in files
    ]
