"""What the jobs for pytest-benchmark and asv share. Given an `entry`, they run it. Without one, they list all."""

from __future__ import annotations

import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import protocol, sampling, timing

Clock = Callable[[], float]


def enter(places: dict[str, Any], paths: list[str]) -> list[dict[str, Any]]:
    """Goes to the project, and makes its code importable. If a path is missing, returns the listing that says so."""
    wanted = [places["cwd"], *(os.path.join(places["cwd"], path.partition("::")[0]) for path in paths)]
    if missing := [path for path in wanted if not os.path.exists(path)]:
        return mistake(f"there is no {missing[0]}. `benchmarks` starts at `cwd`, by default the project's root")
    os.chdir(places["cwd"])
    sys.path[:0] = places["imports"]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*places["imports"], os.environ.get("PYTHONPATH")]))
    return []


def listed(list_all: Callable[[], list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Each entry learns whether torch may be imported ahead of it, in a template.

    Not if the benchmarks prepare for that import, as by setting OMP_NUM_THREADS or by bringing their own torch.
    """

    def surroundings() -> object:
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        return variables, timing.usable_cores()

    before, usual = surroundings(), importlib.util.find_spec("torch")
    gc.disable()  # this process only imports
    entries = list_all()
    gc.freeze()
    is_usual = usual and usual.origin == getattr(sys.modules.get("torch"), "__file__", None)
    return [entry | {"shares_torch": bool(is_usual) and surroundings() == before} for entry in entries]


def waiting_for(device: str, clock: Clock) -> Clock:
    """The harness's own clock, read only when the GPU has finished what it was given."""

    def read() -> float:
        timing.finish_queued_work()
        return clock()

    return clock if device == "cpu" else read


def sample_in_turns(timer: Callable[[int], float], max_seconds: float, details: dict[str, Any]) -> list[float]:
    [seconds], sampled = sampling.sample([timer], max_seconds)
    details.update(sampled)
    return seconds


@contextmanager
def turns_for_fixed_calls(details: dict[str, Any]) -> Iterator[Callable[[float], None]]:
    """For a benchmark that says how often it may be called, so that the host cannot stop it sooner.

    Gives the function to tell of each sample's seconds.
    """
    turns = sampling.Turns.begin(lambda elapsed: {"has_enough": False, "must_go_on": True})
    yield turns.add if turns else lambda seconds: None
    details.update(turns.details() if turns else {})


def thaw() -> None:
    """A template has hidden its objects from the collector. The harness's own rounds have always seen them."""
    if not protocol.takes_turns():
        gc.unfreeze()


def record_evidence(work: timing.Work, reset: timing.Work | None = None) -> None:
    """It comes from torch's profiler, so a benchmark that does not import torch has none."""
    if "torch" in sys.modules:
        from . import evidence

        evidence.record(work, next(iter(timing.accelerators()), "cpu"), reset)


def disown_evidence() -> None:
    """The profile's further calls may have failed the case, so the host is to try it without them."""
    if "torch" in sys.modules:
        from . import evidence

        evidence.write({"lacks": {"the profile": "its calls may have failed the case"}})


def never_ran(kind: str, harness: str) -> str:
    return f"the benchmark gives a {kind}, which {harness} never runs. Time a plain function that runs it to its end"


def mistake(error: str) -> list[dict[str, Any]]:
    """A listing that says what is wrong with the suite's file."""
    return [{"name": "", "error": error, "is_mistake": True}]
