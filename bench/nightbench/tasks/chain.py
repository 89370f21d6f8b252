"""Runs tasks one after the other under one guard, with one cleanup at the end."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nightbench.base import signals
from nightbench.base.console import Console
from nightbench.base.errors import EnvironmentFailure, Failure, Interrupted, NoRuns, failing_as
from nightbench.base.masking import declare_secret, declare_secrets_in
from nightbench.guard.client import Guard
from nightbench.guard.runtime import Runtime
from nightbench.model.driver import Driver
from nightbench.specs.settings import Settings, load_settings
from nightbench.tasks import guardian
from nightbench.tasks.catalogue import Task
from nightbench.tasks.options import Options


@contextmanager
def guard_apart(state_dir: Path | None, driver: Driver | None = None) -> Iterator[Guard]:
    """A new guard, which cleans up after the block. CleanupIncomplete outranks whatever else has gone wrong."""
    guard = None
    try:
        with signals.deferred(), failing_as(EnvironmentFailure, f"write the undo journal in {state_dir}"):
            guard = Guard(state_dir, guardian.undo_table(driver))
        yield guard
    finally:
        if guard:
            with signals.deferred():
                guard.close().raise_if_incomplete()


@dataclass
class Chain:
    keeps_stdout_free: bool = False  # for the document of a task with --json
    made: list[Path] | None = None  # the runs of the last task that makes any; none before the first
    defaults: dict[str, object] = field(default_factory=dict)  # settings that a task has passed on to later ones
    measured: list[str] = field(default_factory=list)  # the ids of the runs that `bench` has newly measured
    _guard: Guard | None = None

    def __post_init__(self) -> None:
        declare_secrets_in(os.environ)
        self.driver, self._held = guardian.open_driver(), ExitStack()

    def settings_for(self, options: Options) -> Settings:
        """A task's --results is passed on, so that later tasks find the run that it stores."""
        settings = load_settings(self.defaults | options.given())
        if "results" in options.given():
            self.defaults["results"] = settings.remote_results or str(settings.results)
        for name in re.findall(r"\$\{(\w+)\}", " ".join(settings.notify)):
            declare_secret(os.environ.get(name))
        options.check(settings)
        return settings.model_copy(update={"judged_metrics": list(getattr(options, "metric", ()))})

    def guard(self, settings: Settings) -> Guard:
        with signals.deferred():
            self._guard = self._guard or self._held.enter_context(guard_apart(settings.state_dir, self.driver))
        return self._guard

    def perform(self, task: Task[...], options: Options, is_followed: bool) -> Any:
        """Returns the task's document."""
        console, document = Console(self.keeps_stdout_free or options.needs_stdout), None
        try:
            settings = self.settings_for(options)
            with self._guarded(options, settings) as guard:
                for process in guard.beside:
                    if process.ended:
                        console.warn(f"{process.command.argv[0]}, started beside the chain, {process.ended.ending}")
                runtime = Runtime(settings, console, guard, self.driver)
                document = self._call(task, options, Call(runtime, self, is_followed))
        except (Failure, Interrupted) as ending:
            document = ending.result
            if options.makes_runs and not ending.result:
                self.made = []
            raise
        finally:
            with signals.deferred():
                console.end_group()
                if options.json and document is not None:
                    console.document(document, options.json_indent)
        return document

    def _call(self, task: Task[...], options: Options, call: "Call") -> Any:
        try:
            return task.function(options, call)
        except NoRuns:
            if options.plan and self.made is not None:
                return call.show_plan({task.name: ["work on the run that this chain would make"]})
            raise
        finally:
            if options.plan and options.makes_runs:
                self.made = []

    @contextmanager
    def _guarded(self, options: Options, settings: Settings) -> Iterator[Guard]:
        if options.plan or options.changes_nothing:
            with guard_apart(None) as guard:
                yield guard
            return
        guard = self.guard(settings)
        try:
            yield guard
        finally:
            with signals.deferred():
                guard.end_task()

    def close(self) -> None:
        with signals.deferred():
            self._guard = None
            self._held.close()


@dataclass(frozen=True)
class Call:
    """What a task's function is handed beside its options."""

    runtime: Runtime
    chain: Chain
    is_followed: bool  # by other steps of its chain

    def runs_named(self, name: str) -> list[Path]:
        """A run's id, its folder, or `latest`. In a chain that is what the chain has made, such as a swap's two."""
        from nightbench.history.access import stored_run

        if name != "latest" or self.chain.made is None:
            return [stored_run(name, self.runtime)]
        if not self.chain.made:
            raise NoRuns("`latest` is the run that this chain made, and it has made none")
        return self.chain.made

    def with_latest(self, word: str | None) -> str | None:
        """For a word that may name a run or something else."""
        return str(self.runs_named(word)[-1]) if word == "latest" and self.chain.made is not None else word

    def show_plan(self, steps: dict[str, list[str]]) -> dict[str, object]:
        console = self.runtime.console
        for title, lines in steps.items():
            if lines:
                console.step(f"Plan: {title}")
                console.say("\n".join(lines))
        console.line("Nothing was changed.")
        return {"plan": steps}
