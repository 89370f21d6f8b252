"""The cases of a suite as the pipeline would hand them to the worker, on a CPU or a card of some capability."""

from pathlib import Path

from nightbench.model.run import TorchRecord
from nightbench.workloads.suite import load_cases

CAPABILITIES = {"cpu": None, "V100": [7, 0], "T4": [7, 5], "A100": [8, 0], "H100": [9, 0]}


def cases_on(card, suite, *assignments, only=()):
    device, probed = "cpu" if card == "cpu" else "cuda", TorchRecord(capability=CAPABILITIES[card])
    cases = load_cases([suite], assignments, only, Path(__file__).parent)
    return [case.workload.fit(case, device, probed) for case in cases]


def params_on(card, suite, *assignments):
    """Of the last case, which is never a baseline that a recipe brought along."""
    return cases_on(card, suite, *assignments)[-1].params
