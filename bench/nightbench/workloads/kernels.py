"""The `kernels` workload: what Triton compiles for a GPU that need not be there."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nightbench.base.errors import BadInput, suggest
from nightbench.model.metrics import EXACT, OF_KERNELS
from nightbench.model.run import Metric, Reading, Status
from nightbench.specs.documents import validate
from nightbench.workloads.base import Case, CaseContext, Measurement, Suite, TimedParameters
from nightbench.workloads.function import EntryWorkload
from nightbench.workloads.placeholders import server_of


class Card(NamedTuple):
    """A common one of its architecture. Only `shared` is the same for all; launch code may size a grid by the rest."""

    name: str
    shared: int  # the most bytes that a block may have
    processors: int
    threads: int  # of each processor
    gigabytes: int
    cache_megabytes: int


CARDS = {
    "sm_75": Card("Tesla T4", 64 << 10, 40, 1024, 16, 4),
    "sm_80": Card("NVIDIA A100", 163 << 10, 108, 2048, 80, 40),
    "sm_86": Card("NVIDIA A10", 99 << 10, 72, 1536, 24, 6),
    "sm_89": Card("NVIDIA L40S", 99 << 10, 142, 1536, 48, 96),
    "sm_90": Card("NVIDIA H100", 227 << 10, 132, 2048, 80, 50),
    "sm_100": Card("NVIDIA B200", 227 << 10, 148, 2048, 180, 126),
    "sm_103": Card("NVIDIA B300", 227 << 10, 148, 2048, 268, 126),
    "sm_120": Card("NVIDIA GeForce RTX 5090", 99 << 10, 170, 1536, 32, 96),
}


def _arch(given: object, where: str) -> str:
    """`SM90`, `sm_90a`, `9.0` and `90` are all sm_90."""
    if given is None:
        raise BadInput(f"{where}: 'arch' is missing. Name the GPU to compile for in [params], as in arch = \"sm_90\"")
    found = re.fullmatch(r"(?:sm[_-]?)?(\d+)\.?(\d)[af]?", str(given).strip().lower())
    if (arch := f"sm_{found[1]}{found[2]}" if found else "") not in CARDS:
        raise BadInput(f"{where}: unknown arch {given!r}. {suggest('', CARDS)}")
    return arch


def _seed(params: Mapping[str, Any], where: str) -> int:
    return validate(TimedParameters, {key: params[key] for key in params.keys() & {"seed"}}, where, "parameter").seed


class KernelsWorkload(EntryWorkload):
    only_compiles = True
    reserved_parameters = ("arch", "seed")

    def check_params(self, params: Mapping[str, Any], suite: Suite, where: str) -> dict[str, Any]:
        if server_of(suite):
            raise BadInput(f"{suite.path}: a `kernels` suite launches nothing, so it takes no [server]")
        _seed(params, where)
        return super().check_params({**params, "arch": _arch(params.get("arch"), where)}, suite, where)

    def case_name(self, axes: Mapping[str, object], params: Mapping[str, Any]) -> str:
        return super().case_name({key: params[key] for key in axes}, params)

    def packages(self, case: Case) -> list[str]:
        return ["triton"]

    def stays_on_cpu(self, case: Case) -> bool:
        return True

    def measure(self, case: Case, context: CaseContext) -> Measurement:
        arch = case.params["arch"]
        measurement = replace(context, minds_stops=False).run_worker(
            "kernels",
            entry=self.entry(case, context),
            params=self.filled(case, context, case.params),
            seed=_seed(case.params, case.title),
            card=CARDS[arch]._asdict() | {"capability": int(arch.removeprefix("sm_"))},
        )
        parts = [_entry(*kernel) for kernel in measurement.details.pop("kernels", ())]
        if parts and all(part.error for part in parts):
            return replace(measurement, status=Status.FAILED, error=f"{parts[0].name}: {parts[0].error}", parts=parts)
        return replace(measurement, parts=parts)


def _entry(name: str, facts: Mapping[str, int], error: str | None, is_optional: bool) -> Reading:
    """An autotuner passes over a configuration that does not fit, so that one is skipped."""
    if error:
        return Reading(name, status=Status.SKIPPED if is_optional else Status.FAILED, error=error)
    metrics = {
        key: Metric(unit=unit, better="lower", samples=[facts[key]], basis=EXACT) for key, unit in OF_KERNELS.items()
    }
    return Reading(name, metrics=metrics)
