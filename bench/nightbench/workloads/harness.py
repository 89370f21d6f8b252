"""The `pytest-benchmark` and `asv` workloads. Their cases are known only inside the environment under test."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from nightbench.base.masking import mask
from nightbench.envs.jobs import Imports, Job
from nightbench.formats.readers.harnesses import take_asv_result
from nightbench.formats.readers.report import add, fail
from nightbench.model.run import Reading, Status
from nightbench.specs.documents import ScalarText
from nightbench.workloads.base import Case, CaseContext, Measurement, Text
from nightbench.workloads.placeholders import Fill, UsersFile, UsersWorkload, filled_variables


class HarnessFile(UsersFile):
    cwd: str = "{project}"
    benchmarks: Text | list[Text] = []

    def job_arguments(self) -> dict[str, list[str]]:
        """Those that come from the suite. They may hold placeholders."""
        return {"paths": [self.benchmarks] if isinstance(self.benchmarks, str) else self.benchmarks}

    def texts_to_fill(self) -> list[str]:
        return [*chain(*self.job_arguments().values()), self.cwd, *self.env.values()]


class PytestFile(HarnessFile):
    args: list[ScalarText] = []

    def job_arguments(self) -> dict[str, list[str]]:
        return super().job_arguments() | {"args": self.args}


class AsvFile(HarnessFile):
    benchmarks: Text = "benchmarks"


@dataclass(frozen=True)
class ListedCase(Case):
    """One benchmark. Until they are listed, a plain `Case` stands for all of one cell of the matrix."""

    entry: Mapping[str, Any] = field(default_factory=dict)  # the worker's JSON for it. With an `error`, it cannot run
    imports: tuple[Path, ...] = ()  # where the project's own code is
    scratch: Path = Path()  # shared by the cases of one listing


def short_names(name: str) -> list[str]:
    """So that `--only test_add` picks `tests/bench.py::test_add[8]`, and `--only time_add` `ops.time_add(8)`."""
    bare = re.split(r"[\[(]", name)[0]
    start = bare.rfind("::") + 2 if "::" in bare else bare.rfind(".") + 1
    return [name, bare, bare[start:], name[start:]]


class Harness(UsersWorkload):
    needs_torch = False
    job: ClassVar[str]

    @abstractmethod
    def read(self, case: ListedCase, ran: Measurement) -> Reading:
        """Turns the worker's answer into a status and metrics."""

    def variables(self, case: Case) -> dict[str, str]:
        return {}  # `measure` passes them on, with their placeholders filled in

    def other_names(self, case: Case) -> list[str]:
        return short_names(case.entry["name"]) if isinstance(case, ListedCase) else []

    def cwd(self, case: Case, fill: Fill) -> Path:
        return case.path_to(fill(case.suite.file_as(HarnessFile).cwd)).resolve()

    def named_paths(self, case: Case, context: CaseContext) -> list[Path]:
        """The file of a test, or the folder of an asv suite."""
        fill, file = self.filler(case, context, case.params), case.suite.file_as(HarnessFile)
        name = file.benchmarks if isinstance(file, AsvFile) else case.params["benchmark"].partition("::")[0]
        return [(self.cwd(case, fill) / fill(name)).resolve()]

    def arguments(self, case: ListedCase, fill: Fill) -> dict[str, object]:
        given = case.suite.file_as(HarnessFile).job_arguments()
        places = {"cwd": str(self.cwd(case, fill)), "imports": [*map(str, case.imports)], "scratch": str(case.scratch)}
        return {"places": places, **{name: list(map(fill, words)) for name, words in given.items()}}

    def measure(self, case: Case, context: CaseContext) -> Measurement:
        assert isinstance(case, ListedCase)
        if error := case.entry.get("error"):
            with context.log.open("a", encoding="utf-8", errors="replace") as log:
                log.write(mask(f"{case.entry.get('output', error)}\n"))
            return Measurement(Status.FAILED, error)
        fill = self.filler(case, context, case.params)
        context = context.with_variables(filled_variables(case, fill, context.runtime.driver))
        arguments, guard = self.arguments(case, fill) | {"entry": case.entry}, context.runtime.guard
        # As in asv, `setup_cache` has a process of its own, which keeps it out of the peak memory.
        if (cache := case.entry.get("cache")) and not (case.scratch / cache / "cache.pickle").exists():
            ran = context.run_alone(Job.create(guard, self.job, arguments | {"only_cache": True}))
            if ran.status is not Status.OK:
                return ran
        arguments |= {"device": context.device}
        # Only a time is taken in turns. A peak of memory would also count what a template has imported.
        if case.entry.get("is_timed_here", True):
            torch = Imports().modules if case.entry.get("shares_torch") else ()
            ran = context.run_worker(self.job, Imports((*torch, f".{self.job}"), case.imports), **arguments)
        else:
            ran = context.run_alone(Job.create(guard, self.job, arguments))
        found = self.read(case, ran)
        details = ran.details.get("sampled", {}) | ({"unread": found.unread} if found.unread else {})
        return Measurement(found.status, found.error, found.metrics, details, flags=ran.flags)


class PytestBenchmarkWorkload(Harness):
    """Each test that uses the `benchmark` fixture is a case."""

    suite_file = PytestFile
    job = "pytest_suite"

    def packages(self, case: Case) -> list[str]:
        return ["pytest>=7", "pytest-benchmark"]

    def read(self, case: ListedCase, ran: Measurement) -> Reading:
        reading = Reading(status=ran.status, error=ran.error)
        if ran.status is Status.FAILED:
            fail(reading, str(ran.error))  # pytest has caught the exception, so only its text shows a lack of memory
        elif ran.status is Status.OK:
            add(reading, "time", ran.details["rounds"], "s")
        return reading


class AsvWorkload(Harness):
    """Each benchmark, with each combination of its parameters, is a case."""

    suite_file = AsvFile
    job = "asv_suite"

    def packages(self, case: Case) -> list[str]:
        return ["asv-runner", "pympler"]  # without pympler, `mem_` benchmarks are left out in silence

    def read(self, case: ListedCase, ran: Measurement) -> Reading:
        reading, found = Reading(status=ran.status, error=ran.error), ran.details
        if ran.status is Status.OK:
            take_asv_result(reading, case.entry["benchmark"], found["result"], found["samples"], found["unit"])
        return reading


def is_unlisted(case: Case) -> bool:
    return isinstance(case.workload, Harness) and not isinstance(case, ListedCase)
