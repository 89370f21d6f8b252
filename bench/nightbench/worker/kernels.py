"""Job: the `kernels` workload. It compiles the Triton kernels that the user's callable would launch."""

from __future__ import annotations

import functools
import importlib.util
import os
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import Any, NamedTuple

from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from . import absent_gpu, evidence, kernel_code, lazy
from .benchmark import Benchmark
from .environment import release_of
from .protocol import Problem

_OLDEST = {"torch": (2, 10), "triton": (3, 5)}
_NO_CONFIGURATION = ("OutOfResources", "CompileTimeAssertionFailure")  # an autotuner passes over these


class Launch(NamedTuple):
    name: str  # with the autotuner's configuration
    kernel: Any = None  # Triton's `CompiledKernel`, unless it has failed
    error: str | None = None
    is_optional: bool = False


class Recorder:
    """Notes each kernel in the place of its launch."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._configuration = ""

    def note(self, kernel: Any) -> None:
        self.launches.append(Launch(kernel.name + self._configuration, kernel))

    def attempt(self, name: str, launch: Callable[[], Any]) -> Any:
        """A kernel that fails is noted too, so that the others are still seen."""
        try:
            return launch()
        except Exception as error:
            if not _is_tritons(error):
                raise
            traceback.print_exc()
            is_optional = bool(self._configuration) and type(error).__name__ in _NO_CONFIGURATION
            self.launches.append(Launch(name + self._configuration, None, _reason(error), is_optional))
            return None

    def try_each(self, configurations: Sequence[Any], is_tuned: bool, launch: Callable[[Any], Any]) -> Any:
        """Returns what the first that works has returned."""
        outer, start, results = self._configuration, len(self.launches), []
        for configuration in configurations:
            self._configuration = outer + (_label(configuration) if is_tuned else "")
            try:
                results.append(launch(configuration))
            finally:
                self._configuration = outer
        if all(each.error for each in self.launches[start:]):
            self.launches[start:] = [each._replace(is_optional=False) for each in self.launches[start:]]
        return next(filter(None, results), None)

    def watch_triton(self) -> None:
        runtime = import_module("triton.runtime")
        jit, tuner = runtime.JITFunction, runtime.Autotuner
        usual = jit.run

        def run(function: Any, *arguments: Any, **options: Any) -> Any:
            launch = functools.partial(usual, function, *arguments, **options)
            return launch() if options.get("warmup") else self.attempt(function.__name__, launch)

        def run_each(own: Any, *arguments: Any, **options: Any) -> Any:
            def launch(configuration: Any) -> Any:
                if configuration.pre_hook:
                    configuration.pre_hook({**own.nargs, **options, **configuration.all_kwargs()})
                return own.fn.run(*arguments, **options, **configuration.all_kwargs())

            own.nargs, is_tuned = dict(zip(own.arg_names, arguments)), len(own.configs) > 1
            configurations = own.prune_configs(options) if is_tuned else own.configs
            own.best_config = configurations[0]
            return self.try_each(configurations, is_tuned, launch)

        jit.run, tuner.run = run, run_each

    def of_inductor(self, tuner: Any) -> None:
        def launch(configuration: Any) -> None:
            kernel = tuner._precompile_config(configuration).kernel
            kernel._init_handles()
            self.note(kernel)

        def attempt(configuration: Any) -> None:
            self.attempt(tuner.fn.__name__, functools.partial(launch, configuration))

        self.try_each(tuner.configs, len(tuner.configs) > 1, attempt)


def _is_tritons(error: Exception) -> bool:
    """Whether it is about the kernel, and not about the launch code. The compiler raises plain errors too."""
    frames = traceback.extract_tb(error.__traceback__)
    return type(error).__module__.startswith("triton.") or any("/triton/compiler/" in each.filename for each in frames)


def _reason(error: BaseException) -> str:
    """With its cause in the first line, where Triton puts a place and an excerpt."""
    if type(error).__name__ == "OutOfResources":
        unfit: Any = error
        return (
            f"it does not fit the card: its {unfit.name} would be {unfit.required:,}, and the limit is {unfit.limit:,}"
        )
    cause = error
    while cause.__cause__:
        cause = cause.__cause__
    said = getattr(cause, "error_message", None) or str(cause)
    return f"it does not compile: {type(cause).__name__}: {' '.join(said.split())[:300]}\n{error}"[:2000]


def _label(configuration: Any) -> str:
    values = {**configuration.kwargs, "num_warps": configuration.num_warps, "num_stages": configuration.num_stages}
    values |= {"num_ctas": configuration.num_ctas} if configuration.num_ctas > 1 else {}
    values |= {"maxnreg": configuration.maxnreg} if configuration.maxnreg else {}
    return f"[{','.join(f'{key}={kernel_code.as_text(value)}' for key, value in values.items())}]"


def _named(launches: Sequence[Launch]) -> list[Launch]:
    """Each build once. A kernel's first has its name, and a later one also the arguments in which it differs."""
    namesakes: dict[str, dict[object, Launch]] = defaultdict(dict)
    for launch in launches:
        namesakes[launch.name].setdefault(launch.error or launch.kernel.hash, launch)
    found, seen = [], Counter[str]()
    for builds in namesakes.values():
        arguments = [kernel_code.arguments_of(each.kernel) if each.kernel else {} for each in builds.values()]
        for launch, own in zip(builds.values(), arguments):
            apart = [f"{key}={value}" for key, value in own.items() if arguments[0].get(key, value) != value]
            name = f"{launch.name}[{','.join(apart)}]" if apart else launch.name
            seen[name] += 1
            found.append(launch._replace(name=f"{name}#{seen[name]}" if seen[name] > 1 else name))
    return found


def _require_packages() -> None:
    if not importlib.util.find_spec("triton"):
        raise Problem("Triton is not installed. It has wheels only for Linux")
    for name, (major, minor) in _OLDEST.items():
        if release_of(version := import_module(name).__version__) < (major, minor):
            raise Problem(f"this needs {name} {major}.{minor} or later, and {version} is installed")
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise Problem("TRITON_INTERPRET is set, and the interpreter compiles no kernel")


def run(entry: Any, params: Any, seed: int, card: dict[str, Any]) -> dict[str, Any]:
    properties, recorder = absent_gpu.properties_of(card), Recorder()
    _require_packages()
    without_values = absent_gpu.pretend_in_torch(properties)
    absent_gpu.pretend_in_triton(properties, recorder.note)
    recorder.watch_triton()
    absent_gpu.pretend_in_inductor(recorder.of_inductor)
    try:
        with without_values, ExitStack() as stack:
            own = Benchmark(entry, params, seed, "cuda", stack)
            own.restore()
            recorder.launches.clear()
            lazy.finished(own.given["run"](), None)
            launches = _named(recorder.launches)
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        traceback.print_exc()
        raise Problem(
            f"{error.func} needs a tensor's values, and without a GPU there are none. "
            "Work such sizes out from numbers, or from a tensor on the CPU"
        ) from None
    except Exception as error:
        if not (inner := getattr(error, "inner_exception", None)):
            raise
        traceback.print_exc()  # inductor's own first line says nothing
        raise Problem(f"torch.compile fails: {type(inner).__name__}: {str(inner)[:1000]}") from None
    if not launches:
        raise Problem("the callable launches no Triton kernel. torch's own kernels and cuBLAS's are not compiled here")
    built = kernel_code.describe_all({each.name: each.kernel for each in launches if each.kernel})
    evidence.write({"format": evidence.FORMAT, **built})
    facts = {one["name"]: one["facts"] for one in built["kernels"]}
    kernels = [[each.name, facts.get(each.name, {}), each.error, each.is_optional] for each in launches]
    return {"details": {"kernels": kernels}}
