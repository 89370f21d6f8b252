"""All tasks. A new one is a class in flags.py, a function in this folder, and a line below."""

import pkgutil
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, cast

from nightbench.tasks import flags
from nightbench.tasks.options import Options

Keywords = ParamSpec("Keywords")


class Task(Generic[Keywords]):
    """On an instance of `Tasks`, it is a method whose keywords are the options' fields."""

    def __init__(self, options: Callable[Keywords, Options], function: str) -> None:
        """`function` is MODULE:NAME in this folder. It is imported when the task runs, which keeps listing quick."""
        self.options, self._function = cast(type[Options], options), function

    def function(self, options: Options, call: object) -> Any:
        return pkgutil.resolve_name(f"nightbench.tasks.{self._function}")(options, call)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name.replace("_", "-")

    def __get__(self, tasks: "Tasks", owner: type) -> Callable[Keywords, Any]:
        return lambda *arguments, **keywords: tasks._perform(self, self.options(*arguments, **keywords))


class Tasks:
    init = Task(flags.Init, "setup:init")
    doctor = Task(flags.Doctor, "setup:doctor")
    schema = Task(flags.Schema, "setup:schema")
    bench = Task(flags.Bench, "bench:bench")
    download = Task(flags.Download, "checkpoints:download")
    convert = Task(flags.Convert, "checkpoints:convert")
    tune_gpu = Task(flags.TuneGpu, "machine:tune_gpu")
    reset_gpu = Task(flags.ResetGpu, "machine:reset_gpu")
    upload = Task(flags.Upload, "history:upload")
    compare = Task(flags.Compare, "comparisons:compare")
    check = Task(flags.Check, "check:check")
    bisect = Task(flags.Bisect, "comparisons:bisect")
    report = Task(flags.Report, "report:report")
    ingest = Task(flags.Ingest, "history:ingest")
    matrix = Task(flags.Matrix, "cells:matrix")
    submit = Task(flags.Submit, "cells:submit")
    merge = Task(flags.Merge, "cells:merge")
    explain = Task(flags.Explain, "comparisons:explain")
    triage = Task(flags.Triage, "triage:triage")
    runs = Task(flags.Runs, "history:runs")
    exclude = Task(flags.Exclude, "history:exclude")
    prune = Task(flags.Prune, "history:prune")
    selftest = Task(flags.Selftest, "setup:selftest")
    cleanup = Task(flags.Cleanup, "machine:cleanup")

    def _perform(self, task: Task[...], options: Options) -> Any:
        raise NotImplementedError


TASKS: dict[str, Task[...]] = {task.name: task for task in vars(Tasks).values() if isinstance(task, Task)}
