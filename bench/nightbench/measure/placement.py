"""Decides where cases run, and proves that the environment's torch works there."""

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nightbench.base.errors import BadInput
from nightbench.envs.environment import Environment
from nightbench.envs.verify import check_torch
from nightbench.guard.runtime import Runtime
from nightbench.machine.drivers import driver
from nightbench.machine.load import CpuClaim, LoadWatch
from nightbench.machine.other_processes import Company, Patience
from nightbench.machine.selection import VISIBLE, Selection, exclusive, named_in, select_gpus
from nightbench.machine.tuning import Tuning
from nightbench.machine.watch import GpuSampler, MachineWatch
from nightbench.model.driver import Gpu
from nightbench.specs.documents import as_text
from nightbench.specs.envspec import EnvSpec
from nightbench.workloads.base import Case
from nightbench.workloads.placeholders import UsersWorkload


def cards_of(case: Case) -> Selection | None:
    """Those that its suite's [env] names, if it does. None on a machine without any."""
    if (text := case.suite.file.env.get(VISIBLE)) is None or not driver.inventory().gpus:
        return None
    for name, value in case.params.items():
        text = text.replace(f"{{{name}}}", as_text(value))
    return named_in(text, f"{case.suite.path}: [env]")


def choose_gpus(cases: list[Case], runtime: Runtime, spec: EnvSpec | None = None) -> Selection:
    settings = runtime.settings
    # A command may use several GPUs, if the user has said which are theirs. Our workloads say how many.
    has_commands = not all(case.workload.needs_torch for case in cases)
    count = max((case.workload.gpu_count(case) for case in cases), default=1)
    selection = select_gpus(settings, runtime.console, has_commands and VISIBLE in os.environ, count)
    if settings.device == "cpu" or not driver.inventory().gpus:
        return selection
    is_named = bool(settings.gpus) or ":" in settings.device
    asked = [(case, cards) for case in cases if (cards := cards_of(case)) is not None]
    wanted = Selection.union([cards for _, cards in asked])
    if is_named or VISIBLE in os.environ:
        allowed = selection if is_named else select_gpus(settings, runtime.console, all_visible=True)
        for case, cards in asked:
            _require_among(allowed, cards, case)
    hides_all = asked and len(asked) == len(cases) and not wanted.gpus
    if hides_all or (wanted.gpus and not is_named):
        return wanted
    if spec and VISIBLE in spec.file.env and not is_named and VISIBLE not in os.environ:
        named = named_in(spec.file.env[VISIBLE], f"{spec.path}: [env]")
        return named if has_commands else dataclasses.replace(named, gpus=named.gpus[:count], names=named.names[:count])
    return dataclasses.replace(selection, may_be_a_client=has_commands)


def _require_among(allowed: Selection, cards: Selection, case: Case) -> None:
    if not set(cards.names) <= set(allowed.names):
        raise BadInput(
            f"{case.suite.path}: [env] {VISIBLE} puts the case on {', '.join(map(str, cards.gpus))}, but this run has "
            f"{', '.join(map(str, allowed.gpus)) or 'no GPU'}. Remove it from the suite, or name that card with --gpus"
        )


_ORDER = "CUDA_DEVICE_ORDER"


@dataclass(frozen=True)
class Placement:
    selection: Selection
    torch: dict[str, Any] | None  # what the probe saw; None where no case needs torch
    in_container: list[Gpu] | None = None  # the cards that the environment's container was given, if it has one
    commands_get_indexes: bool = False

    # Known once the cards are taken.
    tuning: Tuning = field(default_factory=Tuning)
    usual_clocks: Mapping[str, float] = field(default_factory=dict)  # by the case's title
    cpu_claim: CpuClaim | None = None

    def device_for(self, case: Case) -> str:
        if case.workload.stays_on_cpu(case) or ((own := cards_of(case)) is not None and not own.gpus):
            return "cpu"
        if self.selection.gpus and not case.workload.needs_torch:
            return "cuda"
        device = str(self.torch["device"]) if self.torch else "cpu"
        return "cpu" if device == "xpu" and not isinstance(case.workload, UsersWorkload) else device

    def _cards_for(self, device: str, case: Case | None) -> Selection:
        if device != "cuda":
            return Selection()
        return (case and cards_of(case)) or self.selection

    def variables(self, device: str, case: Case | None = None) -> dict[str, str]:
        cards = self._cards_for(device, case)
        if not cards.names:
            # A CPU case must not wander onto a GPU that it has not locked.
            return driver.variables([]) if device == "cpu" and driver.inventory().gpus else {}
        if case and self._wants_indexes(case) and not cards.has_mig:
            return driver.variables([str(self._index_of(gpu)) for gpu in cards.gpus])
        return cards.variables()

    def _wants_indexes(self, case: Case) -> bool:
        """Some programs cannot read a UUID. Our workers find their card by it."""
        asks = _ORDER in case.suite.file.env or cards_of(case) is not None
        return not case.workload.needs_torch and (asks or self.commands_get_indexes)

    def _index_of(self, gpu: Gpu) -> int:
        return sum(other.index < gpu.index for other in self.in_container) if self.in_container else gpu.index

    def watch(self, case: Case, device: str, runtime: Runtime) -> MachineWatch:
        """Waits until no one else computes on the case's cards, and begins to watch them."""
        cards, contained, patience = self._cards_for(device, case), self.in_container is not None, Patience(runtime)
        samplers = []
        for gpu in cards.gpus:
            company, tuning = Company(gpu, cards.instance_of(gpu), contained), self.tuning.settings.get(gpu.uuid, {})
            samplers.append(GpuSampler(company, company.settled(patience), tuning, self.usual_clocks.get(case.title)))
        load = LoadWatch(contained, self.cpu_claim if device == "cpu" else None)
        return MachineWatch(samplers, load, on_first_gpu=not cards.gpus or self._index_of(cards.gpus[0]) == 0)


def place(environment: Environment, cases: list[Case], selection: Selection, runtime: Runtime) -> Placement:
    packages, spec = environment.inventory.packages, environment.spec
    in_container = [*selection.gpus, *selection.spares] if environment.interpreter.container else None
    # vLLM up to 0.22 reads CUDA_VISIBLE_DEVICES as numbers.
    indexes = "vllm" in packages or bool(spec and _ORDER in spec.file.env)
    is_foreign = _is_for_other_gpus(packages)
    if is_foreign and selection.gpus:
        selection = Selection(why_none=f"torch {packages['torch']} is not built for NVIDIA's GPUs")
    torch = None
    if any(case.workload.needs_torch for case in cases) or environment.installs_torch or is_foreign:
        torch = _probe(environment, cases, selection, runtime)
        if torch["device"] == "cpu" and selection.gpus and all(case.workload.needs_torch for case in cases):
            runtime.console.say(f"torch {torch['version']} has no CUDA, so the GPU is left alone")
            selection = Selection(why_none=f"torch {torch['version']} was built without CUDA")
        elif torch["device"] != "cpu" and not selection.gpus:
            _warn_of_unwatched(torch, runtime)
            selection = Selection(why_none=f"NVML does not show {torch['device_name']}")
    return Placement(selection, torch, in_container, indexes)


def _is_for_other_gpus(packages: Mapping[str, str]) -> bool:
    """A build from source names no maker in its version, so a machine with only an AMD card counts too."""
    if "torch" not in packages:
        return False
    has_only_amd = os.path.exists("/dev/kfd") and not driver.inventory().gpus
    return bool(re.search(r"\+.*(rocm|xpu)", packages["torch"])) or (has_only_amd and "+git" in packages["torch"])


def _probe(environment: Environment, cases: list[Case], selection: Selection, runtime: Runtime) -> dict[str, Any]:
    device = runtime.settings.device.partition(":")[0]
    cpu_build = environment.inventory.packages.get("torch", "").endswith("cpu")
    if cpu_build and not any(case.workload.needs_torch for case in cases):
        device = "cpu"
    elif device == "auto" and selection.gpus:
        device = "cpu" if cpu_build else "cuda-if-built"
    elif device == "auto" and selection.is_hidden:
        device = "cpu"
    # Even one small operation would flag another run's case as having shared its GPU.
    with exclusive(Selection() if device == "cpu" else selection, runtime) as taken:
        return check_torch(environment, device, (taken if taken.gpus else selection).variables(), runtime)


def _warn_of_unwatched(torch: Mapping[str, Any], runtime: Runtime) -> None:
    text = (
        f"{torch['device_name']} is neither tuned nor sampled, and other runs do not wait for it: nightbench does "
        "that only for the NVIDIA cards that NVML shows. Its cases get series of their own"
    )
    if torch["device"] == "xpu":
        text += ". Only `function` and `command` suites run on it, and the others on the CPU"
    runtime.console.warn(text)
