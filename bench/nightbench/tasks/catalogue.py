"""All tasks. A new one is a module in this folder, and a line below."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, cast

from nightbench.tasks import (
    bench,
    bisect,
    check,
    cleanup,
    compare,
    convert,
    doctor,
    download,
    exclude,
    explain,
    ingest,
    init,
    matrix,
    merge,
    prune,
    report,
    reset_gpu,
    runs,
    schema,
    selftest,
    submit,
    triage,
    tune_gpu,
    upload,
)
from nightbench.tasks.options import Options

if TYPE_CHECKING:
    from nightbench.tasks.chain import Call

Keywords = ParamSpec("Keywords")
OptionsT = TypeVar("OptionsT", bound=Options)


class Task(Generic[Keywords]):
    """On an instance of `Tasks`, it is a method whose keywords are the options' fields."""

    def __init__(self, options: Callable[Keywords, OptionsT], function: Callable[[OptionsT, "Call"], Any]) -> None:
        self.options = cast(type[Options], options)
        self.function = cast(Callable[[Options, "Call"], Any], function)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name.replace("_", "-")

    def __get__(self, tasks: "Tasks", owner: type) -> Callable[Keywords, Any]:
        return lambda *arguments, **keywords: tasks._perform(self, self.options(*arguments, **keywords))


class Tasks:
    init = Task(init.Init, init.init)
    doctor = Task(doctor.Doctor, doctor.doctor)
    schema = Task(schema.Schema, schema.schema)
    bench = Task(bench.Bench, bench.bench)
    download = Task(download.Download, download.download)
    convert = Task(convert.Convert, convert.convert)
    tune_gpu = Task(tune_gpu.TuneGpu, tune_gpu.tune_gpu)
    reset_gpu = Task(reset_gpu.ResetGpu, reset_gpu.reset_gpu)
    upload = Task(upload.Upload, upload.upload)
    compare = Task(compare.Compare, compare.compare)
    check = Task(check.Check, check.check)
    bisect = Task(bisect.Bisect, bisect.bisect)
    report = Task(report.Report, report.report)
    ingest = Task(ingest.Ingest, ingest.ingest)
    matrix = Task(matrix.Matrix, matrix.matrix)
    submit = Task(submit.Submit, submit.submit)
    merge = Task(merge.Merge, merge.merge)
    explain = Task(explain.Explain, explain.explain)
    triage = Task(triage.Triage, triage.triage)
    runs = Task(runs.Runs, runs.runs)
    exclude = Task(exclude.Exclude, exclude.exclude)
    prune = Task(prune.Prune, prune.prune)
    selftest = Task(selftest.Selftest, selftest.selftest)
    cleanup = Task(cleanup.Cleanup, cleanup.cleanup)

    def _perform(self, task: Task[...], options: Options) -> Any:
        raise NotImplementedError


TASKS: dict[str, Task[...]] = {task.name: task for task in vars(Tasks).values() if isinstance(task, Task)}
