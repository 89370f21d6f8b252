"""Runs each variant's cases, compares the two sides of a swap, and closes the runs."""

from nightbench.analysis.verdict import Verdict
from nightbench.checkpoints.source import Source
from nightbench.errors import RunFailure, failing_as
from nightbench.plan import Plan
from nightbench.results.store import OpenRun
from nightbench.runner.cases import CaseRunner
from nightbench.runtime import Runtime
from nightbench.steps.variants import Variant
from nightbench.workloads.base import ModelRef


def measure(
    plan: Plan, variants: list[Variant], runs: list[OpenRun], sources: dict[ModelRef, Source], runtime: Runtime
) -> list[Verdict]:
    runners = [
        CaseRunner(run, v.environment, v.placement, sources, runtime) for v, run in zip(variants, runs, strict=True)
    ]
    verdicts = []
    with failing_as(RunFailure, f"store the results in {runtime.settings.results}"):
        for runner in runners:
            name = runner.environment.variant
            runtime.console.step(f"Cases, {name} variant" if name else "Cases")
            runner.run_unfinished(plan.cases)
        if len(runners) == 2:
            from nightbench.comparison.pairs import compare_after_first_pass

            verdicts = compare_after_first_pass(runners, plan.cases, runtime)
            runs[1].record["verdicts"] = [verdict.as_json() for verdict in verdicts]
        for run in runs:
            run.finish(runtime.console.warnings)
    return verdicts
