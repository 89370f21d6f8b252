"""All tasks. A new one is a class in flags.py, a function in this folder, and a line below."""

import pkgutil
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, cast

from nightbench.tasks import flags
from nightbench.tasks.options import Options

Keywords = ParamSpec("Keywords")


class Task(Generic[Keywords]):
    """On an instance of `Tasks`, it is a method whose keywords are the options' fields."""

    def __init__(self, options: Callable[Keywords, Options], module: str) -> None:
        """`module` has a function of the task's name. It is imported when the task runs, which keeps listing quick."""
        self.options, self._module = cast(type[Options], options), module

    def function(self, options: Options, call: object) -> Any:
        return pkgutil.resolve_name(self._function)(options, call)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self._function = name.replace("_", "-"), f"nightbench.tasks.{self._module}:{name}"

    def __get__(self, tasks: "Tasks", owner: type) -> Callable[Keywords, Any]:
        return lambda *arguments, **keywords: tasks._perform(self, self.options(*arguments, **keywords))


class Tasks:
    init = Task(flags.Init, "setup")
    doctor = Task(flags.Doctor, "setup")
    schema = Task(flags.Schema, "setup")
    bench = Task(flags.Bench, "bench")
    download = Task(flags.Download, "checkpoints")
    convert = Task(flags.Convert, "checkpoints")
    tune_gpu = Task(flags.TuneGpu, "machine")
    reset_gpu = Task(flags.ResetGpu, "machine")
    upload = Task(flags.Upload, "history")
    compare = Task(flags.Compare, "comparisons")
    check = Task(flags.Check, "check")
    bisect = Task(flags.Bisect, "comparisons")
    report = Task(flags.Report, "report")
    ingest = Task(flags.Ingest, "history")
    matrix = Task(flags.Matrix, "cells")
    submit = Task(flags.Submit, "cells")
    merge = Task(flags.Merge, "cells")
    explain = Task(flags.Explain, "comparisons")
    triage = Task(flags.Triage, "triage")
    runs = Task(flags.Runs, "history")
    exclude = Task(flags.Exclude, "history")
    prune = Task(flags.Prune, "history")
    selftest = Task(flags.Selftest, "setup")
    cleanup = Task(flags.Cleanup, "machine")

    def _perform(self, task: Task[...], options: Options) -> Any:
        raise NotImplementedError


TASKS: dict[str, Task[...]] = {task.name: task for task in vars(Tasks).values() if isinstance(task, Task)}
