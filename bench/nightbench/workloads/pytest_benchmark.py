"""The `pytest-benchmark` workload: each test that uses the `benchmark` fixture is a case."""

from collections.abc import Callable

from nightbench.model.run import Reading
from nightbench.specs.documents import ScalarText
from nightbench.workloads.base import Case, Measurement, Suite, Text
from nightbench.workloads.harness import Harness, HarnessFile, ListedCase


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
