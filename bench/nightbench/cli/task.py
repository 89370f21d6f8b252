"""One wrapper for all tasks: it mends invoke's handling of flags, and owns the exit code."""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from invoke.context import Context
from invoke.tasks import Task

from nightbench.errors import BadInput, Failure, Interrupted, UnfitMachine, suggest
from nightbench.launch import UNFIT_NOTE_VARIABLE


@dataclass(frozen=True)
class Flag:
    name: str
    help: str
    kind: str = "value"  # or "switch", or "list" for one that repeats

    @property
    def spelling(self) -> str:
        return f"--{self.name.replace('_', '-')}"


COMMON_FLAGS = (
    Flag("plan", "Show what would happen, and change nothing.", "switch"),
    Flag("json", "Print one JSON document on stdout, and all else on stderr.", "switch"),
)


def make_task(name: str, summary: str, example: str, flags: Sequence[Flag], action: str) -> Task[Any]:
    """`action` names a function of cli/actions, imported only when it runs, to keep `invoke -l` quick."""
    flags = (*flags, *COMMON_FLAGS)

    def body(context: Context, **given: Any) -> None:
        given = {flag.name: _default(flag) for flag in flags} | given
        given["plan"] = given["plan"] or context.config.run.dry
        if code := _exit_code_of(lambda: _run(name, flags, action, given, context.remainder)):
            sys.exit(code)

    body.__name__, body.__doc__ = name, f"{summary}\n\nExample: {example}"
    parameters = [inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=_default(f)) for f in flags]
    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    body.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    return Task(
        body,
        name=name,
        # invoke shows a flag that repeats as if it took no value.
        help={flag.name: "(=STRING) " * (flag.kind == "list") + flag.help for flag in flags},
        iterable=[flag.name for flag in flags if flag.kind == "list"],
        positional=[],
        auto_shortflags=False,
    )


def _default(flag: Flag) -> Any:
    return False if flag.kind == "switch" else None


def _run(name: str, flags: Sequence[Flag], action: str, given: dict[str, Any], remainder: str) -> None:
    from nightbench.cli.lifecycle import perform

    if remainder:
        raise BadInput(f"{name} takes nothing after `--`, and was given: {remainder}")
    if name in sys.argv:
        check_words(name, flags, sys.argv[sys.argv.index(name) + 1 :])
    perform(
        action, {flag.name: (given[flag.name] or []) if flag.kind == "list" else given[flag.name] for flag in flags}
    )


def check_words(task: str, flags: Sequence[Flag], words: Sequence[str], strict: bool = False) -> None:
    """Refuse what invoke would pass over in silence. `strict` also refuses what only invoke itself knows."""
    by_spelling = {flag.spelling: flag for flag in flags}
    remaining = iter(words)
    for word in remaining:
        spelling, equals, value = word.partition("=")
        if not word.startswith("-"):
            raise BadInput(
                f"{task} does not take the word '{word}'. Each value needs its flag, and one task runs at a time"
            )
        if (flag := by_spelling.get(spelling)) is None:
            if strict and spelling not in ("--help", "-h", "--dry", "--"):
                raise BadInput(f"{task} has no flag {spelling}. {suggest(spelling, by_spelling)}")
            return
        if flag.kind == "switch":
            if equals:
                raise BadInput(f"{spelling} takes no value")
        elif not (value := value if equals else next(remaining, "")) or (not equals and value.startswith("--")):
            raise BadInput(f"{spelling} needs a value")


def _exit_code_of(work: Callable[[], None]) -> int:
    from nightbench.console import Console
    from nightbench.guard import signals

    try:
        with signals.handled():
            work()
    except (Failure, Interrupted) as ending:
        if isinstance(ending, UnfitMachine) and (note := os.environ.get(UNFIT_NOTE_VARIABLE)):
            os.write(int(note), str(ending).encode())
        else:
            try:
                Console().error(str(ending))
            except Interrupted:
                return ending.exit_code
        return ending.exit_code
    return 0
