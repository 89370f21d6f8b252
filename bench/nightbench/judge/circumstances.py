"""What may differ between two sides beside their code."""

from enum import StrEnum

from nightbench.model.run import CaseRecord, Run


class Circumstance(StrEnum):
    DEVICE = "the device"
    BUILD = "torch's build"
    HARDWARE = "the hardware"
    ACCELERATOR = "the accelerator"
    THREADS = "the number of threads"
    CPU_CAPABILITY = "the CPU's capability"
    PYTHON = "Python"
    CONDITIONS = "the choice of conditions"
    WORKLOAD = "the workload's version"


# Each kind of device draws other numbers from one seed, and so do two models of GPU.
OF_OUTPUTS = (Circumstance.DEVICE, Circumstance.ACCELERATOR, Circumstance.WORKLOAD)


def must_agree(base: Run, head: Run) -> set[Circumstance]:
    """Whoever measures two sides together has chosen how they differ, so only stored runs must agree in more."""
    found = {Circumstance.HARDWARE, Circumstance.WORKLOAD}
    if base.group != head.group:
        found |= {Circumstance.ACCELERATOR, Circumstance.THREADS, Circumstance.CONDITIONS, Circumstance.CPU_CAPABILITY}
        old, new = ((run.environment.name, run.interpreter_places()) for run in (base, head))
        if old == new:  # between two environments, the Python is often the question
            found.add(Circumstance.PYTHON)
    return found


def unlike(base: Run, old: CaseRecord, head: Run, new: CaseRecord) -> dict[Circumstance, str]:
    """Those that differ, each in words."""
    before, after = _circumstances(base, old), _circumstances(head, new)
    keys = (key for key in before if before[key] and after[key] and before[key] != after[key])
    return {key: f"{key} is {before[key]} against {after[key]}" for key in keys}


def is_same_build(*runs: Run) -> bool:
    """Whether nothing that is known tells their code, packages and variables apart."""

    def build(run: Run) -> object:
        asked = run.request.model_dump(include={"variables", "python", "definitions"})
        return run.source.sha, run.source.untracked, run.environment.packages, asked

    return build(runs[0]) == build(runs[1]) and all(run.source.sha and not run.source.dirty for run in runs)


def _circumstances(run: Run, case: CaseRecord) -> dict[Circumstance, object]:
    """None where it is unknown, or does not bear on the case."""
    build = None
    if torch := run.environment.torch:
        local = torch.version.partition("+")[2]
        build = local if local.startswith(("rocm", "xpu")) else "CPU"
    return {
        Circumstance.DEVICE: case.device and case.device.upper(),
        Circumstance.BUILD: f"CUDA {torch.cuda}" if torch and torch.cuda else build,
        Circumstance.HARDWARE: run.hardware(case) or "unknown",
        Circumstance.ACCELERATOR: None if case.device == "cpu" or case.is_only_compiled else run.accelerator,
        Circumstance.THREADS: run.threads(case) if case.device == "cpu" else None,
        Circumstance.CPU_CAPABILITY: run.cpu_capability if case.device == "cpu" else None,
        Circumstance.PYTHON: run.environment.minor_python,
        Circumstance.CONDITIONS: run.conditions_label(case) or "the default",
        Circumstance.WORKLOAD: case.workload_version,
    }
