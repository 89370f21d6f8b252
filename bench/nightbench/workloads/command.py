"""The `command` workload: any program, started from an argument list and never through a shell."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from nightbench.errors import BadInput, suggest
from nightbench.results.record import Metric
from nightbench.specs.documents import ScalarText, Variables, as_text
from nightbench.workloads.base import Case, Measurement, ModelRef, Suite, SuiteFile, Workload

if TYPE_CHECKING:
    from nightbench.runner.context import CaseContext

# `{name}` is filled in and `{{name}}` gives `{name}`. Other braces, as in JSON or `${HOME}`, are left alone.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w-]*\})\}|(?<!\$)\{([A-Za-z_][\w-]*)\}")
_BUILT_IN = ("python", "out", "device", "checkpoint", "checkout")


class CommandFile(SuiteFile):
    run: Annotated[list[ScalarText], Field(min_length=1)]
    cwd: str = "."
    env: Variables = {}

    def placeholders(self) -> set[str]:
        texts = (*self.run, self.cwd, *self.env.values())
        return {found[2] for text in texts for found in _PLACEHOLDER.finditer(text) if found[2]}


def _file(suite: Suite) -> CommandFile:
    assert isinstance(suite.file, CommandFile)
    return suite.file


class CommandWorkload(Workload):
    version = 1
    needs_torch = False
    suite_file = CommandFile

    def check_params(self, params: Mapping[str, Any], suite: Suite, where: str) -> dict[str, Any]:
        known = [*_BUILT_IN, *params]
        placeholders = _file(suite).placeholders()
        for name in sorted(placeholders.difference(known)):
            raise BadInput(f"{suite.path}: unknown placeholder {{{name}}}. {suggest(name, known)}")
        if "checkpoint" in placeholders - set(params) and not isinstance(params.get("model"), str):
            raise BadInput(f"{suite.path}: {{checkpoint}} needs a 'model' parameter")
        return dict(params)

    def check_case(self, case: Case, has_checkout: bool) -> None:
        if not has_checkout and "checkout" in _file(case.suite).placeholders() - set(case.params):
            raise BadInput(f"{case.suite.path}: {{checkout}} needs a [checkout] table in the suite or the env spec")

    def model(self, case: Case) -> ModelRef | None:
        if "checkpoint" not in _file(case.suite).placeholders() - set(case.params):
            return None
        return ModelRef.parse(case.params["model"], case.params.get("revision"), case.folder_of("model"))

    def measure(self, case: Case, context: "CaseContext") -> Measurement:
        file = _file(case.suite)
        values = {"python": context.python, "out": str(context.out), "device": context.device}
        if model := self.model(case):
            values["checkpoint"] = str(context.sources[model].pth)
        if context.checkout:
            values["checkout"] = str(context.checkout)
        values |= {name: as_text(value) for name, value in case.params.items()}

        def fill(text: str) -> str:
            return _PLACEHOLDER.sub(lambda found: found[1] or values[found[2]], text)

        variables = {name: fill(value) for name, value in file.env.items()}
        finished = context.run(list(map(fill, file.run)), variables, case.suite.folder / fill(file.cwd))
        if not finished.ok:
            return context.failure(finished)
        return Measurement("ok", metrics={"wall time": Metric(unit="s", better="lower", samples=[finished.seconds])})
