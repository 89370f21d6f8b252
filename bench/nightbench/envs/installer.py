"""uv and pip behind one interface, with bounded retries."""

import json
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from nightbench.base.errors import EnvironmentFailure
from nightbench.base.masking import declare_url_credentials
from nightbench.base.retrying import retried
from nightbench.envs.interpreter import Interpreter
from nightbench.envs.pipconfig import PipConfig
from nightbench.guard.command import Finished
from nightbench.guard.runtime import Runtime
from nightbench.specs.requirements import expand_variables
from nightbench.specs.settings import OFFICIAL_TORCH_INDEX, Settings

_RETRY_PAUSES = (1, 4)
_TRANSIENT = re.compile(
    r"too many 5\d\d error|\b(429|50[0234]) (Too Many|Internal Server|Bad Gateway|Service Unavailable|Gateway Time)"
    r"|HTTP error (429|5\d\d)|timed out|connection (reset|closed|broken|aborted)|IncompleteRead",
    re.IGNORECASE,
)
_UNSOLVABLE = re.compile(r"No solution found|ResolutionImpossible|No matching distribution|conflicting")
SOURCE_OPTIONS = ("--index-url", "--extra-index-url", "--find-links", "--trusted-host", "--no-index")

# By canonical name: `name==version`, or `name @ url`.
Pins = dict[str, str]


class InstallerError(EnvironmentFailure):
    def __init__(self, doing: str, finished: Finished) -> None:
        self.said = finished.last_lines(25)
        self.transient = bool(_TRANSIENT.search(self.said))
        self.unsolvable = not self.transient and bool(_UNSOLVABLE.search(finished.output))
        full_disk = "the disk is full. Free some space, or move NIGHTBENCH_CACHE_DIR" * ("No space left" in self.said)
        super().__init__(f"cannot {doing}: {full_disk}\n{self.said}")


@dataclass(frozen=True)
class Request:
    label: str
    lines: Sequence[str]
    options: Sequence[tuple[str, ...]] = ()
    constraints: Sequence[str] = ()
    only_named_sources: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)

    def without_dependencies(self) -> "Request":
        return replace(self, options=[*self.options, ("--no-deps",)])


def real_url(text: str, settings: Settings) -> str:
    """Fill in `${VARIABLES}` and the mirror. The result may hold credentials."""
    text = expand_variables(text).replace(OFFICIAL_TORCH_INDEX, settings.torch_index.rstrip("/"))
    declare_url_credentials(text)
    return text


class Installer(ABC):
    def __init__(self, interpreter: Interpreter, runtime: Runtime, log: Path | None) -> None:
        """With no `log` this is a plan, which writes to no cache."""
        self.interpreter, self.runtime, self.log = interpreter, runtime, log
        self.config = PipConfig.read({**os.environ, **interpreter.variables})
        if interpreter.container:
            # This machine's configuration names files that are not there. The image's own applies.
            self.config = PipConfig.read({**interpreter.variables, "PIP_CONFIG_FILE": os.devnull})

    @abstractmethod
    def create_venv(self, folder: Path) -> None: ...

    @abstractmethod
    def resolve(self, request: Request) -> Pins:
        """All that `request` would install into an empty environment."""

    @abstractmethod
    def install(self, request: Request, rebuild: bool = False) -> None:
        """`rebuild` replaces what is installed, and uses no cached build."""

    @abstractmethod
    def upgrades(self, request: Request, names: Collection[str]) -> list[str]:
        """What `request` would install today if `names` were free to move."""

    @abstractmethod
    def uninstall(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    def _command(
        self, arguments: Sequence[str], config: PipConfig, exclusive: bool
    ) -> tuple[list[str], dict[str, str]]: ...

    def _config_for(self, request: Request) -> PipConfig:
        config = self.config.without_sources() if request.only_named_sources else self.config
        for name, *value in request.options:
            if name in SOURCE_OPTIONS:
                text = real_url(value[0], self.runtime.settings) if value else "1"
                if name == "--find-links" and "://" not in text:
                    text = Path(text).as_uri()
                change = config.replacing if name in ("--index-url", "--no-index") else config.adding
                config = change(name[2:], text)
        return config

    def _arguments(self, request: Request) -> list[str]:
        """Requirements go in private files and indexes in variables: either may hold credentials."""
        folder = self.runtime.guard.scratch_folder("install")
        options = (option for option in dict.fromkeys(request.options) if option[0] not in SOURCE_OPTIONS)
        arguments = [word for option in options for word in option]
        for flag, lines in (("-r", request.lines), ("-c", request.constraints)):
            if lines:
                file = folder / f"{flag[1]}.txt"
                file.write_text("".join(real_url(line, self.runtime.settings) + "\n" for line in lines), "utf-8")
                arguments += [flag, str(file)]
        return arguments

    def _run(self, doing: str, arguments: Sequence[str], request: Request | None = None) -> Finished:
        request = request or Request("", ())
        argv, variables = self._command(arguments, self._config_for(request), request.only_named_sources)
        guard = self.runtime.guard

        def attempt() -> Finished:
            # Run from an empty folder, where uv finds no project's settings.
            finished = self.interpreter.run(
                guard, argv, {**variables, **request.variables}, guard.scratch, ("PIP_", "UV_"), log=self.log
            )
            if not finished.ok:
                raise InstallerError(doing, finished)
            return finished

        return retried(attempt, _is_transient, _RETRY_PAUSES, self.runtime.console.say)


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, InstallerError) and error.transient


def uv_program() -> str:
    import uv

    return str(uv.find_uv_bin())


def download_caches(settings: Settings) -> dict[str, Path]:
    return {name: settings.cache_dir / "downloads" / name for name in ("uv", "pip")}


class Uv(Installer):
    def create_venv(self, folder: Path) -> None:
        self._run("create the environment", ["venv", "--no-project", str(folder)])

    def resolve(self, request: Request) -> Pins:
        pins = self.runtime.guard.scratch_folder("resolve") / "pins.txt"
        arguments = [word for word in self._arguments(request) if word != "-r"]
        plain = ["--quiet", "--no-header", "--no-annotate", "--output-file", str(pins)]
        self._run(f"resolve {request.label}", ["pip", "compile", *plain, *arguments], request)
        lines = [line for line in pins.read_text("utf-8").splitlines() if line.strip()]
        return {canonicalize_name(re.split(r"[=@ \[]", line)[0]): line for line in lines}

    def install(self, request: Request, rebuild: bool = False) -> None:
        fresh = ["--reinstall", "--no-cache"] if rebuild else []
        self._run(f"install {request.label}", ["pip", "install", *fresh, *self._arguments(request)], request)

    def upgrades(self, request: Request, names: Collection[str]) -> list[str]:
        free = [f"--upgrade-package={name}" for name in names]
        arguments = ["pip", "install", "--dry-run", *free, *self._arguments(request)]
        output = self._run(f"resolve {request.label}", arguments, request).output
        return sorted(re.findall(r"^ \+ (\S+)", output, re.MULTILINE))

    def uninstall(self, names: Sequence[str]) -> None:
        self._run(f"remove {', '.join(names)}", ["pip", "uninstall", *names])

    def _command(
        self, arguments: Sequence[str], config: PipConfig, exclusive: bool
    ) -> tuple[list[str], dict[str, str]]:
        argv = [uv_program(), *arguments, "--python", self.interpreter.python, "--color", "never"]
        if arguments[1] in ("install", "compile"):
            argv += [
                "--no-sources",
                *(f"--{key}" for key in ("no-index", "pre") if config.is_on(key) and f"--{key}" not in argv),
            ]
            argv += [
                f"--constraint={name if '://' in name else os.path.abspath(name)}"
                for name in config.values("constraint")
            ]
            argv += [f"--{key}={value}" for key in ("only-binary", "no-binary") for value in config.values(key)]
        variables = {"UV_CACHE_DIR": str(download_caches(self.runtime.settings)["uv"]), **config.for_uv()}
        if self.log is None:
            variables["UV_CACHE_DIR"] = str(self.runtime.guard.scratch / "uv")
        if self.runtime.settings.offline:
            variables["UV_OFFLINE"] = "1"
        return argv, variables


class Pip(Installer):
    def create_venv(self, folder: Path) -> None:
        guard = self.runtime.guard
        argv = [self.interpreter.python, "-m", "venv", "--without-pip", str(folder)]
        if not (finished := self.interpreter.run(guard, argv, {}, guard.scratch, log=self.log)).ok:
            raise InstallerError("create the environment", finished)

    def resolve(self, request: Request) -> Pins:
        return self._dry_run(request, ["--ignore-installed"])

    def install(self, request: Request, rebuild: bool = False) -> None:
        fresh = ["--force-reinstall", "--no-cache-dir"] if rebuild else []
        self._run(f"install {request.label}", ["install", *fresh, *self._arguments(request)], request)

    def upgrades(self, request: Request, names: Collection[str]) -> list[str]:
        pins = self._dry_run(request, ["--upgrade", "--upgrade-strategy", "eager"])
        return sorted(pin for name, pin in pins.items() if name in names)

    def uninstall(self, names: Sequence[str]) -> None:
        self._run(f"remove {', '.join(names)}", ["uninstall", "--yes", *names])

    def _dry_run(self, request: Request, flags: list[str]) -> Pins:
        report = self.runtime.guard.scratch_folder("resolve") / "report.json"
        arguments = ["install", "--dry-run", "--report", str(report), *flags, *self._arguments(request)]
        self._run(f"resolve {request.label}", arguments, request)
        pins = {}
        for item in json.loads(report.read_bytes())["install"]:
            name, source = canonicalize_name(item["metadata"]["name"]), item["download_info"]
            url = (
                "{vcs}+{url}@{commit_id}".format(**source, **source["vcs_info"])
                if "vcs_info" in source
                else source["url"]
            )
            pins[str(name)] = f"{name} @ {url}" if item["is_direct"] else f"{name}=={item['metadata']['version']}"
        return pins

    def _command(
        self, arguments: Sequence[str], config: PipConfig, exclusive: bool
    ) -> tuple[list[str], dict[str, str]]:
        variables = {"PIP_NO_INPUT": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_PROGRESS_BAR": "off"}
        if self.interpreter.container:
            argv = [self.interpreter.python, "-m", "pip", *arguments]
            variables["PIP_BREAK_SYSTEM_PACKAGES"] = "1"
            if exclusive:
                variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_EXTRA_INDEX_URL": "", "PIP_FIND_LINKS": ""}
            return argv, variables | config.for_pip()
        cache = download_caches(self.runtime.settings)["pip"]
        variables |= {"PIP_CACHE_DIR": str(cache), "PIP_CONFIG_FILE": os.devnull, **config.for_pip()}
        if self.log is None:
            variables["PIP_CACHE_DIR"] = str(self.runtime.guard.scratch / "pip")
        return [sys.executable, "-m", "pip", "--python", self.interpreter.python, *arguments], variables


def installer_for(interpreter: Interpreter, runtime: Runtime, log: Path | None) -> Installer:
    kind = Pip if runtime.settings.installer == "pip" or interpreter.container else Uv
    return kind(interpreter, runtime, log)
