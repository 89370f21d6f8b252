"""`bench --plan`: every step of the chain in words."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from nightbench.base.errors import GpuFailure, UnfitMachine
from nightbench.checkpoints.convert import describe_conversion
from nightbench.checkpoints.source import describe_fetch
from nightbench.envs.build import find_interpreter, preview_environment
from nightbench.formats.destination import Destination
from nightbench.guard.runtime import Runtime
from nightbench.history.store import read_run
from nightbench.machine.cores import spell_cpus
from nightbench.machine.tuning import describe_plan, plan_tuning, standing_tunings
from nightbench.measure.measure import earlier_runs
from nightbench.measure.plan import Plan, check_plan_fits, locate_models, surroundings
from nightbench.specs.documents import as_text
from nightbench.workloads.base import Case
from nightbench.workloads.placeholders import fill_in, server_of
from nightbench.workloads.server import server_key


def preview_chain(
    plan: Plan, resuming: Path | None = None, destinations: Sequence[Destination] = ()
) -> dict[str, list[str]]:
    runtime, resumed = plan.runtime, read_run(resuming) if resuming else None
    try:
        check_plan_fits(plan)
    except UnfitMachine as unfit:
        runtime.console.warn(f"this machine would not run it: {unfit}")
    sources = locate_models(plan)
    if plan.spec:
        environment = list(preview_environment(plan.spec, plan.needs, surroundings(plan, sources), runtime))
    else:
        environment = [f"use {find_interpreter(str(plan.python)).python} as it is"]
    pinned = {cpu for case in plan.runnable for cpu in case.suite.pinning.cpus}
    done = {(c.suite, c.name) for c in resumed.cases if not c.status.is_unfinished} if resumed else ()
    return {
        "environment": environment,
        "checkpoints": [say(source) for source in sources.values() for say in (describe_fetch, describe_conversion)],
        "machine": [*_tuning(plan, runtime), *([f"take the cores {spell_cpus(pinned)}"] if pinned else [])],
        "servers": list({server_key(case): _server(case) for case in plan.cases if server_key(case)}.values()),
        "cases": [
            f"{case.title}, for up to {case.timeout:g} s: "
            + " ".join(f"{key}={as_text(value)}" for key, value in case.params.items() if value is not None)
            for case in plan.cases
            if (case.suite.name, case.name) not in done
        ],
        "results": [f"store in {runtime.settings.results}", *(f"upload to {to}" for to in destinations)],
        "cleanup": ["end every child process, restore what was tuned, remove temporary files"],
    }


def _server(case: Case) -> str:
    server, values = server_of(case.suite), {key: as_text(value) for key, value in case.params.items()}
    assert server
    return fill_in(f"start {' '.join(server.run)}, and wait for {server.ready}", values)


def _tuning(plan: Plan, runtime: Runtime) -> Iterator[str]:
    if spares := plan.selection.spares:
        first, others = ", ".join(map(str, plan.selection.gpus)), " or ".join(str(gpu.index) for gpu in spares)
        yield f"take {first}; in the place of one that is in use, GPU {others}"
    if runtime.settings.tune == "off":
        yield "tune nothing: --tune off"
        return
    try:
        tunings = plan_tuning(plan.selection, runtime, earlier_runs(runtime))
    except GpuFailure as failure:
        if runtime.settings.tune == "require":
            raise
        yield f"go on untuned: {failure}"
        return
    standing = standing_tunings(plan.selection, runtime)
    yield from (f"leave {gpu} as tune-gpu set it: {note}" for gpu, note in standing.items())
    yield from describe_plan({gpu: tuning for gpu, tuning in tunings.items() if gpu not in standing})
