"""The chain. Its cleanup is the guard's: see guard/ and docs/cleanup.md."""

from nightbench.gpu.tuning import tuned
from nightbench.plan import Plan, locate_models
from nightbench.runner.placement import check_machine_fits
from nightbench.runtime import Runtime
from nightbench.steps.checkpoints import prepare_cases, prepare_checkpoints
from nightbench.steps.finished import skip_finished
from nightbench.steps.measure import measure
from nightbench.steps.runs import Runs
from nightbench.steps.upload import upload_runs
from nightbench.steps.variants import build_variants
from nightbench.steps.verdict import raise_for_failed_cases, raise_for_verdicts


def run_chain(plan: Plan, runs: Runs, runtime: Runtime) -> None:
    check_machine_fits(plan.spec, plan.selection, runtime)
    sources = locate_models(plan, runtime)
    variants, failed_swap = build_variants(plan, sources, runs.resumed_variant, runtime)
    prepare_checkpoints(sources, variants[0].environment, runtime)
    prepare_cases(plan.runnable, runtime)
    runs.open(variants, sources)

    # After the slow downloads, and before the upload: the GPUs are held for as short a time as can be.
    runtime.console.step("Machine")
    with tuned(variants[0].placement.selection, runtime) as tuning:
        runs.note_tuning(tuning)
        if plan.request.skip_finished:
            skip_finished(runs.opened, runtime)
        verdicts = measure(plan, variants, runs.opened, sources, runtime)

    runs.show(verdicts)
    upload_runs(runs.folders, plan.destinations, runtime)
    if failed_swap:
        raise failed_swap
    raise_for_failed_cases(runs.records())
    raise_for_verdicts(verdicts, runtime.settings.fail_on)
