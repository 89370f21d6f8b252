"""uv and pip behind one interface, with bounded retries."""

import json
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from nightbench.base.errors import EnvironmentFailure
from nightbench.base.masking import declare_url_credentials
from nightbench.base.retrying import retried
from nightbench.envs.environment import Interpreter
from nightbench.envs.index import Index
from nightbench.envs.pipconfig import PipConfig
from nightbench.guard.command import Finished
from nightbench.guard.runtime import Runtime
from nightbench.specs.requirements import SOURCE_OPTIONS, Requirements, expand_variables
from nightbench.specs.settings import OFFICIAL_TORCH_INDEX, Settings

_RETRY_PAUSES = (1, 4)
_TRANSIENT = re.compile(
    r"too many 5\d\d error|\b(429|50[0234]) (Too Many|Internal Server|Bad Gateway|Service Unavailable|Gateway Time)"
    r"|HTTP error (429|5\d\d)|timed out|connection (reset|closed|broken|aborted)|IncompleteRead",
    re.IGNORECASE,
)
_UNSOLVABLE = re.compile(r"No solution found|ResolutionImpossible|No matching distribution|conflicting")

# By canonical name: `name==version`, or `name @ url`.
Pins = dict[str, str]


class InstallerError(EnvironmentFailure):
    def __init__(self, doing: str, finished: Finished) -> None:
        self.said = finished.last_lines(25)
        self.transient = bool(_TRANSIENT.search(self.said))
        self.unsolvable = not self.transient and bool(_UNSOLVABLE.search(finished.output))
        full = "the disk is full. Free some space, or move NIGHTBENCH_CACHE_DIR" if "No space left" in self.said else ""
        super().__init__(f"cannot {doing}: {full}\n{self.said}")


def real_url(text: str, settings: Settings) -> str:
    """Fill in `${VARIABLES}` and the mirror. The result may hold credentials."""
    text = expand_variables(text).replace(OFFICIAL_TORCH_INDEX, settings.torch_index.rstrip("/"))
    declare_url_credentials(text)
    return text


@dataclass(frozen=True)
class Installer(ABC):
    """Installs the lines and archives of a `Requirements`. Its folders are left to the caller."""

    interpreter: Interpreter
    runtime: Runtime
    config: PipConfig
    log: Path | None  # None for a plan, which writes to no cache
    _AFRESH: ClassVar[list[str]]  # the flags that replace what is installed, and use no cached build
    _UNINSTALL: ClassVar[list[str]]

    @abstractmethod
    def resolve(self, wanted: Requirements) -> Pins:
        """All that would be installed into an empty environment."""

    @abstractmethod
    def upgrades(self, wanted: Requirements, names: Collection[str]) -> list[str]:
        """What would be installed today if `names` were free to move."""

    @abstractmethod
    def _command(self, words: list[str], config: PipConfig, exclusive: bool) -> tuple[list[str], dict[str, str]]:
        """The command line and the variables for pip's arguments `words`."""

    def install(self, wanted: Requirements, afresh: bool = False) -> None:
        self._run("install", ["install", *(self._AFRESH if afresh else []), *self._arguments(wanted)], wanted)

    def uninstall(self, names: Sequence[str]) -> None:
        self._run("remove", [*self._UNINSTALL, *names], Requirements(" ".join(names)))

    def index(self, url: str) -> Index:
        return Index(real_url(url, self.runtime.settings), self.config)

    def _with_cache(self, name: str, variables: dict[str, str]) -> dict[str, str]:
        """Add the variable for the download cache. One that the user has named is used, except by a plan."""
        variable = f"{name.upper()}_CACHE_DIR"
        if self.log is None:
            return variables | {variable: str(self.runtime.guard.scratch / name)}
        return {variable: str(self.runtime.settings.cache_dir / "downloads" / name)} | variables

    def _arguments(self, wanted: Requirements) -> list[str]:
        """The command line. Requirements go in private files and indexes in variables: either may hold a login."""
        folder = self.runtime.guard.scratch_folder("install")
        options = (option for option in dict.fromkeys(wanted.options) if option[0] not in SOURCE_OPTIONS)
        arguments = [word for option in options for word in option]
        for flag, lines in (("-r", [*wanted.lines, *map(Path.as_uri, wanted.archives)]), ("-c", wanted.constraints)):
            if lines:
                file = folder / f"{flag[1]}.txt"
                file.write_text("".join(real_url(line, self.runtime.settings) + "\n" for line in lines), "utf-8")
                arguments += [flag, str(file)]
        return arguments

    def _run(self, verb: str, words: list[str], wanted: Requirements) -> Finished:
        config = self.config.without_sources() if wanted.is_exclusive else self.config
        for name, *value in wanted.options:
            if name in SOURCE_OPTIONS:
                config = config.with_option(name[2:], real_url(value[0], self.runtime.settings) if value else "1")
        argv, variables = self._command(words, config, wanted.is_exclusive)

        def attempt() -> Finished:
            # It runs in the empty scratch folder, where uv finds no project's settings.
            finished = self.interpreter.run(self.runtime.guard, argv, variables, without=("PIP_", "UV_"), log=self.log)
            if not finished.ok:
                raise InstallerError(f"{verb} {wanted.text!r}", finished)
            return finished

        say = self.runtime.console.say
        return retried(attempt, lambda error: isinstance(error, InstallerError) and error.transient, _RETRY_PAUSES, say)


class Uv(Installer):
    _AFRESH, _UNINSTALL = ["--reinstall", "--no-cache"], ["uninstall"]

    def resolve(self, wanted: Requirements) -> Pins:
        pins = self.runtime.guard.scratch_folder("resolve") / "pins.txt"
        plain = ["--quiet", "--no-header", "--no-annotate", "--output-file", str(pins)]
        self._run("resolve", ["compile", *plain, *(word for word in self._arguments(wanted) if word != "-r")], wanted)
        lines = filter(str.strip, pins.read_text("utf-8").splitlines())
        return {canonicalize_name(re.split(r"[=@ \[]", line)[0]): line for line in lines}

    def upgrades(self, wanted: Requirements, names: Collection[str]) -> list[str]:
        free = [f"--upgrade-package={name}" for name in names]
        output = self._run("resolve", ["install", "--dry-run", *free, *self._arguments(wanted)], wanted).output
        return sorted(re.findall(r"^ \+ (\S+)", output, re.MULTILINE))

    def _command(self, words: list[str], config: PipConfig, exclusive: bool) -> tuple[list[str], dict[str, str]]:
        argv = [find_uv_bin(), "pip", *words, "--python", self.interpreter.python, "--color", "never"]
        if words[0] != "uninstall":
            argv += ["--no-sources", *(flag for flag in config.uv_flags() if flag not in words)]
        offline = {"UV_OFFLINE": "1"} if self.runtime.settings.offline else {}
        return argv, self._with_cache("uv", config.for_uv() | offline)


class Pip(Installer):
    _AFRESH, _UNINSTALL = ["--force-reinstall", "--no-cache-dir"], ["uninstall", "--yes"]

    def resolve(self, wanted: Requirements) -> Pins:
        return self._dry_run(wanted, ["--ignore-installed"])

    def upgrades(self, wanted: Requirements, names: Collection[str]) -> list[str]:
        pins = self._dry_run(wanted, ["--upgrade", "--upgrade-strategy", "eager"])
        return sorted(pin for name, pin in pins.items() if name in names)

    def _dry_run(self, wanted: Requirements, flags: list[str]) -> Pins:
        report = self.runtime.guard.scratch_folder("resolve") / "report.json"
        self._run("resolve", ["install", "--dry-run", f"--report={report}", *flags, *self._arguments(wanted)], wanted)
        pins: Pins = {}
        for item in json.loads(report.read_bytes())["install"]:
            name, url = canonicalize_name(item["metadata"]["name"]), item["download_info"]["url"]
            if vcs := item["download_info"].get("vcs_info"):
                url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
            pins[name] = f"{name} @ {url}" if item["is_direct"] else f"{name}=={item['metadata']['version']}"
        return pins

    def _command(self, words: list[str], config: PipConfig, exclusive: bool) -> tuple[list[str], dict[str, str]]:
        variables = {"PIP_NO_INPUT": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_PROGRESS_BAR": "off"}
        if not self.interpreter.container:
            variables |= self._with_cache("pip", config.for_pip()) | {"PIP_CONFIG_FILE": os.devnull}
            return [sys.executable, "-m", "pip", "--python", self.interpreter.python, *words], variables
        variables["PIP_BREAK_SYSTEM_PACKAGES"] = "1"
        if exclusive:
            variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_EXTRA_INDEX_URL": "", "PIP_FIND_LINKS": ""}
        return [self.interpreter.python, "-m", "pip", *words], variables | config.for_pip()


def installer_for(interpreter: Interpreter, runtime: Runtime, log: Path | None) -> Installer:
    if interpreter.container:
        # This machine's configuration names files that are not there. The image's own applies.
        return Pip(interpreter, runtime, PipConfig.read({**interpreter.variables, "PIP_CONFIG_FILE": os.devnull}), log)
    kind = Pip if runtime.settings.installer == "pip" else Uv
    return kind(interpreter, runtime, PipConfig.read({**os.environ, **interpreter.variables}), log)
