"""The workloads that run the user's own code, and the `{name}` placeholders in their suites."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveFloat

from nightbench.base.errors import BadInput, suggest
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import Source
from nightbench.guard.readiness import Address
from nightbench.model.driver import Driver
from nightbench.specs.documents import Model, ScalarText, as_text
from nightbench.workloads.base import Case, CaseContext, Suite, SuiteFile, Workload

# `{name}` is filled in and `{{name}}` gives `{name}`. Other braces, as in JSON or `${HOME}`, are left alone.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w-]*\})\}|(?<!\$)\{([A-Za-z_][\w-]*)\}")
_INSTALLS = re.compile(r"\b(pip3? install(?!.* --target)|setup\.py (install|develop)|maturin develop)\b")
BUILT_IN = ("python", "out", "device", "project", "checkpoint", "checkout")
Fill = Callable[[str], str]  # fills in a text's placeholders


class ServerFile(Model):
    run: Annotated[list[ScalarText], Field(min_length=1)]
    ready: str = "tcp://127.0.0.1:{port}"
    cwd: str = "."
    timeout: PositiveFloat | None = None  # for getting ready. By default the suite's


class UsersFile(SuiteFile):
    build: list[ScalarText] | list[Annotated[list[ScalarText], Field(min_length=1)]] | None = None
    server: ServerFile | None = None
    shared_server: bool = False

    def texts_to_fill(self) -> list[str]:
        """Those of the workload's own keys in which a placeholder may name a parameter."""
        return []


def server_of(suite: Suite) -> ServerFile | None:
    return suite.file.server if isinstance(suite.file, UsersFile) else None


def placeholders_of_server(suite: Suite) -> set[str]:
    server = server_of(suite)
    return placeholders_in([*server.run, server.ready, server.cwd, *suite.file.env.values()] if server else [])


def build_commands(suite: Suite) -> list[list[str]] | None:
    """None if the suite does not say, and empty if it says that it needs none."""
    if not isinstance(suite.file, UsersFile) or suite.file.build is None:
        return None
    words = [word for word in suite.file.build if isinstance(word, str)]
    return [words] if words else [command for command in suite.file.build if isinstance(command, list)]


class Places(NamedTuple):
    """What the built-in placeholders stand for."""

    python: str
    out: Path
    device: str
    project: Path
    checkout: Path | None
    sources: Mapping[ModelRef, Source]
    port: int = 0  # while no server is up


def filled_variables(case: Case, fill: Fill, driver: Driver) -> dict[str, str]:
    """The suite's `[env]`, filled in. Not its choice of GPUs, which the case's placement has already applied."""
    placed = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER") if driver.inventory().gpus else ()
    return {name: fill(value) for name, value in case.suite.file.env.items() if name not in placed}


def placeholders_in(texts: Iterable[str]) -> set[str]:
    return {found[2] for text in texts for found in _PLACEHOLDER.finditer(text) if found[2]}


def files_named_by(argv: Sequence[str], cwd: Path, variables: Mapping[str, str], python: str) -> list[Path]:
    """A word may also be a line for a shell, or a flag with its value."""
    words = [*argv, *(part for word in argv for part in re.split(r"""[\s=;&|()'"]+""", word))]
    words += [shutil.which(argv[0], path=variables.get("PATH")) or ""] if "/" not in argv[0] else []
    files = ((cwd / word).resolve() for word in words if word != python and os.path.isfile(cwd / word))
    return list(dict.fromkeys(files))


class UsersWorkload(Workload):
    """Runs the user's own code, and so takes any parameter."""

    def placeholders(self, suite: Suite, params: Mapping[str, object]) -> set[str]:
        """The placeholders in the suite that no parameter fills."""
        return placeholders_in(suite.file_as(UsersFile).texts_to_fill()).difference(params)

    def named_paths(self, case: Case, context: CaseContext) -> list[Path]:
        """The program, scripts and folders that the suite names, resolved. A module's path stays relative."""
        return []

    def _unfilled(self, suite: Suite, params: Mapping[str, object]) -> set[str]:
        return self.placeholders(suite, params) | placeholders_of_server(suite).difference(params)

    def check_params(self, params: Mapping[str, Any], suite: Suite, where: str) -> dict[str, Any]:
        placeholders = self._unfilled(suite, params) - ({"port"} if (server := server_of(suite)) else set())
        if others := placeholders_in(chain(*build_commands(suite) or ())) - {"python", "project"}:
            raise BadInput(f"{suite.path}: 'build' takes only {{python}} and {{project}}, not {{{min(others)}}}")
        if any(_INSTALLS.search(" ".join(words)) for words in build_commands(suite) or ()):
            raise BadInput(
                f"{suite.path}: 'build' must not install, as the sides may share an interpreter. "
                'Build in place, or use --env with `install = ["."]` in the spec'
            )
        if name := min(placeholders.difference(BUILT_IN), default=None):
            advice = "It needs a [server] table" if name == "port" else suggest(name, [*BUILT_IN, "port", *params])
            raise BadInput(f"{suite.path}: unknown placeholder {{{name}}}. {advice}")
        if "checkpoint" in placeholders and not isinstance(params.get("model"), str):
            raise BadInput(f"{suite.path}: {{checkpoint}} needs a 'model' parameter")
        if server:
            _check_server(server, suite, params)
        return dict(params)

    def check_case(self, case: Case, has_checkout: bool) -> None:
        if not has_checkout and "checkout" in self._unfilled(case.suite, case.params):
            raise BadInput(f"{case.suite.path}: {{checkout}} needs a [checkout] table in the suite or the env spec")

    def model(self, case: Case) -> ModelRef | None:
        return case.model_ref if "checkpoint" in self._unfilled(case.suite, case.params) else None

    def filled(self, case: Case, context: CaseContext, params: Mapping[str, Any]) -> dict[str, Any]:
        fill = self.filler(case, context, {})
        return {key: fill(value) if isinstance(value, str) else value for key, value in params.items()}

    def filler(self, case: Case, context: CaseContext, params: Mapping[str, object]) -> Fill:
        root, port = context.runtime.settings.root, context.server.port if context.server else 0
        places = Places(context.python, context.out, context.device, root, context.checkout, context.sources, port)
        return self.filler_at(case, places, params)

    def filler_at(self, case: Case, places: Places, params: Mapping[str, object]) -> Fill:
        model = self.model(case)
        known = places._asdict() | {"checkpoint": model and places.sources[model].pth}
        values = {name: str(known[name]) for name in BUILT_IN if known[name]}
        values |= {name: case.on_own_side(as_text(value)) for name, value in params.items()}
        if server_of(case.suite):
            values = {name: with_port(text, places.port) for name, text in ({"port": "{port}"} | values).items()}
        return lambda text: fill_in(case.on_own_side(text), values)


def with_port(text: str, port: int) -> str:
    return _PLACEHOLDER.sub(lambda found: str(port) if found[2] == "port" else found[0], text)


def _check_server(server: ServerFile, suite: Suite, params: Mapping[str, object]) -> None:
    values = {name: as_text(value) for name, value in params.items()}
    ready = fill_in(server.ready, values)
    told = (fill_in(text, values) for text in (*server.run, *suite.file.env.values()))
    Address.parse(with_port(ready, 1), f"{suite.path}: [server] 'ready'")
    if ("port" in placeholders_in([ready])) != ("port" in placeholders_in(told)):
        raise BadInput(f"{suite.path}: {{port}} belongs both in the server's 'run' (or in [env]) and in its 'ready'")


def fill_in(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: found[1] or values.get(found[2], found[0]), text)
