"""Suites that are written for another harness. Their cases are known only inside the environment under test."""

import dataclasses
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from nightbench.base.masking import mask
from nightbench.envs.jobs import Job
from nightbench.model.run import Reading, Status
from nightbench.specs.documents import ScalarText
from nightbench.workloads.base import Case, Measurement, Suite, SuiteFile, Text
from nightbench.workloads.placeholders import UsersWorkload, filled_variables, placeholders_in

if TYPE_CHECKING:
    from nightbench.workloads.context import CaseContext

Fill = Callable[[str], str]


class HarnessFile(SuiteFile):
    cwd: str = "{project}"


@dataclass(frozen=True)
class ListedCase(Case):
    """One benchmark. Until they are listed, a plain `Case` stands for all of one cell of the matrix."""

    entry: Mapping[str, Any] = field(default_factory=dict)  # as the worker listed it. With an `error`, it cannot run
    imports: tuple[Path, ...] = ()  # where the project's own code is
    scratch: Path = Path()  # shared by the cases of one listing


class Harness(UsersWorkload):
    needs_torch = False
    job: ClassVar[str]

    @abstractmethod
    def words(self, suite: Suite) -> dict[str, list[str]]:
        """The job's arguments that come from the suite. They may hold placeholders."""

    @abstractmethod
    def reading(self, case: ListedCase, run: Callable[..., Measurement]) -> Measurement | Reading:
        """`run` takes further arguments for the job, and runs it."""

    def placeholders(self, suite: Suite, params: Mapping[str, Any]) -> set[str]:
        words = [word for group in self.words(suite).values() for word in group]
        return placeholders_in((*words, _file(suite).cwd, *suite.file.env.values())) - set(params)

    def variables(self, case: Case) -> dict[str, str]:
        return {}  # they are passed on with their placeholders filled in

    def other_names(self, case: Case) -> list[str]:
        """So that `--only test_add` picks `tests/bench.py::test_add[8]`, and `--only time_add` `ops.time_add(8)`."""
        if not isinstance(case, ListedCase):
            return []
        name = case.entry["name"]
        bare = re.split(r"[\[(]", name)[0]
        start = bare.rfind("::") + 2 if "::" in bare else bare.rfind(".") + 1
        return [name, bare, bare[start:], name[start:]]

    def cwd(self, case: Case, fill: Fill) -> Path:
        return (case.suite.folder / fill(_file(case.suite).cwd)).resolve()

    def arguments(self, case: ListedCase, fill: Fill) -> dict[str, Any]:
        words = {name: list(map(fill, group)) for name, group in self.words(case.suite).items()}
        places = {
            "cwd": str(self.cwd(case, fill)),
            "imports": list(map(str, case.imports)),
            "scratch": str(case.scratch),
        }
        return words | {"places": places}

    def measure(self, case: Case, context: "CaseContext") -> Measurement:
        assert isinstance(case, ListedCase)
        if error := case.entry.get("error"):
            with context.log.open("a", encoding="utf-8", errors="replace") as log:
                log.write(mask(f"{case.entry.get('output', error)}\n"))
            return Measurement(Status.FAILED, error)
        fill = self.filler(case, context, case.params)
        variables = filled_variables(case, fill)
        own = dataclasses.replace(context, interpreter=context.interpreter.with_variables(variables))

        def run(**further: Any) -> Measurement:
            arguments = self.arguments(case, fill) | {"entry": dict(case.entry), **further}
            return own.run_alone(Job.create(context.runtime.guard, self.job, arguments))

        found = self.reading(case, run)
        if isinstance(found, Measurement):
            return found
        return Measurement(found.status, found.error, found.metrics, {"unread": found.unread} if found.unread else {})


def _file(suite: Suite) -> HarnessFile:
    assert isinstance(suite.file, HarnessFile)
    return suite.file


def is_unlisted(case: Case) -> bool:
    return isinstance(case.workload, Harness) and not isinstance(case, ListedCase)


class PytestFile(HarnessFile):
    benchmarks: Text | list[Text] = []
    args: list[ScalarText] = []


class PytestBenchmarkWorkload(Harness):
    version = 1
    suite_file = PytestFile
    job = "pytest_suite"

    def words(self, suite: Suite) -> dict[str, list[str]]:
        file = suite.file
        assert isinstance(file, PytestFile)
        return {"paths": [file.benchmarks] if isinstance(file.benchmarks, str) else file.benchmarks, "args": file.args}

    def packages(self, case: Case) -> list[str]:
        return ["pytest>=7", "pytest-benchmark"]

    def reading(self, case: ListedCase, run: Callable[..., Measurement]) -> Measurement | Reading:
        from nightbench.formats.readers.report import add, fail

        ran, reading = run(), Reading()
        if ran.status == "failed":
            fail(reading, str(ran.error))  # pytest has caught the exception, so only its text shows a lack of memory
        elif ran.status == "ok":
            add(reading, "time", ran.details["rounds"], "s")
        else:
            return ran
        return reading


class AsvFile(HarnessFile):
    benchmarks: Text = "benchmarks"


class AsvWorkload(Harness):
    version = 1
    suite_file = AsvFile
    job = "asv_suite"

    def words(self, suite: Suite) -> dict[str, list[str]]:
        assert isinstance(suite.file, AsvFile)
        return {"paths": [suite.file.benchmarks]}

    def packages(self, case: Case) -> list[str]:
        return ["asv-runner", "pympler"]  # without pympler, `mem_` benchmarks are left out in silence

    def reading(self, case: ListedCase, run: Callable[..., Measurement]) -> Measurement | Reading:
        from nightbench.formats.readers.asv import take_result

        # As in asv, `setup_cache` has a process of its own, which keeps it out of the peak memory.
        is_due = (cache := case.entry["cache"]) and not (case.scratch / cache / "cache.pickle").exists()
        if is_due and (ran := run(only_cache=True)).status != "ok":
            return ran
        if (ran := run()).status != "ok":
            return ran
        reading, (result, samples, unit) = Reading(), map(ran.details.get, ("result", "samples", "unit"))
        take_result(reading, case.entry["benchmark"], result, samples, unit)
        return reading
