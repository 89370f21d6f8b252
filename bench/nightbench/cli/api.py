"""`nightbench.chain()`: the tasks as methods, and the user's own steps under the same cleanup."""

import os
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from nightbench.base import signals
from nightbench.base.console import Console
from nightbench.base.errors import BadInput, EnvironmentFailure, Failure, Interrupted, RunFailure, failing_as
from nightbench.base.masking import declare_secrets_in, mask, mask_document, public_variables, withheld_note
from nightbench.guard.command import Command, last_lines
from nightbench.guard.readiness import Address
from nightbench.specs.settings import load_settings
from nightbench.tasks import chain
from nightbench.tasks.catalogue import Task, Tasks
from nightbench.tasks.options import Options, Scalar

Folder = str | os.PathLike[str] | None


class Chain(Tasks):
    """Each task is a method that returns what `--json` prints, or raises `nightbench.Failure`."""

    def __init__(self) -> None:
        self._chain: chain.Chain | None = None
        self._signalled: Failure | None = None

    def __enter__(self) -> Self:
        self._chain, self._signalled = self._chain or chain.Chain(), None
        return self

    def __exit__(self, kind: object, ending: BaseException | None, traceback: object) -> None:
        signalled, self._signalled = self._signalled, None
        try:
            with self._step() as running:
                running.close()
        finally:
            self._chain = None
            signals.forget()
        if signalled and not ending:
            raise signalled

    @contextmanager
    def _step(self) -> Iterator[chain.Chain]:
        """Between steps the signals are the program's own. If one kills it, the guardian cleans up."""
        if self._chain is None:
            raise RuntimeError("a chain works only inside `with nightbench.chain() as night:`")
        if self._signalled:
            raise self._signalled  # a loop that catches failures must not go on after Ctrl-C
        try:
            with signals.handled():
                yield self._chain
        except Interrupted as interrupted:
            self._signalled = failure = Failure(str(interrupted))
            failure.exit_code, failure.result = interrupted.exit_code, mask_document(interrupted.result)
            raise failure from None
        except Failure as failure:
            failure.args, failure.result = (mask(str(failure)),), mask_document(failure.result)
            raise

    def _perform(self, task: Task[...], options: Options) -> Any:
        with self._step() as running:
            return mask_document(running.perform(task, options, is_followed=True))

    def run(self, argv: Sequence[Scalar], *, cwd: Folder = None, env: Mapping[str, str] | None = None) -> None:
        """Runs a command to its end. Whatever it has started is ended with it. `env` adds variables."""
        command = _command(argv, cwd, env)
        with self._step() as running:
            finished = running.guard(load_settings({})).run(command, echo=Console().say)
            if not finished.ok:
                raise RunFailure(f"`{shlex.join(command.argv)}` {finished.ending}\n{finished.last_lines(3)}".strip())

    def start(
        self,
        argv: Sequence[Scalar],
        *,
        cwd: Folder = None,
        env: Mapping[str, str] | None = None,
        ready: str | None = None,
        timeout: float = 1800,
    ) -> None:
        """Starts a command that runs beside the chain. The cleanup ends it, and whatever it has started.

        With `ready`, an http:// or tcp:// address, it waits up to `timeout` seconds for an answer from there.
        """
        command = _command(argv, cwd, env)
        program = Path(command.cwd or "", command.argv[0]) if "/" in command.argv[0] else command.argv[0]
        if not shutil.which(program, path=command.variables.get("PATH")):
            raise BadInput(f"cannot start {argv[0]}: there is no such program")
        address = None if ready is None else Address.parse(ready, "`ready`")
        with self._step() as running:
            if address and address.is_taken:
                raise RunFailure(f"cannot start {argv[0]}: another program already listens at {ready}")
            guard = running.guard(load_settings({}))
            child = guard.start(command, Console(json_output=True).say)
            if address and (problem := address.wait(child, timeout)):
                guard.beside.remove(child)
                child.end()
                raise RunFailure(f"`{shlex.join(command.argv)}` {problem}\n{last_lines(child.printed)}".strip())

    def defer(self, argv: Sequence[Scalar], *, cwd: Folder = None) -> None:
        """Has the cleanup run a command, even after `kill -9`. The last one that was deferred runs first."""
        command = _command(argv, cwd, None)
        with self._step() as running, signals.deferred(), failing_as(EnvironmentFailure, "write the undo journal"):
            guard = running.guard(load_settings({}))
            guard.record("command", argv=command.argv, cwd=str(command.cwd), text=mask(shlex.join(command.argv)))
            guard.keep()


def _command(argv: Sequence[Scalar], cwd: Folder, env: Mapping[str, str] | None) -> Command:
    if isinstance(argv, str | bytes) or not argv:
        raise TypeError(f"a command is a list of words, such as ['sleep', '1'], not {argv!r}")
    if not (folder := Path(cwd or ".").absolute()).is_dir():
        raise BadInput(f"there is no folder {folder}")
    added = {name: str(value) for name, value in (env or {}).items()}
    declare_secrets_in(added)
    if note := withheld_note(added, str(argv[0])):
        Console(json_output=True).say(note)
    return Command(list(map(str, argv)), public_variables() | added, folder)
