"""The `compare` and `bisect` tasks."""

import dataclasses
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from nightbench.analysis import search, shifts
from nightbench.analysis.history import costs_of
from nightbench.analysis.verdict import Verdict, differing_packages
from nightbench.cli.lifecycle import Call
from nightbench.comparison.bisecting import Bisection, Progress, list_candidates
from nightbench.comparison.commits import commit_range
from nightbench.comparison.judging import compare_runs
from nightbench.comparison.sides import SideSpec, Workbench, measure_sides, parse_side, require_one_torch
from nightbench.comparison.worktrees import git
from nightbench.envs.swap import BASE, SWAPPED
from nightbench.errors import BadInput, RunFailure
from nightbench.guard.leftovers import finish_earlier_cleanups
from nightbench.plan import BenchRequest, make_plan, requested_suites
from nightbench.publish.history import complete_run, sync_history
from nightbench.report.verdicts import describe_packages, show_verdicts
from nightbench.results import store
from nightbench.results.record import RunRecord
from nightbench.results.series import load_histories, setting_of
from nightbench.runtime import Runtime
from nightbench.specs.envspec import read_spec_file
from nightbench.steps.verdict import raise_for_verdicts


def _run_named(word: str | None, runtime: Runtime) -> Path | None:
    if word and not word.startswith(("date:", "git:")):
        if word == "latest" or word[:8].isdecimal():
            return store.find_run(word, runtime.settings.results)
        with suppress(BadInput):
            return store.find_run(word, runtime.settings.results)
    return None


def compare(call: Call) -> None:
    flags, runtime = call.flags, call.runtime
    sync_history(runtime.settings)
    folders = [_run_named(flags[name], runtime) for name in ("base", "head")]
    if folders[0] and folders[1] and not flags["suite"]:
        runs = [store.read_run(folders[0]), store.read_run(folders[1])]
        verdicts = _compare_stored(runs[0], runs[1], runtime)
    else:
        base, head = _sides(flags, folders, runtime)
        if call.only_plans:
            _show_plan(base, head, call)
            return
        finish_earlier_cleanups(runtime.guard, runtime.settings.state_dir, runtime.console)
        workbench = Workbench(head, runtime)
        sides = workbench.build(base), workbench.build(head)
        if base.request == head.request and base.commit != head.commit:
            require_one_torch(*sides)
        verdicts, runs = measure_sides(*sides, "compare")
        runtime.console.line(f"The runs {runs[0]['id']} and {runs[1]['id']} are stored in {runtime.settings.results}")
    if verdicts:
        show_verdicts(verdicts, runtime.console)
    runtime.console.document(
        {"verdicts": [v.as_json() for v in verdicts], "base": runs[0]["id"], "head": runs[1]["id"]}
    )
    if not verdicts:
        raise RunFailure("there is nothing to compare: no case ran on either side with a metric that has a direction")
    raise_for_verdicts(verdicts, runtime.settings.fail_on)


def _compare_stored(base: RunRecord, head: RunRecord, runtime: Runtime) -> list[Verdict]:
    histories = {
        h.key: h
        for h in load_histories(runtime.settings.results, runtime.console.warn)
        if h.setting == setting_of(base)
    }

    def noise_of(key: str, metric: str) -> tuple[float, int]:
        points = histories[key].points if key in histories else []
        values = [p.values[metric] for p in points if metric in p.values and not p.flags and p.run.id != head["id"]][
            -30:
        ]
        return (shifts.noise(costs_of(values, None)) if values else 0.0), len(values)

    return compare_runs(base, head, runtime.settings.min_change, noise_of)


def _sides(flags: dict[str, Any], folders: list[Path | None], runtime: Runtime) -> tuple[SideSpec, SideSpec]:
    request, root = BenchRequest.from_flags(flags), runtime.settings.root
    if not flags["base"]:
        if flags["head"] or not request.env or not read_spec_file(request.env, root)[1].swap:
            raise BadInput("compare needs --base, or else --env alone with a spec that has a [swap]")
        return SideSpec(BASE, request), SideSpec(SWAPPED, request, variant=SWAPPED)
    sides = []
    for word, folder in zip((flags["base"], flags["head"]), folders, strict=True):
        if folder:
            complete_run(folder, runtime.settings, ["lock"])
            locked = dataclasses.replace(request, env=str(folder / "lock"), python=None)
            sides.append(
                SideSpec(folder.name, locked, variant=SWAPPED if store.read_run(folder)["variant"] == SWAPPED else BASE)
            )
        else:
            sides.append(parse_side(word, request, runtime))
    return sides[0], sides[1]


def _show_plan(base: SideSpec, head: SideSpec, call: Call) -> None:
    from nightbench.steps.preview import preview_chain

    suites, steps = requested_suites(head.request, call.runtime.settings.root), {}
    for name, side in (("base", base), ("head", head)):
        preview = preview_chain(
            make_plan(dataclasses.replace(side.request, suites=suites), call.runtime), None, call.runtime
        )
        steps[f"{name} ({side.label})"] = [f"check out {side.commit}"] * bool(side.commit) + preview["environment"]
    pairs = f"in random order, until each case is clear or {call.runtime.settings.budget:g} s are spent"
    call.show_plan(steps | {key: preview[key] for key in ("checkpoints", "machine", "cases")} | {"pairs": [pairs]})


def bisect(call: Call) -> None:
    flags, runtime = call.flags, call.runtime
    if not (flags["good"] and flags["bad"]):
        raise BadInput("bisect needs --good and --bad: two days, or two git:REF")
    request = BenchRequest.from_flags(flags)
    candidates = list_candidates(flags["good"], flags["bad"], request, runtime)
    progress = Progress.load(candidates, request, runtime.settings.results)
    if call.only_plans:
        steps = math.ceil(math.log2(len(candidates) - 1))
        lines = [f"{name}: {progress.marks[name]}" if name in progress.marks else name for name in candidates]
        call.show_plan({f"build the two ends, then about {steps} of the others": lines})
        return
    finish_earlier_cleanups(runtime.guard, runtime.settings.state_dir, runtime.console)
    Bisection(candidates, request, progress, runtime).run()
    _show_culprit(candidates, progress, runtime)
    progress.path.unlink()


def _show_culprit(candidates: list[str], progress: Progress, runtime: Runtime) -> None:
    low, high = search.bounds(candidates, progress.marks)
    good, bad = (progress.step(candidates[index]) for index in (low, high))
    packages = differing_packages(good["packages"], bad["packages"])
    link = commit_range(good["torch_commit"], bad["torch_commit"]) if "torch" in packages else None
    untested = candidates[low + 1 : high]
    lines = [
        f"{title}: {step['side']}" + (f" (torch {step['packages']['torch']})" if "torch" in step["packages"] else "")
        for title, step in (("Last good", good), ("First bad", bad))
    ]
    if bad["side"].startswith("git:"):
        lines.append(f"  {git(runtime, 'log', '-1', '--format=%s', bad['side'].removeprefix('git:'))}")
    lines += [f"It may also be one of these, which could not be tested: {', '.join(untested)}"] * bool(untested)
    lines.append(f"Packages that differ: {describe_packages(packages) or 'none'}")
    if link:
        note = (
            ""
            if link["branch"] == "main"
            else " (on the nightly branch: each commit's message names its commit on main)"
        )
        lines.append(f"PyTorch commits: {link['url']}{note}")
    runtime.console.line("\n".join(["", *lines]))
    tried = [
        {"side": name, "mark": mark, "reason": progress.steps[name]["reason"]} for name, mark in progress.marks.items()
    ]
    result = {"last_good": good, "first_bad": bad, "untested": untested, "packages": packages, "commits": link}
    runtime.console.document(result | {"traced": progress.target, "steps": tried})
