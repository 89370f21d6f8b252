"""Decides on which cards and device each case runs, and proves that the environment's torch works there."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nightbench.base.errors import BadInput
from nightbench.envs.build import check_torch
from nightbench.envs.environment import Environment
from nightbench.envs.jobs import Imports
from nightbench.guard.runtime import Runtime
from nightbench.machine.host import CpuClaim, LoadWatch
from nightbench.machine.other_processes import Neighbours, Patience
from nightbench.machine.selection import VISIBLE, Selection, exclusive, named_in, select_gpus
from nightbench.machine.watch import GpuSampler, MachineWatch
from nightbench.model.driver import Driver, Gpu, Tuning
from nightbench.model.run import TorchRecord
from nightbench.specs.documents import as_text
from nightbench.specs.envspec import EnvSpec
from nightbench.workloads.base import Case

_ORDER = "CUDA_DEVICE_ORDER"


def _cards_of(case: Case, driver: Driver) -> Selection | None:
    """Those that its suite's [env] names, if it does. None on a machine without any."""
    if (text := case.suite.file.env.get(VISIBLE)) is None or not driver.inventory().gpus:
        return None
    for name, value in case.params.items():
        text = text.replace(f"{{{name}}}", as_text(value))
    return named_in(text, f"{case.suite.path}: [env]", driver)


def choose_gpus(cases: list[Case], spec: EnvSpec | None, runtime: Runtime) -> Selection:
    """By the flags, and by the CUDA_VISIBLE_DEVICES of the shell, of the suites and of the env spec."""
    settings, driver = runtime.settings, runtime.driver
    # A command may use several GPUs, if the user has said which are theirs. Our workloads say how many.
    has_commands = not all(case.workload.needs_torch for case in cases)
    count = max((case.workload.gpu_count(case) for case in cases), default=1)
    selection = select_gpus(runtime, None if has_commands and VISIBLE in os.environ else count)
    if settings.device == "cpu" or not driver.inventory().gpus:
        return selection
    is_named = bool(settings.gpus) or ":" in settings.device
    is_limited = is_named or VISIBLE in os.environ
    asked = [(case, cards) for case in cases if (cards := _cards_of(case, driver))]
    for case, cards in asked:
        if is_limited and not set(cards.gpus) <= set(allowed := select_gpus(runtime).gpus):
            own, ours = (", ".join(map(str, gpus)) or "no GPU" for gpus in (cards.gpus, allowed))
            raise BadInput(
                f"{case.suite.path}: [env] {VISIBLE} puts the case on {own}, but this run has {ours}. "
                "Remove it from the suite, or name that card with --gpus"
            )
    wanted = Selection.union([cards for _, cards in asked])
    hides_all = asked and len(asked) == len(cases) and not wanted.gpus
    if hides_all or (wanted.gpus and not is_named):
        return wanted
    if spec and VISIBLE in spec.file.env and not is_limited:
        named = named_in(spec.file.env[VISIBLE], f"{spec.path}: [env]", driver)
        return named if has_commands else replace(named, gpus=named.gpus[:count])
    return replace(selection, may_be_a_client=has_commands)


@dataclass(frozen=True)
class Placement:
    driver: Driver
    selection: Selection
    torch: TorchRecord | None  # what the probe saw; None where no case needs torch
    in_container: list[Gpu] | None  # the cards that the environment's container was given, if it has one
    commands_get_indexes: bool

    # Known once the cards are taken.
    tunings: Mapping[Gpu, Tuning] = field(default_factory=dict)
    usual_clocks: Mapping[str, float] = field(default_factory=dict)  # by the case's title
    cpu_claim: CpuClaim | None = None

    @property
    def device(self) -> str:
        """Where torch computes."""
        return (self.torch and self.torch.device) or "cpu"

    def device_for(self, case: Case) -> str:
        if case.workload.stays_on_cpu(case) or ((own := _cards_of(case, self.driver)) and not own.gpus):
            return "cpu"
        if self.selection.gpus and not case.workload.needs_torch:
            return "cuda"
        return self.device

    @property
    def foreign_card(self) -> TorchRecord | None:
        """Where torch computes on a card that our driver does not see."""
        return self.torch if self.device != "cpu" and not self.selection.gpus else None

    def cards_for(self, case: Case) -> Selection:
        if self.device_for(case) != "cuda":
            return Selection()
        return _cards_of(case, self.driver) or self.selection

    def variables(self, case: Case) -> dict[str, str]:
        cards = self.cards_for(case)
        if self.device_for(case) == "cpu" and self.driver.inventory().gpus:
            return self.driver.variables([])  # it must not wander onto a GPU that it has not locked
        # Some programs cannot read a UUID. Our workers find their card by it.
        wants_indexes = self.commands_get_indexes or case.suite.file.env.keys() & {_ORDER, VISIBLE}
        if cards.gpus and wants_indexes and not (case.workload.needs_torch or cards.has_mig):
            return self.driver.variables([str(self._index_of(gpu)) for gpu in cards.gpus])
        return cards.variables(self.driver)

    def _index_of(self, gpu: Gpu) -> int:
        return sum(other.index < gpu.index for other in self.in_container) if self.in_container else gpu.index

    def watch(self, case: Case, runtime: Runtime) -> MachineWatch:
        """Waits until no one else computes on the case's cards, and begins to watch them."""
        gpus, contained, patience = self.cards_for(case).gpus, self.in_container is not None, Patience(runtime)
        usual = self.usual_clocks.get(case.title)
        samplers = [
            GpuSampler(Neighbours(gpu, self.driver, contained), self.tunings.get(gpu, Tuning()), usual, patience)
            for gpu in gpus
        ]
        load = LoadWatch(contained, self.cpu_claim if self.device_for(case) == "cpu" else None, case.suite.pinning.cpus)
        return MachineWatch(samplers, load, on_first_gpu=not gpus or self._index_of(gpus[0]) == 0)


def place(environment: Environment, cases: list[Case], selection: Selection, runtime: Runtime) -> Placement:
    version, spec = environment.inventory.packages.get("torch", ""), environment.spec
    in_container = [*selection.gpus, *selection.spares] if environment.interpreter.container else None
    # vLLM up to 0.22 reads CUDA_VISIBLE_DEVICES as numbers.
    indexes = "vllm" in environment.inventory.packages or bool(spec and _ORDER in spec.file.env)
    # A build from source names no maker in its version, so on a machine with only an AMD card it counts as AMD's.
    has_only_amd = os.path.exists("/dev/kfd") and not runtime.driver.inventory().gpus
    is_foreign = re.search(r"\+.*(rocm|xpu)", version) or (has_only_amd and "+git" in version)
    if is_foreign and selection.gpus:
        selection = Selection(why_none=f"torch {version} is not built for NVIDIA's GPUs")
    torch = None
    if any(case.workload.needs_torch for case in cases) or environment.installs_torch or is_foreign:
        torch = _probe(environment, cases, selection, runtime)
        if torch.device == "cpu" and selection.gpus and all(case.workload.needs_torch for case in cases):
            runtime.console.say(f"torch {torch.version} has no CUDA, so the GPU is left alone")
            selection = Selection(why_none=f"torch {torch.version} was built without CUDA")
        elif torch.device != "cpu" and not selection.gpus:
            runtime.console.warn(
                f"{torch.device_name} is neither tuned nor sampled: nightbench does that only for the NVIDIA cards "
                "that NVML shows. Its cases get series of their own"
            )
            selection = Selection(why_none=f"NVML does not show {torch.device_name}")
    return Placement(runtime.driver, selection, torch, in_container, indexes)


def shared_imports(cases: list[Case], runtime: Runtime) -> Imports | None:
    """Those of a template that can serve the probe, and then the cases."""
    return Imports() if runtime.settings.fork and any(case.workload.needs_torch for case in cases) else None


def _probe(environment: Environment, cases: list[Case], selection: Selection, runtime: Runtime) -> TorchRecord:
    device = runtime.settings.device.partition(":")[0]
    cpu_build = environment.inventory.packages.get("torch", "").endswith("cpu")
    if cpu_build and not any(case.workload.needs_torch for case in cases):
        device = "cpu"
    elif device == "auto" and selection.gpus:
        device = "cpu" if cpu_build else "cuda-if-built"
    elif device == "auto" and selection.is_hidden:
        device = "cpu"
    imports = shared_imports(cases, runtime)
    # Even one small operation would flag another run's case as having shared its GPU.
    with exclusive(Selection() if device == "cpu" else selection, runtime) as taken:
        variables = (taken if taken.gpus else selection).variables(runtime.driver)
        return TorchRecord.model_validate(check_torch(environment, device, variables, runtime, imports)).without("file")
