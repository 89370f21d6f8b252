"""The `asv` workload: each benchmark, with each combination of its parameters, is a case."""

from collections.abc import Callable

from nightbench.model.run import Reading
from nightbench.workloads.base import Case, Measurement, Suite, Text
from nightbench.workloads.harness import Harness, HarnessFile, ListedCase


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
