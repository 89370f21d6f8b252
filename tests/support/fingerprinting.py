"""Fingerprints as a worker makes them, without its process."""

from nightbench.model.run import Output
from nightbench.worker.outputs import Outputs


def output_of(*calls, **keys):
    """Of the first three calls, and any timed ones."""
    seen = Outputs(may_hold_nan=True)
    for output in calls:
        seen.add(output)
    return Output(**seen.as_json() | keys)
