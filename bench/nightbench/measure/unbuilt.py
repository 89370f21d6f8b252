"""A night whose environment does not build is stored as a failed run, so that its silence is seen."""

from collections.abc import Sequence

from nightbench.base.errors import EnvironmentFailure, Failure, RunFailure, failing_as
from nightbench.envs.swap import BASE, SWAPPED
from nightbench.formats.destination import Destination
from nightbench.history import store
from nightbench.measure.plan import Plan
from nightbench.measure.runs import new_record
from nightbench.measure.upload import upload_runs
from nightbench.model.run import RunStatus, Status


def store_unbuilt(
    plan: Plan, failure: EnvironmentFailure, destinations: Sequence[Destination], beside: str | None = None
) -> list[str]:
    """Returns the ids. `beside` is the run of a swap's first variant, where only the second did not build."""
    runtime, name = plan.runtime, plan.spec.name if plan.spec else "python"
    variants = [SWAPPED] if beside else [BASE, SWAPPED] if plan.spec and plan.spec.swap_install else [None]
    error, folders = f"the environment did not build: {failure}", []
    try:
        with failing_as(RunFailure, f"store results in {runtime.settings.results}"):
            for variant in variants:
                record = new_record(plan, name, variant)
                beside = record.group = beside or record.id
                record.status, record.error, record.finished = RunStatus.FAILED, error, store.timestamp()
                for case in record.cases:
                    case.status, case.error = Status.FAILED, error.partition("\n")[0]
                store.write_run(record, runtime.settings.results)
                folders.append(runtime.settings.results / record.id)
        upload_runs(folders, [to for to in destinations if to.options.format == "native"], runtime)
    except Failure as lesser:
        runtime.console.warn(str(lesser))
    return [folder.name for folder in folders]
