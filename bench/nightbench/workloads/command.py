"""The `command` workload: any program, started from an argument list and never through a shell."""

import re
from pathlib import Path, PurePath
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from nightbench.specs.documents import ScalarText
from nightbench.workloads.base import Case, CaseContext, Measurement, Text
from nightbench.workloads.outputs import measurement_from_files, read_printed
from nightbench.workloads.placeholders import UsersFile, UsersWorkload, files_named_by, filled_variables


class CommandFile(UsersFile):
    run: Annotated[list[ScalarText], Field(min_length=1)]
    cwd: str = "."
    results: Text | None = None
    key: Text | list[Text] = []  # the columns of a plain table that name a case, or `file`, or `none`
    stdout: dict[Text, str] = {}  # by metric, a pattern whose one group is the value

    @field_validator("stdout")
    @classmethod
    def _have_one_group(cls, patterns: dict[str, str]) -> dict[str, str]:
        for name, pattern in patterns.items():
            try:
                groups = re.compile(pattern).groups
            except re.error as error:
                raise ValueError(f"the pattern of '{name}' is not a regular expression: {error}") from None
            if groups != 1:
                raise ValueError(
                    f"the pattern of '{name}' has {groups} groups, and needs one around the number, "
                    r"as in 'took ([\d.]+) ms'. Write any other group as (?:...)"
                )
        return patterns

    @model_validator(mode="after")
    def _has_files_for_its_key(self) -> Self:
        if self.key and not self.results:
            raise ValueError("`key` names a column of the result files, so it needs `results`")
        return self

    @field_validator("results")
    @classmethod
    def _is_inside_out(cls, pattern: str) -> str:
        pattern = pattern.removeprefix("{out}/")
        parts = PurePath(pattern).parts
        if not parts or {"/", ".."}.intersection(parts) or any("**" in part and part != "**" for part in parts):
            raise ValueError(f"expected a glob inside {{out}}, such as '*.json', not {pattern!r}")
        return pattern

    def texts_to_fill(self) -> list[str]:
        return [*self.run, self.cwd, *self.env.values()]


class CommandWorkload(UsersWorkload):
    needs_torch = False
    suite_file = CommandFile

    def variables(self, case: Case) -> dict[str, str]:
        return {}  # `measure` passes them on, with their placeholders filled in

    def named_paths(self, case: Case, context: CaseContext) -> list[Path]:
        file, fill = case.suite.file_as(CommandFile), self.filler(case, context, case.params)
        variables = context.interpreter.all_variables() | filled_variables(case, fill, context.runtime.driver)
        paths = files_named_by(list(map(fill, file.run)), case.path_to(fill(file.cwd)), variables, context.python)
        return [path for path in paths if not path.is_relative_to(context.out.resolve())]

    def measure(self, case: Case, context: CaseContext) -> Measurement:
        file, fill = case.suite.file_as(CommandFile), self.filler(case, context, case.params)
        variables = filled_variables(case, fill, context.runtime.driver)
        if context.server and not (file.results or file.stdout or file.metrics):
            context.runtime.console.warn(
                f"{case.suite.name}: nothing is judged, as the wall time of a server's client is not. "
                'Give the suite `results`, or set better = "lower" in [metrics."wall time"]'
            )
        argv, cwd = list(map(fill, file.run)), case.path_to(fill(file.cwd))
        finished = context.run(argv, variables, cwd, keep_stdout=bool(file.stdout))
        printed = read_printed(file.stdout, finished) if file.stdout else None
        paths = sorted(path for path in context.out.glob(file.results) if path.is_file()) if file.results else []
        keys = [file.key] if isinstance(file.key, str) else file.key
        expected = file.results and f"{{out}}/{file.results}"
        return measurement_from_files(finished, paths, expected, context, keys, printed)
