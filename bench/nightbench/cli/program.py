"""Our tasks as invoke's, the executor that runs a command line as one chain, and the `nightbench` command."""

import inspect
import itertools
import os
import signal
import sys
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from invoke import tasks as invoke_tasks
from invoke.collection import Collection
from invoke.context import Context
from invoke.executor import Executor
from invoke.parser.argument import Argument
from invoke.parser.context import ParserContext
from invoke.program import Program
from invoke.tasks import Call

from nightbench.base.errors import BadInput, suggest
from nightbench.tasks.catalogue import TASKS, Task
from nightbench.tasks.options import Flag, Options, SwitchOrId


class InvokeTask(invoke_tasks.Task[Any]):
    def __init__(self, task: Task[...]) -> None:
        def body(context: Context, **given: object) -> object:
            """Called as a function, or by an executor of the user's own, a task is a chain of its own."""
            from nightbench.cli.line import Line

            with Line() as line:
                return line.perform(task, self.options(given, context.config.run.dry), is_followed=False)

        body.__name__, body.__doc__, self.ours = task.name, task.options.__doc__, task
        super().__init__(body, positional=[])

    def options(self, given: dict[str, Any], only_plans: bool) -> Options:
        return self.ours.options(**given | ({"plan": True} if only_plans else {}))

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        program = _join_the_running_program()
        return [_argument(flag, program) for flag in self.ours.options.flags()]


def _argument(flag: Flag[object, object], program: Program | None) -> Argument:
    kind, is_optional = flag.kind, isinstance(flag, SwitchOrId)
    # invoke refuses a task's name after a flag whose value is optional, as in `check --accept report`.
    pairs = itertools.pairwise(program.argv) if is_optional and program else ()
    if program and any(word == flag.spelling and following in program.collection for word, following in pairs):
        kind, is_optional = bool, False
    name = flag.name if "_" in flag.name else None
    return Argument(flag.spelling[2:], kind=kind, optional=is_optional, attr_name=name)


def namespace() -> Collection:
    return Collection(*map(InvokeTask, TASKS.values()))


def _join_the_running_program() -> Program | None:
    """invoke gives a collection no say in how it is run. Its Program is our caller while it asks for the flags."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Program):
        frame = frame.f_back
    program: Program | None = frame.f_locals["self"] if frame else None
    if not program or program.executor_class is not Executor:
        return program
    usual_help = program.print_task_help

    def print_help(name: str) -> None:
        """invoke would sort the flags, and show one that repeats as if it took no value."""
        if isinstance(task := program.collection[name], InvokeTask):
            print(f"Usage: {program.binary} {name} [flags] [other tasks ...]\n\n{inspect.getdoc(task)}\n\nFlags:")
            program.print_columns([(flag.usage, flag.help) for flag in task.ours.options.flags()])
        else:
            usual_help(name)

    program.executor_class, program.print_task_help = ChainExecutor, print_help  # type: ignore[method-assign]
    return program


class _Step(NamedTuple):
    call: Call
    named: Call  # the task in the line that it is, or whose `pre` or `post` it is in
    is_post: bool
    ours: tuple[Task[...], Options] | None


class _OneCall(Executor):
    """Runs a call as invoke would, but without its `pre` and `post`."""

    def normalize(self, tasks: Any) -> list[Call]:
        return list(tasks)

    def expand_calls(self, calls: list[Call]) -> list[Call]:
        return calls


class ChainExecutor(Executor):
    def execute(self, *tasks: Any) -> dict[Any, Any]:
        named = self.normalize(tasks)
        if not any(isinstance(call.task, InvokeTask) for call in self.expand_calls(named)):
            return super().execute(*tasks)
        # invoke turns this off for the sake of tasks.py. Each task would then compile all of our dependencies anew.
        sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)
        from nightbench.cli.line import Line

        with Line() as line:
            steps, stopped, has_only_planned = self._steps(named), None, False
            line.check([step.ours for step in steps])
            for step in steps:
                is_named = step.call is step.named
                if step.is_post and step.named is stopped:
                    continue
                if step.ours:
                    line.perform(*step.ours, is_followed=is_named and step.named is not steps[-1].named)
                    # With --dry, the user's tasks run, and invoke keeps their commands from running.
                    is_own_choice = not is_named and step.call.kwargs.get("plan")
                    has_only_planned |= step.ours[1].plan and not (self.config.run.dry or is_own_choice)
                elif line.code or has_only_planned:
                    stopped, why = step.named, "found a problem" if line.code else "was only planned"
                    print(f"{step.call.task.name} is not run, as an earlier task {why}", file=sys.stderr)
                else:
                    _OneCall(self.collection, self.config, self.core).execute(step.call)  # type: ignore[arg-type]
        return {}

    def _steps(self, line: Sequence[Call]) -> list[_Step]:
        """The line's calls with their `pre` and `post`, each of ours with its options."""
        names = [name for name in self.collection.task_names if isinstance(self.collection[name], InvokeTask)]
        check_words(self.core.unparsed, self.collection.to_contexts(ignore_unknown_help=True), names)
        self.config.load_collection(self.collection.configuration())
        self.config.load_shell_env()
        # A line that asks for a plan anywhere changes nothing anywhere.
        only_plans = self.config.run.dry or any(isinstance(c.task, InvokeTask) and c.kwargs.get("plan") for c in line)
        steps: list[_Step] = []
        for named in line:
            is_post = False
            for call in self.expand_calls([named]):
                task = call.task
                ours = (task.ours, task.options(call.kwargs, only_plans)) if isinstance(task, InvokeTask) else None
                # invoke drops a repeated call. One of ours in the line is kept: a second `upload` sends a newer run.
                is_repeat = self.config.tasks.dedupe and any(call == earlier.call for earlier in steps)
                if not is_repeat or (ours and call is named):
                    steps.append(_Step(call, named, is_post, ours))
                is_post = is_post or call is named
        if self.core.remainder and all(step.ours for step in steps):
            raise BadInput(f"{steps[-1].call.task.name} takes nothing after `--`, and was given: {self.core.remainder}")
        return steps


def check_words(
    words: Sequence[str], contexts: Sequence[ParserContext], ours: Container[str], core: ParserContext | None = None
) -> None:
    """Refuses the words that invoke would pass over in silence, or take for something else.

    With invoke's `core` flags, unknown words are refused too. Otherwise invoke has done that.
    """
    tasks = {str(name): context for context in contexts for name in (context.name, *context.aliases)}
    task, seen, remaining = ParserContext(), set[str](), list(words)
    while remaining:
        spelling, equals, value = (word := remaining.pop(0)).partition("=")
        if word in tasks:
            task, seen = tasks[word], set()
        elif spelling in task.flags:
            flag = task.flags[spelling]
            is_left_out = flag.optional and (not remaining or remaining[0] in tasks or remaining[0].startswith("-"))
            is_missing = equals and not value
            if flag.takes_value and not (equals or is_left_out):
                value = remaining.pop(0) if remaining else ""
                is_missing = not value or value.startswith("--")
            if task.name not in ours:
                continue
            if equals and not flag.takes_value:
                raise BadInput(f"{spelling} takes no value")
            if is_missing:
                raise BadInput(f"{spelling} needs a value")
            if spelling in seen and flag.takes_value and flag.kind is not list:
                raise BadInput(f"{task.name} takes {spelling} only once")
            seen.add(spelling)
        elif core and spelling in core.flags:
            if core.flags[spelling].takes_value and not (equals or core.flags[spelling].optional):
                del remaining[:1]
        elif core and task.name and word.startswith("-"):
            raise BadInput(f"{task.name} has no flag {spelling}. {suggest(spelling, task.flags)}")
        elif core:
            hint = " A value needs its flag before it." if task.name else ""
            raise BadInput(f"there is no task '{word}'.{hint} {suggest(word, tasks)}")


class _Program(Program):
    def parse_tasks(self) -> None:
        check_words(self.core.unparsed, self.collection.to_contexts(), self.collection.task_names, self.initial_context)
        super().parse_tasks()

    def print_help(self) -> None:
        print("Usage: nightbench TASK [flags] [TASK [flags] ...]\n\n`nightbench TASK --help` lists a task's flags.\n")
        self.list_tasks()


def main() -> None:
    version = "(a checkout)"
    if {"--version", "-V"} & set(sys.argv):  # looking it up takes time
        from importlib import metadata

        version = next((found.version for found in metadata.distributions(name="nightbench")), version)
    program = _Program(version, namespace(), name="nightbench", binary="nightbench", binary_names=["nightbench"])
    try:
        program.run()
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except BrokenPipeError:  # as in `--help | head`
        os._exit(128 + signal.SIGPIPE)
