"""The `command` workload: any program, started from an argument list and never through a shell."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, field_validator

from nightbench.specs.documents import ScalarText, Variables
from nightbench.workloads.base import Case, Measurement, Suite, SuiteFile, Text
from nightbench.workloads.outputs import measurement_from_files
from nightbench.workloads.placeholders import UsersWorkload, placeholders_in

if TYPE_CHECKING:
    from nightbench.runner.context import CaseContext


class CommandFile(SuiteFile):
    run: Annotated[list[ScalarText], Field(min_length=1)]
    cwd: str = "."
    env: Variables = {}
    results: Text | None = None

    @field_validator("results")
    @classmethod
    def _is_inside_out(cls, pattern: str) -> str:
        pattern = pattern.removeprefix("{out}/")
        parts = PurePath(pattern).parts
        if not parts or {"/", ".."}.intersection(parts) or any("**" in part and part != "**" for part in parts):
            raise ValueError(f"expected a glob inside {{out}}, such as '*.json', not {pattern!r}")
        return pattern


def _file(suite: Suite) -> CommandFile:
    assert isinstance(suite.file, CommandFile)
    return suite.file


class CommandWorkload(UsersWorkload):
    version = 1
    needs_torch = False
    suite_file = CommandFile

    def placeholders(self, suite: Suite, params: Mapping[str, Any]) -> set[str]:
        file = _file(suite)
        return placeholders_in((*file.run, file.cwd, *file.env.values())) - set(params)

    def measure(self, case: Case, context: "CaseContext") -> Measurement:
        file, fill = _file(case.suite), self.filler(case, context, case.params)
        variables = {name: fill(value) for name, value in file.env.items()}
        finished = context.run(list(map(fill, file.run)), variables, case.suite.folder / fill(file.cwd))
        paths = sorted(path for path in context.out.glob(file.results) if path.is_file()) if file.results else []
        return measurement_from_files(finished, paths, file.results and f"{{out}}/{file.results}", context)
