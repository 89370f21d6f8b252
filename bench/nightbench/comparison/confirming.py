"""`check --confirm`: history raises the suspicion, and pairs measured now decide."""

import dataclasses
import glob
from contextlib import chdir
from pathlib import Path

from nightbench.analysis.verdict import Verdict
from nightbench.comparison.checking import Checked
from nightbench.comparison.sides import SideSpec, Workbench, measure_sides
from nightbench.comparison.worktrees import resolve_ref
from nightbench.envs.swap import BASE
from nightbench.errors import BadInput, CleanupIncomplete, Failure
from nightbench.gpu import nvml
from nightbench.plan import BenchRequest
from nightbench.publish.history import complete_run
from nightbench.results.machine import cpu_model
from nightbench.results.record import RunRecord, title_of
from nightbench.results.series import RunInfo
from nightbench.results.store import read_run
from nightbench.runtime import Runtime
from nightbench.specs.settings import load_settings


def confirm(checks: list[Checked], runtime: Runtime) -> list[Checked]:
    groups: dict[tuple[RunInfo, RunInfo], list[Checked]] = {}
    for checked in checks:
        if checked.verdict.verdict == "regressed" and checked.before:
            groups.setdefault((checked.before, checked.newest), []).append(checked)
    decided: dict[str, Verdict] = {}
    for (before, newest), suspects in groups.items():
        try:
            measured = _measure(before, newest, suspects, runtime)
        except CleanupIncomplete:
            raise
        except Failure as failure:
            measured, why = {}, str(failure).partition("\n")[0]
        else:
            why = "the case did not run on both sides"
        for suspect in (checked.verdict for checked in suspects):
            decided[suspect.series] = _decide(suspect, measured.get((suspect.suite, suspect.case, suspect.metric)), why)
    updated = [
        dataclasses.replace(checked, verdict=decided.get(checked.verdict.series, checked.verdict)) for checked in checks
    ]
    return [c if c.verdict.verdict != "same" else dataclasses.replace(c, acceptance=None) for c in updated]


def _decide(suspect: Verdict, measured: Verdict | None, why_not: str) -> Verdict:
    if measured is None:
        return dataclasses.replace(suspect, reason=f"{suspect.reason}; it could not be measured again: {why_not}")
    figures = dataclasses.replace(
        suspect, ratio=measured.ratio, interval=measured.interval, base=measured.base, head=measured.head
    )
    if measured.verdict == "regressed":
        return dataclasses.replace(figures, reason=f"confirmed: {measured.reason}")
    if measured.verdict in ("same", "improved"):
        return dataclasses.replace(figures, verdict=measured.verdict, reason=f"not confirmed: {measured.reason}")
    if _rules_out(measured, suspect):
        return figures.held_back(f"not confirmed: pairs rule out the suspected ratio of {suspect.ratio:.3f}")
    return dataclasses.replace(suspect, reason=f"{suspect.reason}; pairs neither confirmed nor cleared it")


def _rules_out(measured: Verdict, suspect: Verdict) -> bool:
    if not (measured.interval and suspect.ratio):
        return False
    return suspect.ratio > measured.interval[1] if suspect.better == "lower" else suspect.ratio < measured.interval[0]


def _measure(
    before: RunInfo, newest: RunInfo, suspects: list[Checked], runtime: Runtime
) -> dict[tuple[str, str, str | None], Verdict]:
    assert before.folder and newest.folder
    run = read_run(newest.folder)
    _require_same_hardware(run)
    request = run["request"]
    settings = load_settings(request["flags"])
    remembered = {name: getattr(settings, name) for name in ("device", "installer", "tune", "clocks")}
    runtime = dataclasses.replace(runtime, settings=dataclasses.replace(runtime.settings, **remembered))
    names = {(checked.history.suite, checked.history.name) for checked in suspects}
    entries = [
        run["cases"][case.get("part_of", i)]
        for i, case in enumerate(run["cases"])
        if (case["suite"], case["name"]) in names
    ]
    shared = BenchRequest(
        suites=request["suites"],
        assignments=request["assignments"],
        only=sorted({glob.escape(title_of(e)) for e in entries}),
    )
    # With one clean commit on both sides, the working tree will do, with whatever it does not track.
    differs = before.sha != newest.sha or newest.dirty
    sides = []
    for info in (before, newest):
        assert info.folder
        complete_run(info.folder, runtime.settings, ["lock"])
        commit = resolve_ref(info.sha, runtime) if info.sha and differs and not info.dirty else None
        sides.append(
            SideSpec(
                info.id, dataclasses.replace(shared, env=str(info.folder / "lock")), commit, run["variant"] or BASE
            )
        )
    cwd = Path(request["cwd"])
    with chdir(cwd if cwd.is_dir() and cwd.is_relative_to(runtime.settings.root) else runtime.settings.root):
        workbench = Workbench(sides[1], runtime)
        base, head = map(workbench.build, sides)

        def is_clear(verdicts: list[Verdict]) -> bool:
            wanted = {(c.verdict.suite, c.verdict.case, c.verdict.metric): c.verdict for c in suspects}
            pairs = [(v, wanted[key]) for v in verdicts if (key := (v.suite, v.case, v.metric)) in wanted]
            return all(v.verdict != "inconclusive" or _rules_out(v, suspect) for v, suspect in pairs)

        verdicts, _ = measure_sides(base, head, "compare", is_clear)
    return {(verdict.suite, verdict.case, verdict.metric): verdict for verdict in verdicts}


def _require_same_hardware(run: RunRecord) -> None:
    if not run.get("request"):
        raise BadInput("it was read from another tool's output")
    wanted = [gpu["name"] for gpu in run["machine"]["gpus"]] or [run["machine"]["cpu"]]
    if wanted[0] not in (cpu_model(), *(gpu.name for gpu in nvml.inventory().gpus)):
        raise BadInput(f"it ran on {wanted[0]}, which this machine lacks")
