"""`{name}` in the text of a `command` or `function` suite."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nightbench.base.errors import BadInput, suggest
from nightbench.checkpoints.ref import ModelRef
from nightbench.machine.drivers import driver
from nightbench.specs.documents import as_text
from nightbench.workloads.base import Case, Suite, Workload

if TYPE_CHECKING:
    from nightbench.checkpoints.source import Source
    from nightbench.workloads.context import CaseContext

# `{name}` is filled in and `{{name}}` gives `{name}`. Other braces, as in JSON or `${HOME}`, are left alone.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w-]*\})\}|(?<!\$)\{([A-Za-z_][\w-]*)\}")
BUILT_IN = ("python", "out", "device", "project", "checkpoint", "checkout")


class Places(NamedTuple):
    """What the built-in placeholders stand for."""

    python: str
    out: Path
    device: str
    project: Path
    checkout: Path | None
    sources: Mapping[ModelRef, "Source"]


def filled_variables(case: Case, fill: Callable[[str], str]) -> dict[str, str]:
    """The suite's `[env]`. The cards that it names were read when the case was placed, and that choice holds."""
    placed = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER") if driver.inventory().gpus else ()
    return {name: fill(value) for name, value in case.suite.file.env.items() if name not in placed}


def placeholders_in(texts: Iterable[str]) -> set[str]:
    return {found[2] for text in texts for found in _PLACEHOLDER.finditer(text) if found[2]}


class UsersWorkload(Workload):
    """Runs the user's own code, and so takes any parameter."""

    @abstractmethod
    def placeholders(self, suite: Suite, params: Mapping[str, Any]) -> set[str]:
        """Those that nightbench must fill, rather than a parameter."""

    def check_params(self, params: Mapping[str, Any], suite: Suite, where: str) -> dict[str, Any]:
        placeholders = self.placeholders(suite, params)
        for name in sorted(placeholders.difference(BUILT_IN)):
            raise BadInput(f"{suite.path}: unknown placeholder {{{name}}}. {suggest(name, [*BUILT_IN, *params])}")
        if "checkpoint" in placeholders and not isinstance(params.get("model"), str):
            raise BadInput(f"{suite.path}: {{checkpoint}} needs a 'model' parameter")
        return dict(params)

    def check_case(self, case: Case, has_checkout: bool) -> None:
        if not has_checkout and "checkout" in self.placeholders(case.suite, case.params):
            raise BadInput(f"{case.suite.path}: {{checkout}} needs a [checkout] table in the suite or the env spec")

    def model(self, case: Case) -> ModelRef | None:
        if "checkpoint" not in self.placeholders(case.suite, case.params):
            return None
        return case.model_ref

    def filler(self, case: Case, context: "CaseContext", params: Mapping[str, Any]) -> Callable[[str], str]:
        root = context.runtime.settings.root
        places = Places(context.python, context.out, context.device, root, context.checkout, context.sources)
        return self.filler_at(case, places, params)

    def filler_at(self, case: Case, places: Places, params: Mapping[str, Any]) -> Callable[[str], str]:
        values = {"python": places.python, "out": str(places.out), "device": places.device}
        values["project"] = str(places.project)
        if model := self.model(case):
            values["checkpoint"] = str(places.sources[model].pth)
        if places.checkout:
            values["checkout"] = str(places.checkout)
        values |= {name: as_text(value) for name, value in params.items()}
        return lambda text: _PLACEHOLDER.sub(lambda found: found[1] or values.get(found[2], found[0]), text)
