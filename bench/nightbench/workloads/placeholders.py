"""The workloads that run the user's own code, and the `{name}` placeholders in their suites."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from nightbench.base.errors import BadInput, suggest
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import Source
from nightbench.model.driver import Driver
from nightbench.specs.documents import ScalarText, as_text
from nightbench.workloads.base import Case, CaseContext, Suite, SuiteFile, Workload

# `{name}` is filled in and `{{name}}` gives `{name}`. Other braces, as in JSON or `${HOME}`, are left alone.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w-]*\})\}|(?<!\$)\{([A-Za-z_][\w-]*)\}")
_INSTALLS = re.compile(r"\b(pip3? install(?!.* --target)|setup\.py (install|develop)|maturin develop)\b")
BUILT_IN = ("python", "out", "device", "project", "checkpoint", "checkout")
Fill = Callable[[str], str]  # fills in a text's placeholders


class UsersFile(SuiteFile):
    build: list[ScalarText] | list[Annotated[list[ScalarText], Field(min_length=1)]] | None = None
    shared_server: bool = False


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


def filled_variables(case: Case, fill: Fill, driver: Driver) -> dict[str, str]:
    """The suite's `[env]`, filled in. Not its choice of GPUs, which the case's placement has already applied."""
    placed = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER") if driver.inventory().gpus else ()
    return {name: fill(value) for name, value in case.suite.file.env.items() if name not in placed}


def placeholders_in(texts: Iterable[str]) -> set[str]:
    return {found[2] for text in texts for found in _PLACEHOLDER.finditer(text) if found[2]}


class UsersWorkload(Workload):
    """Runs the user's own code, and so takes any parameter."""

    @abstractmethod
    def placeholders(self, suite: Suite, params: Mapping[str, object]) -> set[str]:
        """The placeholders in the suite that no parameter fills."""

    @abstractmethod
    def named_paths(self, case: Case, context: CaseContext) -> list[Path]:
        """The program, scripts and folders that the suite names, resolved. A module's path stays relative."""

    def check_params(self, params: Mapping[str, Any], suite: Suite, where: str) -> dict[str, Any]:
        placeholders = self.placeholders(suite, params)
        if others := placeholders_in(chain(*build_commands(suite) or ())) - {"python", "project"}:
            raise BadInput(f"{suite.path}: 'build' takes only {{python}} and {{project}}, not {{{min(others)}}}")
        if any(_INSTALLS.search(" ".join(words)) for words in build_commands(suite) or ()):
            raise BadInput(
                f"{suite.path}: 'build' must not install, as the sides may share an interpreter. "
                'Build in place, or use --env with `install = ["."]` in the spec'
            )
        if name := min(placeholders.difference(BUILT_IN), default=None):
            raise BadInput(f"{suite.path}: unknown placeholder {{{name}}}. {suggest(name, [*BUILT_IN, *params])}")
        if "checkpoint" in placeholders and not isinstance(params.get("model"), str):
            raise BadInput(f"{suite.path}: {{checkpoint}} needs a 'model' parameter")
        return dict(params)

    def check_case(self, case: Case, has_checkout: bool) -> None:
        if not has_checkout and "checkout" in self.placeholders(case.suite, case.params):
            raise BadInput(f"{case.suite.path}: {{checkout}} needs a [checkout] table in the suite or the env spec")

    def model(self, case: Case) -> ModelRef | None:
        return case.model_ref if "checkpoint" in self.placeholders(case.suite, case.params) else None

    def filler(self, case: Case, context: CaseContext, params: Mapping[str, object]) -> Fill:
        root = context.runtime.settings.root
        places = Places(context.python, context.out, context.device, root, context.checkout, context.sources)
        return self.filler_at(case, places, params)

    def filler_at(self, case: Case, places: Places, params: Mapping[str, object]) -> Fill:
        model = self.model(case)
        known = places._asdict() | {"checkpoint": model and places.sources[model].pth}
        values = {name: str(known[name]) for name in BUILT_IN if known[name]}
        values |= {name: case.on_own_side(as_text(value)) for name, value in params.items()}
        return lambda text: fill_in(case.on_own_side(text), values)


def fill_in(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: found[1] or values.get(found[2], found[0]), text)
