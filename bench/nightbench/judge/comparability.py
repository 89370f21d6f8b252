"""What differs between two sides beside their code, and whether their numbers can still be compared."""

from collections.abc import Iterator
from dataclasses import dataclass

from nightbench.model import units
from nightbench.model.run import CaseRecord, Run


@dataclass(frozen=True)
class Sides:
    base: Run
    head: Run

    @property
    def were_measured_together(self) -> bool:
        return self.base.group == self.head.group

    def obstacle(self, base: CaseRecord, head: CaseRecord, metric: str) -> str | None:
        """Whoever measures two sides together has chosen how they differ, so only stored runs must agree in all."""
        unlike = _unlike(self.base, base, self.head, head)
        if unlike and (self._hardware_differs(base, head) or not self.were_measured_together):
            return "; ".join(filter(None, (_devices(base, head), self._builds(), unlike)))
        if not self.were_measured_together and self._one_environment() and (pythons := self._pythons()):
            return pythons
        versions = _against("the workload's version", base.workload_version, head.workload_version)
        old, new = (entry.metrics[metric].unit for entry in (base, head))
        if units.factor(old, new) is None:
            return versions or f"the unit is {old or 'unknown'} against {new or 'unknown'}, which do not convert"
        return versions

    def differences(self, base: CaseRecord, head: CaseRecord) -> Iterator[str]:
        """Those that a reader of the verdict should know of."""
        threads = (self.base.threads(base), self.head.threads(head))
        on_cpu = head.device == "cpu"
        yield from filter(
            None, (self._builds(), self._pythons(), on_cpu and _against("the number of threads", *threads))
        )

    def _hardware_differs(self, base: CaseRecord, head: CaseRecord) -> bool:
        return self.base.hardware(base) != self.head.hardware(head)

    def _one_environment(self) -> bool:
        old, new = ((run.environment.name, run.interpreter_places()) for run in (self.base, self.head))
        return old == new

    def _pythons(self) -> str | None:
        return _against("Python", self.base.environment.minor_python, self.head.environment.minor_python)

    def _builds(self) -> str | None:
        return _against("torch's build", _build_of(self.base), _build_of(self.head))


def _against(what: str, old: object, new: object) -> str | None:
    return f"{what} is {old} against {new}" if old and new and old != new else None


def _devices(base: CaseRecord, head: CaseRecord) -> str | None:
    return _against("the device", (base.device or "").upper(), (head.device or "").upper())


def _build_of(run: Run) -> str | None:
    if not (torch := run.environment.torch):
        return None
    local = str(torch.version).partition("+")[2]
    return f"CUDA {torch.cuda}" if torch.cuda else local if local.startswith(("rocm", "xpu")) else "CPU"


def _unlike(base: Run, base_case: CaseRecord, head: Run, head_case: CaseRecord) -> str | None:
    """Why the two entries cannot be compared, if so. Their interpreters may differ: that is often the question."""
    sides = ((base, base_case), (head, head_case))
    old, new = (run.hardware(case) or "unknown" for run, case in sides)
    if old != new:
        return f"the hardware is {old} against {new}"
    if head_case.device == "cpu":
        before, after = (run.threads(case) for run, case in sides)
        return f"the number of threads is {before} against {after}" if before and after and before != after else None
    first, second = base.accelerator, head.accelerator
    return f"the accelerator is {first} against {second}" if first and second and first != second else None
