"""A Python under test, and how processes start beside it: on this machine or in a container."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from nightbench.base.errors import EnvironmentFailure, Failure
from nightbench.base.masking import public_variables
from nightbench.envs.container import Container
from nightbench.envs.jobs import Job
from nightbench.guard.client import Guard
from nightbench.guard.command import Command, Finished

# Each would let code from outside into an environment that we built.
_LEAKS: tuple[str, ...] = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV")
# uv installs no bytecode, so with this set, every case would spend seconds compiling torch.
_LEAKS += ("PYTHONDONTWRITEBYTECODE",)
_JOB_SECONDS = 600


def _without(prefixes: tuple[str, ...], variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not name.startswith(prefixes)}


@dataclass(frozen=True)
class Interpreter:
    python: str
    variables: Mapping[str, str] = field(default_factory=dict)
    secrets: Sequence[str] = ()
    isolated: bool = True
    container: Container | None = None

    def with_variables(self, variables: Mapping[str, str]) -> Self:
        return dataclasses.replace(self, variables={**self.variables, **variables})

    def in_prefix(self, prefix: Path) -> Self:
        """The Python of a venv or conda environment, first on the PATH."""
        path = os.pathsep.join([str(prefix / "bin"), self.variables.get("PATH", os.environ.get("PATH", ""))])
        marker = "CONDA_PREFIX" if (prefix / "conda-meta").is_dir() else "VIRTUAL_ENV"
        variables = {**self.variables, "PATH": path, marker: str(prefix), "PYTHONNOUSERSITE": "1"}
        return dataclasses.replace(self, python=str(prefix / "bin" / "python"), variables=variables)

    def inherited_variables(self) -> dict[str, str]:
        inherited = public_variables(self.secrets)
        if not self.isolated:
            return inherited
        return {name: value for name, value in inherited.items() if name not in _LEAKS}

    def all_variables(self) -> dict[str, str]:
        return {**self.inherited_variables(), **self.variables}

    def run(
        self,
        guard: Guard,
        argv: Sequence[str],
        variables: Mapping[str, str],
        cwd: Path,
        without_prefixes: tuple[str, ...] = (),
        **options: Any,
    ) -> Finished:
        if self.container:
            secrets = {name: os.environ[name] for name in self.secrets if name in os.environ}
            return self.container.run(guard, argv, self._ours(variables, without_prefixes), secrets, cwd, **options)
        return guard.run(self.command(argv, variables, cwd, without_prefixes), **options)

    def command(
        self, argv: Sequence[str], variables: Mapping[str, str], cwd: Path, without_prefixes: tuple[str, ...] = ()
    ) -> Command:
        """For this machine. Variables that begin with one of `without_prefixes` come only through `variables`."""
        inherited = _without(without_prefixes, self.inherited_variables())
        return Command(argv, inherited | self._ours(variables, without_prefixes), cwd)

    def _ours(self, variables: Mapping[str, str], without_prefixes: tuple[str, ...]) -> dict[str, str]:
        return {**_without(without_prefixes, self.variables), "PYTHONUNBUFFERED": "1", **variables}

    def ask(
        self,
        guard: Guard,
        job_name: str,
        arguments: dict[str, Any],
        failure: str,
        kind: type[Failure] = EnvironmentFailure,
        timeout: float | None = _JOB_SECONDS,
    ) -> Any:
        """The result of a worker job that is not a case. `failure` begins the message if there is none."""
        job = Job.create(guard, job_name, arguments)
        finished = self.run(guard, job.argv(self.python), {}, guard.scratch, timeout=timeout)
        reply = job.take_reply()
        if reply and reply["status"] == "ok":
            return reply["result"]
        reason = reply["error"] if reply else f"the process {finished.ending}\n{finished.last_lines(8)}"
        raise kind(f"{failure}: {reason}".rstrip())
