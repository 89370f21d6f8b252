"""The two sides of a comparison: what each word means, and how a side gets ready to be measured."""

import dataclasses
import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from nightbench.analysis.verdict import Verdict
from nightbench.checkpoints.source import Source
from nightbench.comparison.pairs import IsClear, Pairing, clear_beyond
from nightbench.comparison.worktrees import git, lend_spec_files, lend_suite, on_own_code, project_at, resolve_ref
from nightbench.envs.swap import BASE
from nightbench.errors import BadInput, EnvironmentFailure, RunFailure, failing_as
from nightbench.gpu.tuning import tuned
from nightbench.plan import DEFAULT_ENV, BenchRequest, Plan, locate_models, make_plan, requested_suites
from nightbench.results.record import RunRecord
from nightbench.runner.cases import CaseRunner
from nightbench.runner.placement import check_machine_fits
from nightbench.runtime import Runtime
from nightbench.specs.documents import is_path
from nightbench.specs.envspec import load_envspec, read_spec_file
from nightbench.specs.suite import load_suite
from nightbench.steps.checkpoints import prepare_cases, prepare_checkpoints
from nightbench.steps.runs import Runs
from nightbench.steps.variants import Variant, build_variants
from nightbench.workloads.base import ModelRef


@dataclass(frozen=True)
class SideSpec:
    label: str
    request: BenchRequest
    commit: str | None = None  # none for the working tree
    variant: str = BASE  # of a spec that has a swap


def parse_side(word: str | None, request: BenchRequest, runtime: Runtime) -> SideSpec:
    """`request` holds the flags that both sides share."""
    if word is None:
        return SideSpec("the working tree", request)
    kind, _, name = word.partition(":")
    if kind == "date":
        return SideSpec(word, dataclasses.replace(request, date=name))
    if kind == "git":
        return SideSpec(word, request, resolve_ref(name, runtime))
    path = Path(word).expanduser()
    if (os.access(path, os.X_OK) and path.is_file() and path.suffix != ".toml" and path.name != "lock") or (
        path / "bin/python"
    ).exists():
        return SideSpec(word, dataclasses.replace(request, env=None, python=word))
    try:
        read_spec_file(word, runtime.settings.root)
    except BadInput:
        if git(runtime, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{word}^{{commit}}"):
            raise BadInput(f"there is no env spec '{word}'. For the commit of that name, write git:{word}") from None
        if is_path(word) or not (word.startswith("python") and shutil.which(word)):
            raise
        return SideSpec(word, dataclasses.replace(request, env=None, python=word))
    return SideSpec(word, dataclasses.replace(request, env=word, python=None))


@dataclass(frozen=True)
class Side:
    label: str
    plan: Plan
    runtime: Runtime
    variant: Variant
    sources: dict[ModelRef, Source]


class Workbench:
    """Builds sides that all run the head's suite."""

    def __init__(self, head: SideSpec, runtime: Runtime) -> None:
        self._runtime = runtime
        self._roots: dict[str | None, Path] = {None: runtime.settings.root}
        self._suites = []
        for name in requested_suites(head.request, runtime.settings.root):
            source = self._root(head.commit)
            own = Path(name).absolute()
            here = runtime.settings.root
            there = str(source / own.relative_to(here)) if is_path(name) and own.is_relative_to(here) else name
            try:
                self._suites.append((load_suite(there, source), source))
            except BadInput:
                self._suites.append((load_suite(name, here), here))  # not committed yet

    def _root(self, commit: str | None) -> Path:
        if commit not in self._roots:
            assert commit
            self._roots[commit] = project_at(commit, self._runtime)
        return self._roots[commit]

    def build(self, spec: SideSpec) -> Side:
        here, root = self._runtime.settings.root, self._root(spec.commit)
        runtime = dataclasses.replace(self._runtime, settings=dataclasses.replace(self._runtime.settings, root=root))
        # The working tree is the user's, and is never written to.
        suites = [str(s.path if root == here else lend_suite(s, source, root)) for s, source in self._suites]
        env = None if spec.request.python else str(read_spec_file(spec.request.env or DEFAULT_ENV, here)[0])
        if env and spec.commit:
            lend_spec_files(load_envspec(env, here), here, root)
        runtime.console.step(f"Side {spec.label}")
        plan = make_plan(dataclasses.replace(spec.request, env=env, suites=suites), runtime)
        check_machine_fits(plan.spec, plan.selection, runtime)
        sources = locate_models(plan, runtime)
        [variant], _ = build_variants(
            plan, sources, spec.variant if plan.spec and plan.spec.swap_install else None, runtime
        )
        if spec.commit:
            environment = on_own_code(variant.environment, spec.commit, root, self._runtime)
            variant = dataclasses.replace(variant, environment=environment)
        prepare_checkpoints(sources, variant.environment, runtime)
        prepare_cases(plan.runnable, runtime)
        return Side(spec.label, plan, runtime, variant, sources)


def require_one_torch(base: Side, head: Side) -> None:
    versions = [side.variant.environment.inventory.packages.get("torch") for side in (base, head)]
    is_own = any(side.plan.spec and side.plan.spec.torch and side.plan.spec.torch.projects for side in (base, head))
    if versions[0] != versions[1] and not is_own:
        raise EnvironmentFailure(
            f"two commits need one torch, and got {versions[0]} and {versions[1]}. Pin it in the spec"
        )


def measure_sides(
    base: Side, head: Side, purpose: str, is_clear: IsClear | None = None
) -> tuple[list[Verdict], list[RunRecord]]:
    """Under one clock lock. Each side is stored as a run."""
    runtime, sides = head.runtime, {"base": base, "head": head}
    with ExitStack() as stack:
        all_runs: list[Runs] = []
        for name, side in sides.items():
            all_runs.append(runs := Runs(side.plan, {}, side.runtime, purpose=purpose))
            stack.push(lambda _, ending, __, runs=runs: runs.release(ending))
            named = dataclasses.replace(
                side.variant, environment=dataclasses.replace(side.variant.environment, variant=name)
            )
            runs.open([named], side.sources, all_runs[0].opened[0].record["group"] if name == "head" else None)
        runners = [
            CaseRunner(runs.opened[0], side.variant.environment, side.variant.placement, side.sources, side.runtime)
            for runs, side in zip(all_runs, sides.values(), strict=True)
        ]
        selection = max(
            (side.variant.placement.selection for side in sides.values()), key=lambda chosen: len(chosen.gpus)
        )
        runtime.console.step(f"Pairs of {base.label} and {head.label}")
        with (
            tuned(selection, runtime) as tuning,
            failing_as(RunFailure, f"store the results in {runtime.settings.results}"),
        ):
            for runs in all_runs:
                runs.note_tuning(tuning)
            pairing = Pairing(
                runners,
                [base.plan.cases, head.plan.cases],
                runtime,
                is_clear or clear_beyond(runtime.settings.min_change),
            )
            pairing.first_round()
            verdicts = pairing.go_on()
            for runner in runners:
                runner.run.finish(runtime.console.warnings)
    return verdicts, [runner.run.record for runner in runners]
