"""Runs one variant's cases, and closes its run."""

from nightbench.checkpoints.source import Source
from nightbench.errors import RunFailure, failing_as
from nightbench.results.store import OpenRun
from nightbench.runner.cases import CaseRunner
from nightbench.runtime import Runtime
from nightbench.steps.variants import Variant
from nightbench.workloads.base import Case, ModelRef


def measure(
    cases: list[Case], variant: Variant, run: OpenRun, sources: dict[ModelRef, Source], runtime: Runtime
) -> None:
    name = variant.environment.variant
    runtime.console.step(f"Cases, {name} variant" if name else "Cases")
    with failing_as(RunFailure, f"store the results in {run.folder}"):
        CaseRunner(run, variant.environment, variant.placement, sources, runtime).run_unfinished(cases)
        run.add_warnings(runtime.console.warnings)
        run.finish()
