"""What a format is given, and the rule that all share: only finite numbers of finished cases go out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nightbench.formats.writers.options import Options
from nightbench.model.run import CaseRecord, Metric, RunRecord
from nightbench.stores.base import Store
from nightbench.stores.items import Item


@dataclass(frozen=True)
class Job:
    run: RunRecord
    folder: Path
    options: Options
    store: Store


@dataclass(frozen=True)
class Format:
    items: Callable[[Job], list[Item]]
    needs: str  # completes "the run has no ..."
    workloads: tuple[str, ...] = ()  # the only ones that it takes
    root: Callable[[str, Store], str] = lambda repo, store: ""


def good_metrics(case: CaseRecord) -> Iterator[tuple[str, Metric]]:
    for name, metric in case["metrics"].items() if case["status"] == "ok" else ():
        if samples := [
            sample for sample in metric["samples"] if isinstance(sample, int | float) and math.isfinite(sample)
        ]:
            yield name, metric | {"samples": samples}


def flags_of(case: CaseRecord) -> str:
    """Why its numbers are in doubt, such as `throttled`. Every format marks them with this."""
    return ",".join(case.get("flags", {}))


def device_of(case: CaseRecord, run: RunRecord) -> str:
    return case.get("device") or ("cuda" if run["machine"]["gpus"] else "cpu")
