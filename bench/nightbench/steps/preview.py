"""`bench --plan`: every step of the chain in words."""

from collections.abc import Iterator

from nightbench.checkpoints.prepare import describe_conversion, describe_fetch
from nightbench.envs.build import find_interpreter
from nightbench.envs.preview import preview_environment
from nightbench.errors import GpuFailure, UnfitMachine
from nightbench.gpu.locks import standing_tuning
from nightbench.gpu.targets import describe
from nightbench.gpu.tuning import plan_tuning
from nightbench.plan import Plan, locate_models, surroundings
from nightbench.results.record import UNFINISHED_STATUSES, RunRecord
from nightbench.runner.placement import check_machine_fits
from nightbench.runtime import Runtime
from nightbench.specs.documents import as_text


def preview_chain(plan: Plan, resumed: RunRecord | None, runtime: Runtime) -> dict[str, list[str]]:
    try:
        check_machine_fits(plan.spec, plan.selection, runtime)
    except UnfitMachine as unfit:
        runtime.console.warn(f"this machine would not run it: {unfit}")
    sources = locate_models(plan, runtime)
    if plan.spec:
        environment = list(preview_environment(plan.spec, plan.needs, surroundings(plan, sources, runtime), runtime))
    else:
        environment = [f"use {find_interpreter(str(plan.request.python)).python} as it is"]
    done = (
        {(c["suite"], c["name"]) for c in resumed["cases"] if c["status"] not in UNFINISHED_STATUSES} if resumed else ()
    )
    return {
        "environment": environment,
        "checkpoints": [say(source) for source in sources.values() for say in (describe_fetch, describe_conversion)],
        "machine": list(_tuning(plan, runtime)),
        "cases": [
            f"{case.title}, for up to {case.timeout:g} s: "
            + " ".join(f"{key}={as_text(value)}" for key, value in case.params.items() if value is not None)
            for case in plan.cases
            if (case.suite.name, case.name) not in done
        ],
        "results": [f"store in {runtime.settings.results}", *(f"upload to {to}" for to in plan.destinations)],
        "cleanup": ["end every child process, restore what was tuned, remove temporary files"],
    }


def _tuning(plan: Plan, runtime: Runtime) -> Iterator[str]:
    if runtime.settings.tune == "off":
        yield "tune nothing: --tune off"
        return
    try:
        targets = plan_tuning(plan.selection, runtime)
    except GpuFailure as failure:
        if runtime.settings.tune == "require":
            raise
        yield f"go on untuned: {failure}"
        return
    for gpu, target in targets.items():
        if note := standing_tuning(runtime.settings.lock_dir, gpu.uuid):
            yield f"leave {gpu} as tune-gpu set it: {describe(note['settings'])}"
        else:
            yield "; ".join([f"set {gpu} to persistence mode, {describe(target.settings)}", *target.reasons])
