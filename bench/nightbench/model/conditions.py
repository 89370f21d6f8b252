"""What a case ran on, as far as that decides whether two of its results can be compared."""

import os
import re
from collections import Counter

from nightbench.model.run import CaseRecord, RunRecord


def hardware_of(run: RunRecord, case: CaseRecord | None = None) -> str:
    """The GPUs with their clock policy, or else the CPU."""
    machine = run["machine"]
    if case and case.get("device") == "cpu":
        return str(machine.get("cpu") or "")
    if not machine.get("gpus"):
        return accelerator_of(run) or str(machine.get("cpu") or "")  # torch may use a card that no driver of ours sees
    return f"{gpu_models(run)} ({machine.get('clock_policy')})"


def gpu_models(run: RunRecord) -> str:
    models = Counter(gpu["name"] for gpu in run["machine"].get("gpus") or [])
    return " + ".join(f"{count}x {name}" if count > 1 else name for name, count in sorted(models.items()))


def accelerator_of(run: RunRecord) -> str | None:
    """As torch names it, which also tells a slice of a card from the whole."""
    name: str | None = (run["environment"].get("torch") or {}).get("device_name")
    return name


def threads_of(run: RunRecord, case: CaseRecord | None = None) -> int | None:
    threads: int | None = (case and case.get("threads")) or (run["environment"].get("torch") or {}).get("threads")
    return threads


def python_of(run: RunRecord) -> str | None:
    """As in `3.12`. A new patch release is the same interpreter."""
    found = re.match(r"\d+\.\d+", str(run["environment"].get("python") or ""))
    return found[0] if found else None


def interpreter_places(run: RunRecord) -> list[str]:
    """The folder of a `--python` interpreter. Inside the project it is also given as a relative path, which moves."""
    request, environment = run["request"], run["environment"]
    if not (given := request.get("python")):
        return []
    if re.fullmatch(r"(python|pypy)[\d.t]*", given):  # found on the PATH
        given = environment.get("prefix") or ""
    if not given:
        return []
    cwd = request.get("cwd") or ""
    place = re.sub(r"/bin/[^/]+$", "", os.path.normpath(os.path.join(cwd, given)))
    if minor := python_of(run):
        place = place.replace(environment["python"], minor)  # tool caches have a folder for each patch release
    return [place.removeprefix(f"{cwd}/"), place] if cwd and place.startswith(f"{cwd}/") else [place]


def unlike(base: RunRecord, base_case: CaseRecord, head: RunRecord, head_case: CaseRecord) -> str | None:
    """Why the two entries cannot be compared, if so. Their interpreters may differ: that is often the question."""
    sides = ((base, base_case), (head, head_case))
    old, new = (hardware_of(run, case) or "unknown" for run, case in sides)
    if old != new:
        return f"the hardware is {old} against {new}"
    if head_case.get("device") == "cpu":
        before, after = (threads_of(run, case) for run, case in sides)
        return f"the number of threads is {before} against {after}" if before and after and before != after else None
    first, second = accelerator_of(base), accelerator_of(head)
    return f"the accelerator is {first} against {second}" if first and second and first != second else None
