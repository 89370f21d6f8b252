"""Refuses the words of a command line that invoke would pass over in silence, or take for something else."""

from collections.abc import Collection, Sequence

from invoke.parser.context import ParserContext

from nightbench.base.errors import BadInput, suggest


def check_words(
    words: Sequence[str], contexts: Sequence[ParserContext], ours: Collection[str], core: ParserContext | None = None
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
