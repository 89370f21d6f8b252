"""An environment that is ready for cases: its interpreter, how processes start in it, and what is installed."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from nightbench.base.cpus import cpu_info
from nightbench.base.errors import EnvironmentFailure, Failure
from nightbench.base.files import short_digest
from nightbench.base.masking import declare_secrets_in, is_secret, public_variables
from nightbench.envs.container import Container
from nightbench.envs.jobs import STARTUP, WORKER, Imports, Job
from nightbench.guard.client import Guard
from nightbench.guard.command import Command, Finished, Fork, Pinning
from nightbench.guard.runtime import Runtime
from nightbench.model.run import PackageAt
from nightbench.specs.envspec import Checkout, EnvSpec

# These would let code from outside into an environment that we built. With the last one set, every case would spend
# seconds compiling torch, as uv installs no bytecode.
_LEAKS = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE")
_SHELLS_OWN = ("_", "SHLVL", "PWD", "OLDPWD", "NIGHTBENCH_OWNER")
# No import reads these, so forks of one template may differ in them.
_READ_LATER = (
    "NIGHTBENCH_CODE_",
    "NIGHTBENCH_EVIDENCE_FILE",
    "NIGHTBENCH_OUTPUT",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
)
_JOB_SECONDS, _ACTIVATION_SECONDS = 600, 1800


@dataclass(frozen=True)
class Interpreter:
    """A Python under test, on this machine or in a container."""

    python: str
    variables: Mapping[str, str] = field(default_factory=dict)
    secrets: Sequence[str] = ()  # the names of the secret variables that its processes may see
    isolated: bool = True
    container: Container | None = None
    startup: Sequence[Path] = ()  # folders with a sitecustomize.py. They go before whatever PYTHONPATH a process gets
    pinning: Pinning = field(default_factory=Pinning)

    def with_variables(self, variables: Mapping[str, str]) -> Self:
        return replace(self, variables={**self.variables, **variables})

    def with_caches_in(self, folder: Path) -> Self:
        """With compile caches of its own. The user's are never touched."""
        # torch would run code that it compiled for another CPU, and a cache can lie on a shared disk.
        cpu = short_digest([cpu_info("flags", "Features").split(), os.environ.get("ATEN_CPU_CAPABILITY")])
        root = folder / "compile-cache" / cpu
        caches = {"TORCHINDUCTOR_CACHE_DIR": f"{root}/inductor", "TRITON_CACHE_DIR": f"{root}/triton"}
        return self.with_variables(caches)

    def starting_with(self, folder: Path) -> Self:
        return replace(self, startup=[folder, *self.startup])

    def with_secrets(self, names: Sequence[str]) -> Self:
        return replace(self, secrets=[*self.secrets, *names])

    def in_prefix(self, prefix: Path) -> Self:
        """The Python of a venv or conda environment, first on the PATH."""
        path = os.pathsep.join([str(prefix / "bin"), self.variables.get("PATH", os.environ.get("PATH", ""))])
        marker = "CONDA_PREFIX" if (prefix / "conda-meta").is_dir() else "VIRTUAL_ENV"
        variables = {**self.variables, "PATH": path, marker: str(prefix), "PYTHONNOUSERSITE": "1"}
        return replace(self, python=str(prefix / "bin" / "python"), variables=variables)

    def all_variables(self) -> dict[str, str]:
        """What a process gets on this machine: our own variables that may be passed on, and the interpreter's."""
        inherited = public_variables(self.secrets).items()
        return {name: value for name, value in inherited if not (self.isolated and name in _LEAKS)} | {**self.variables}

    def command(
        self, argv: Sequence[str], variables: Mapping[str, str], cwd: Path, without: tuple[str, ...] = ()
    ) -> Command:
        """Variables that begin with one of `without` come only through `variables`. A container inherits none."""
        usual = self.variables if self.container else self.all_variables()
        kept = {name: value for name, value in usual.items() if not name.startswith(without)}
        variables = {**kept, "PYTHONUNBUFFERED": "1", **variables}
        if self.startup:
            folders = [*map(str, self.startup), variables.get("PYTHONPATH")]
            variables |= {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
        return Command(argv, variables, cwd, pinning=self.pinning)

    def command_for(self, job: Job, cwd: Path, *more_arguments: str) -> Command:
        return self.forking(self.command([*job.argv(self.python), *more_arguments], {}, cwd), job.imports)

    def forking(self, command: Command, imports: Imports | None) -> Command:
        """A worker's command, with the template from which it can be forked."""
        if not imports or self.container:
            return command
        plain = replace(self, startup=[folder for folder in self.startup if folder != STARTUP])
        argv = [self.python, str(WORKER / "main.py"), "--template", *imports.modules]
        template = replace(plain.command(argv, {}, WORKER, without=_READ_LATER), cwd=None)
        return replace(command, fork=Fork(template, imports.modules, command.argv[2:], list(map(str, imports.folders))))

    def run(
        self,
        guard: Guard,
        argv: Sequence[str],
        variables: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        without: tuple[str, ...] = (),
        **options: Any,
    ) -> Finished:
        """Run a command, by default in the task's scratch folder. `options` are those of `Guard.run`."""
        return self.run_command(guard, self.command(argv, variables or {}, cwd or guard.scratch, without), **options)

    def run_command(self, guard: Guard, command: Command, **options: Any) -> Finished:
        if self.container:
            secrets = {name: os.environ[name] for name in self.secrets if name in os.environ}
            return self.container.run(guard, command, secrets, **options)
        return guard.run(command, **options)

    def ask(
        self,
        guard: Guard,
        job_name: str,
        arguments: Mapping[str, object],
        failure: str,
        kind: type[Failure] = EnvironmentFailure,
        timeout: float | None = _JOB_SECONDS,
        imports: Imports | None = None,
    ) -> Any:
        """The result of a worker job that is not a case. `failure` begins the message if there is none."""
        job = Job.create(guard, job_name, arguments, imports)
        finished = self.run_command(guard, self.command_for(job, guard.scratch), timeout=timeout)
        if (reply := job.take_reply()) and reply["status"] == "ok":
            return reply["result"]
        reason = reply["error"] if reply else f"the process {finished.ending}\n{finished.last_lines(8)}"
        raise kind(f"{failure}: {reason}".rstrip())

    def activated(self, runtime: Runtime, what: str, script: str = os.devnull, launcher: Sequence[str] = ()) -> Self:
        """With the variables that sourcing a bash script, or a launcher such as `conda run`, would set."""

        def variables_after(script: str, launcher: Sequence[str]) -> dict[str, str]:
            # The path is an argument, never part of the shell's text; the script itself sees no arguments.
            text = r'nightbench_script=$1; shift; . "$nightbench_script" && printf "\0nightbench\0" && env -0'
            argv, root = [*launcher, "bash", "-c", text, "bash", script], runtime.settings.root
            finished = self.run(runtime.guard, argv, {}, root, capture_stdout=True, timeout=_ACTIVATION_SECONDS)
            if not (finished.ok and (listing := finished.stdout.partition("\0nightbench\0")[2])):
                raise EnvironmentFailure(f"cannot activate {what}: it {finished.ending}\n{finished.last_lines()}")
            pairs = (line.partition("=") for line in listing.split("\0"))
            return {name: value for name, equals, value in pairs if equals and name not in _SHELLS_OWN}

        changed = dict(variables_after(script, launcher).items() - variables_after(os.devnull, ()).items())
        declare_secrets_in(changed)
        return self.with_variables({k: v for k, v in changed.items() if k in self.secrets or not is_secret(k, v)})


@dataclass(frozen=True)
class Inventory:
    """What is installed, as the worker's `inventory` job reports it."""

    python: str
    prefix: str
    site_packages: str
    packages: dict[str, str]
    origins: dict[str, dict[str, Any]]  # direct_url.json, of packages that came from no index
    modules: dict[str, list[str]]
    search_path: str = ""  # PYTHONPATH, which an image may set

    @classmethod
    def of(cls, interpreter: Interpreter, guard: Guard, with_modules: bool = False) -> Self:
        failure = f"{interpreter.python} is not a working Python 3.9 or later"
        return cls(**interpreter.ask(guard, "inventory", {"with_modules": with_modules}, failure))

    @property
    def source_folders(self) -> dict[str, Path]:
        """The folder of each package that was installed from one."""
        urls = {name: origin["url"] for name, origin in self.origins.items() if "dir_info" in origin}
        return {name: Path(unquote(urlsplit(url).path)) for name, url in urls.items()}


@dataclass(frozen=True)
class CheckedOut:
    spec: Checkout
    commit: str
    folder: Path


@dataclass(frozen=True)
class Overlay:
    """A folder that comes first on the path, with another copy of some top-level modules."""

    folder: Path
    modules: Sequence[str]
    package: PackageAt | None = None


@dataclass(frozen=True)
class Environment:
    name: str
    interpreter: Interpreter
    inventory: Inventory
    folder: Path  # ours, for as long as the task lasts: caches, checkouts and the set-up log
    spec: EnvSpec | None = None
    checkouts: list[CheckedOut] = field(default_factory=list)
    reused: bool = False
    variant: str | None = None
    swapped: dict[str, str] = field(default_factory=dict)  # the versions that the swap installed
    overlay: Overlay | None = None

    @property
    def installs_torch(self) -> bool:
        return bool(self.spec and self.spec.torch)

    def checkout_for(self, of_suite: Checkout | None) -> Path | None:
        wanted = of_suite or (self.spec.checkout if self.spec else None)
        return next((checkout.folder for checkout in self.checkouts if checkout.spec == wanted), None)


def setup_log(folder: Path) -> Path:
    return folder / "setup.log"
