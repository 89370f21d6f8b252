"""A chain that was started from invoke: its failures are printed, and become the process's exit code."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from nightbench.base import errors, signals
from nightbench.base.console import Console
from nightbench.base.errors import Failure, Interrupted
from nightbench.base.launch import UNFIT_NOTE_VARIABLE
from nightbench.base.masking import mask_document
from nightbench.tasks.catalogue import Task
from nightbench.tasks.chain import Chain
from nightbench.tasks.options import Options


class Line:
    def __init__(self) -> None:
        self._chain = Chain()
        self.code = 0  # the first that was not 0

    def __enter__(self) -> Self:
        return self

    def check(self, steps: Sequence[tuple[Task[...], Options] | None]) -> None:
        """Refuses bad flags before the first task starts. None stands for a task of the user's own."""
        self._chain.keeps_stdout_free = any(step and step[1].needs_stdout for step in steps)
        files_are_final, trial = True, Chain()  # what a task passes on must not reach those before it
        with signals.handled():
            for step in steps if len(steps) > 1 else ():  # a task alone checks itself
                if step:
                    settings = trial.settings_for(step[1])
                    if files_are_final:
                        step[1].check_files(settings)
                files_are_final = files_are_final and step is not None and step[0].name != "init"

    def perform(self, task: Task[...], options: Options, is_followed: bool) -> object:
        """Returns the task's document. A finding, which is a failed case or a regression, lets the line go on."""
        try:
            with signals.handled():
                return mask_document(self._chain.perform(task, options, is_followed))
        except errors.GuardianLost:
            raise
        except (errors.RunFailure, errors.Regression) as finding:
            self._report(finding)
        return None

    def _report(self, ending: Failure | Interrupted) -> None:
        self.code = ending.exit_code if isinstance(ending, errors.CleanupIncomplete) else self.code or ending.exit_code
        if isinstance(ending, errors.UnfitMachine) and (note := os.environ.get(UNFIT_NOTE_VARIABLE)):
            os.write(int(note), str(ending).encode())
        else:
            with suppress(Interrupted):  # stderr is closed
                Console().error(str(ending))

    def __exit__(self, kind: object, ending: BaseException | None, traceback: object) -> None:
        """The user's own exception goes on its way, unless the cleanup is incomplete."""
        endings = [ending] if isinstance(ending, Failure | Interrupted) else []
        try:
            with signals.handled():
                self._chain.close()
        except (Failure, Interrupted) as late:
            endings.append(late)
        for found in endings:
            self._report(found)
        if endings or (self.code and not ending):
            sys.exit(self.code)
