"""The bulk of a run: logs, traces and telemetry. No verdict depends on it."""

import re

from nightbench.model.run import Run

_LOG_OR_TRACE = re.compile(
    r"(^|/)(log\.txt|[^/]*\.(log|nsys-rep|ncu-rep|qdrep|pftrace)|([^/]*[._-])?trace([._-]?\d+)*\.json)(\.gz)?$"
)


def is_log_or_trace(name: str) -> bool:
    return bool(_LOG_OR_TRACE.search(name))


def without_telemetry(run: Run) -> object:
    """The run's document. The flags that were derived from the telemetry stay."""
    return run.model_copy(update={"cases": [case.without("telemetry") for case in run.cases]}).as_json()
