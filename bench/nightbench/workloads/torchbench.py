"""The `torchbench` and `torchbench-dynamo` workloads: TorchBench's own runner, in a checkout."""

import shlex
import shutil
from itertools import pairwise
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from nightbench.base import files
from nightbench.base.errors import BadInput, suggest
from nightbench.guard.command import Finished
from nightbench.model.run import Reading, Status
from nightbench.specs.documents import Model
from nightbench.workloads.base import Case, CaseContext, Measurement, Suite, Workload
from nightbench.workloads.outputs import measurement_from_files

_OUTPUT = ".userbenchmark"
_MODEL_FLAGS = ("--models", "--model", "-m", "--only")


def _splits(text: str) -> str:
    shlex.split(text)
    return text


_Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
_Arguments = Annotated[str, AfterValidator(_splits)]


class Parameters(Model):
    userbenchmark: _Name = "test_bench"
    args: _Arguments = ""
    install: _Arguments = ""


class TorchBenchWorkload(Workload):
    parameters: ClassVar[type[Model]] = Parameters

    def models(self, case: Case) -> list[str]:
        """The models that the set-up must install. An empty list stands for all."""
        if case.params["install"]:
            return shlex.split(case.params["install"].replace(",", " "))
        words = [part for word in shlex.split(case.params["args"]) for part in word.split("=", 1)]
        return [model.strip() for flag, names in pairwise(words) if flag in _MODEL_FLAGS for model in names.split(",")]

    def check_case(self, case: Case, has_checkout: bool) -> None:
        if not has_checkout:
            raise BadInput(f"{case.suite.path}: TorchBench needs a [checkout] table in the suite or the env spec")

    def suite_for(self, cases: list[Case]) -> Suite:
        """Installing every model takes hours, so `{models}` in the set-up stands for those that will run."""
        suite, wanted = cases[0].suite, [self.models(case) for case in cases]
        if not (checkout := suite.file.checkout):
            return suite
        models = sorted({model for names in wanted for model in names}) if all(wanted) else []
        setup = [[w for word in line for w in (models if word == "{models}" else [word])] for line in checkout.setup]
        return suite.with_keys(checkout=checkout.model_copy(update={"setup": setup}))

    def measure(self, case: Case, context: CaseContext) -> Measurement:
        words = shlex.split(case.params["args"])
        arguments = [word.replace("{device}", context.device).replace("{out}", str(context.out)) for word in words]
        finished = _run_userbenchmark(case.params["userbenchmark"], arguments, context)
        tables = (path for path in context.out.glob("*.csv") if not path.stem.endswith("_compilation_metrics"))
        paths = sorted(context.out.glob("metrics-*.json")) or sorted(tables)
        whole = measurement_from_files(finished, paths, f"metrics-*.json or CSV file under {_OUTPUT}", context)
        if not context.watch.on_first_gpu:
            drop_gpu_peak_mem(whole.parts)
        return whole


def _run_userbenchmark(name: str, arguments: list[str], context: CaseContext) -> Finished:
    """Whatever it writes under .userbenchmark ends up in the case's folder, also if it fails."""
    assert context.checkout
    known = [path.name for path in (context.checkout / "userbenchmark").glob("[!_.]*/")]
    if name not in known:
        raise BadInput(f"the checkout has no userbenchmark '{name}'. {suggest(name, known)}")
    files.remove(output := context.checkout / _OUTPUT)
    try:
        return context.run([context.python, "run_benchmark.py", name, *arguments], {}, context.checkout)
    finally:
        for folder in filter(Path.is_dir, (output / name, output)):
            shutil.copytree(folder, context.out, symlinks=True, dirs_exist_ok=True)
            files.remove(output / name)


def drop_gpu_peak_mem(readings: list[Reading]) -> None:
    """Removes `gpu_peak_mem`, which TorchBench reads from NVML's first card, whichever card the model ran on."""
    reason = "TorchBench reads the first card, and this case ran on another"
    for reading in readings:
        for name in [name for name in reading.metrics if "gpu_peak_mem" in name]:
            del reading.metrics[name]
            reading.unread[name] = reason
            if not reading.metrics and reading.status is Status.OK:
                reading.status, reading.error = Status.SKIPPED, reason


class DynamoParameters(Model):
    model: _Name = "resnet18"
    mode: Literal["inference", "training"] = "inference"
    precision: Literal["float32", "bfloat16", "float16", "amp"] = "float32"
    args: _Arguments = ""


class TorchBenchDynamoWorkload(TorchBenchWorkload):
    parameters = DynamoParameters

    def models(self, case: Case) -> list[str]:
        return [case.params["model"]]

    def measure(self, case: Case, context: CaseContext) -> Measurement:
        params, table = case.params, context.out / f"dynamo_{case.params['model']}.csv"
        # With no backend named, the runner times nothing.
        flags = ["--performance", "--inductor", f"--{params['mode']}", f"--{params['precision']}"]
        flags += ["--device", context.device, "--only", params["model"], "--output", str(table)]
        finished = _run_userbenchmark("dynamo", [*flags, *shlex.split(params["args"])], context)
        whole = measurement_from_files(finished, [table] if table.is_file() else [], "row of results", context)
        if whole.status is not Status.OK or len(whole.parts) != 1:
            return whole
        row = whole.parts[0]
        if row.status is not Status.OK:
            return Measurement(row.status, f"{row.error}. Its last line: {finished.last_lines(1)}")
        return Measurement(Status.OK, None, row.metrics, {"unread": row.unread, **row.params})
