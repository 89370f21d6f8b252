"""The bulk of a run: logs, traces and telemetry. No verdict depends on it."""

import re

from nightbench.model.run import RunRecord

_LOG_OR_TRACE = re.compile(
    r"(^|/)(log\.txt|[^/]*\.(log|nsys-rep|ncu-rep|qdrep|pftrace)|([^/]*[._-])?trace([._-]?\d+)*\.json)(\.gz)?$"
)


def is_log_or_trace(name: str) -> bool:
    return bool(_LOG_OR_TRACE.search(name))


def has_telemetry(run: RunRecord) -> bool:
    return any("telemetry" in case for case in run["cases"])


def without_telemetry(run: RunRecord) -> RunRecord:
    """The flags that were derived from it stay."""
    run = run.copy()
    run["cases"] = [case.copy() for case in run["cases"]]
    for case in run["cases"]:
        case.pop("telemetry", None)
    return run
