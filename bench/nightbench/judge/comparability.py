"""What differs between two sides beside their code, and whether their numbers can still be compared."""

from collections.abc import Iterator
from dataclasses import dataclass

from nightbench.model import conditions, units
from nightbench.model.run import CaseRecord, RunRecord


@dataclass(frozen=True)
class Sides:
    base: RunRecord
    head: RunRecord

    @property
    def were_measured_together(self) -> bool:
        return self.base["group"] == self.head["group"]

    def obstacle(self, base: CaseRecord, head: CaseRecord, metric: str) -> str | None:
        """Whoever measures two sides together has chosen how they differ, so only stored runs must agree in all."""
        unlike = conditions.unlike(self.base, base, self.head, head)
        if unlike and (self._hardware_differs(base, head) or not self.were_measured_together):
            return "; ".join(filter(None, (_devices(base, head), self._builds(), unlike)))
        if not self.were_measured_together and self._one_environment() and (pythons := self._pythons()):
            return pythons
        versions = _against("the workload's version", base.get("workload_version"), head.get("workload_version"))
        old, new = (entry["metrics"][metric]["unit"] for entry in (base, head))
        if units.factor(old, new) is None:
            return versions or f"the unit is {old or 'unknown'} against {new or 'unknown'}, which do not convert"
        return versions

    def differences(self, base: CaseRecord, head: CaseRecord) -> Iterator[str]:
        """Those that a reader of the verdict should know of."""
        threads = (conditions.threads_of(self.base, base), conditions.threads_of(self.head, head))
        on_cpu = head.get("device") == "cpu"
        yield from filter(
            None, (self._builds(), self._pythons(), on_cpu and _against("the number of threads", *threads))
        )

    def _hardware_differs(self, base: CaseRecord, head: CaseRecord) -> bool:
        return conditions.hardware_of(self.base, base) != conditions.hardware_of(self.head, head)

    def _one_environment(self) -> bool:
        old, new = ((run["environment"]["name"], conditions.interpreter_places(run)) for run in (self.base, self.head))
        return old == new

    def _pythons(self) -> str | None:
        return _against("Python", conditions.python_of(self.base), conditions.python_of(self.head))

    def _builds(self) -> str | None:
        return _against("torch's build", _build_of(self.base), _build_of(self.head))


def _against(what: str, old: object, new: object) -> str | None:
    return f"{what} is {old} against {new}" if old and new and old != new else None


def _devices(base: CaseRecord, head: CaseRecord) -> str | None:
    return _against("the device", base.get("device", "").upper(), head.get("device", "").upper())


def _build_of(run: RunRecord) -> str | None:
    if not (torch := run["environment"].get("torch")):
        return None
    local = str(torch.get("version")).partition("+")[2]
    return f"CUDA {torch['cuda']}" if torch.get("cuda") else local if local.startswith(("rocm", "xpu")) else "CPU"
