"""Our tasks as invoke's, and the executor that runs a whole command line as one chain."""

import dataclasses
import inspect
import sys
from collections.abc import Container, Sequence
from typing import Any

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
from nightbench.tasks.options import Options, Repeated, Switch


class InvokeTask(invoke_tasks.Task[Any]):
    def __init__(self, task: Task[...]) -> None:
        def body(context: Context, **given: Any) -> Any:
            """Called as a function, a task is a chain of its own."""
            from nightbench.cli.line import Line

            with Line() as line:
                return line.call(task, self.options(given, context.config.run.dry))

        flags, parameter = task.options.flags(), inspect.Parameter
        keywords = [
            parameter(flag.name, parameter.KEYWORD_ONLY, default=False if isinstance(flag, Switch) else None)
            for flag in flags
        ]
        body.__name__, body.__doc__ = task.name, task.options.__doc__
        body.__signature__ = inspect.Signature([parameter("context", parameter.POSITIONAL_ONLY), *keywords])  # type: ignore[attr-defined]
        repeated = [flag.name for flag in flags if isinstance(flag, Repeated)]
        helps = {flag.name: flag.help for flag in flags}
        super().__init__(body, name=task.name, help=helps, iterable=repeated, positional=[], auto_shortflags=False)
        self.ours = task

    def options(self, given: dict[str, Any], only_plans: bool) -> Options:
        return self.ours.options(**given | ({"plan": True} if only_plans else {}))

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        _join_the_running_program()
        return super().get_arguments(ignore_unknown_help)


def namespace() -> Collection:
    return Collection(*map(InvokeTask, TASKS.values()))


def _join_the_running_program() -> None:
    """invoke gives a collection no say in how it is run. Its Program is our caller while it asks for the flags."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Program):
        frame = frame.f_back
    if frame and (program := frame.f_locals["self"]).executor_class is Executor:
        usual_help = program.print_task_help
        program.executor_class = ChainExecutor
        program.print_task_help = lambda name: (
            _print_help(name, program) if isinstance(program.collection[name], InvokeTask) else usual_help(name)
        )


def _print_help(name: str, program: Program) -> None:
    """invoke would sort the flags, and show one that repeats as if it took no value."""
    options = program.collection[name].ours.options
    print(f"Usage: {program.binary} {name} [flags] [other tasks ...]\n\n{inspect.getdoc(options)}\n\nFlags:")
    program.print_columns(
        [
            (
                flag.spelling + " VALUE" * (not isinstance(flag, Switch)),
                flag.help + " Repeats." * isinstance(flag, Repeated),
            )
            for flag in options.flags()
        ]
    )


@dataclasses.dataclass(frozen=True)
class _Step:
    call: Call
    named: Call  # the task in the line that it is, or whose `pre` or `post` it is in
    is_post: bool

    @property
    def ours(self) -> InvokeTask | None:
        return self.call.task if isinstance(self.call.task, InvokeTask) else None


class _OneCall(Executor):
    """Runs a call as invoke would, but without its `pre` and `post`."""

    def normalize(self, tasks: Any) -> list[Call]:
        return list(tasks)

    def expand_calls(self, calls: list[Call]) -> list[Call]:
        return calls


class ChainExecutor(Executor):
    def execute(self, *tasks: Any) -> dict[Any, Any]:
        steps = self._steps(self.normalize(tasks))
        if not any(step.ours for step in steps):
            return super().execute(*tasks)
        from nightbench.cli.line import Line

        results: dict[Any, Any] = {}
        stopped: list[Call] = []
        has_only_planned = False
        with Line() as line:
            checked = self._checked(steps)
            line.check(
                [(step.ours.ours, o) if step.ours and o else None for step, o in zip(steps, checked, strict=True)]
            )
            for step, options in zip(steps, checked, strict=True):
                if step.is_post and any(step.named is named for named in stopped):
                    continue
                if step.ours and options:
                    is_followed = step.call is step.named and step.named is not steps[-1].named
                    line.perform(step.ours.ours, options, is_followed)
                    # With --dry, the user's tasks run, and invoke keeps their commands from running.
                    is_own_choice = step.call is not step.named and step.call.kwargs.get("plan")
                    has_only_planned |= options.plan and not (self.config.run.dry or is_own_choice)
                elif line.code or has_only_planned:
                    stopped.append(step.named)
                    why = "found a problem" if line.code else "was only planned"
                    print(f"{step.call.task.name} is not run, as an earlier task {why}", file=sys.stderr)
                else:
                    results |= _OneCall(self.collection, self.config, self.core).execute(step.call)  # type: ignore[arg-type]
        return results

    def _steps(self, line: Sequence[Call]) -> list[_Step]:
        """invoke drops a repeated call. One of ours in the line is kept: a second `upload` sends a newer run."""
        steps: list[_Step] = []
        for named in line:
            is_post = False
            for call in self.expand_calls([named]):
                step, is_post = _Step(call, named, is_post), is_post or call is named
                is_repeat = self.config.tasks.dedupe and any(call == earlier.call for earlier in steps)
                if not is_repeat or (step.ours and call is named):
                    steps.append(step)
        return steps

    def _checked(self, steps: list[_Step]) -> list[Options | None]:
        ours = [name for name in self.collection.task_names if isinstance(self.collection[name], InvokeTask)]
        if all(step.ours for step in steps) and self.core.remainder:
            raise BadInput(f"{steps[-1].call.task.name} takes nothing after `--`, and was given: {self.core.remainder}")
        check_words(self.core.unparsed, self.collection.to_contexts(ignore_unknown_help=True), ours)
        self.config.load_collection(self.collection.configuration())
        self.config.load_shell_env()
        # A line that asks for a plan anywhere changes nothing anywhere.
        only_plans = self.config.run.dry or any(
            step.ours and step.named.kwargs.get("plan") for step in steps if step.call is step.named
        )
        return [step.ours.options(step.call.kwargs, only_plans) if step.ours else None for step in steps]


def check_words(
    words: Sequence[str], contexts: Sequence[ParserContext], ours: Container[str], core: ParserContext | None = None
) -> None:
    """With invoke's `core` flags, unknown words are refused too. Otherwise invoke has done that."""
    tasks = {str(name): context for context in contexts for name in (context.name, *context.aliases)}
    task, seen, remaining = ParserContext(), set[str](), iter(words)
    for word in remaining:
        spelling, equals, value = word.partition("=")
        if word in tasks:
            task, seen = tasks[word], set()
        elif spelling in task.flags:
            flag = task.flags[spelling]
            value = next(remaining, "") if flag.takes_value and not (equals or flag.optional) else value
            if task.name not in ours:
                continue
            if equals and not flag.takes_value:
                raise BadInput(f"{spelling} takes no value")
            if flag.takes_value and (not value or (not equals and value.startswith("--"))):
                raise BadInput(f"{spelling} needs a value")
            if spelling in seen and flag.takes_value and flag.kind is not list:
                raise BadInput(f"{task.name} takes {spelling} only once")
            seen.add(spelling)
        elif core and spelling in core.flags:
            if core.flags[spelling].takes_value and not (equals or core.flags[spelling].optional):
                next(remaining, None)
        elif core and task.name and word.startswith("-"):
            raise BadInput(f"{task.name} has no flag {spelling}. {suggest(spelling, task.flags)}")
        elif core:
            hint = " A value needs its flag before it." * bool(task.name)
            raise BadInput(f"there is no task '{word}'.{hint} {suggest(word, tasks)}")
