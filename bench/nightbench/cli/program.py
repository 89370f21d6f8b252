"""The `nightbench` command: invoke, with our tasks built in."""

import os
import signal
import sys
from importlib import metadata

from invoke.program import Program

from nightbench.cli.task import check_words
from nightbench.cli.tasks import flags_of, namespace
from nightbench.errors import BadInput, suggest


def _version() -> str:
    try:
        return metadata.version("nightbench")
    except metadata.PackageNotFoundError:
        return "(a checkout)"


def main() -> None:
    tasks = namespace()
    words = sys.argv[1:]
    try:
        if words and not words[0].startswith("-"):
            if words[0] not in tasks.task_names:
                raise BadInput(f"there is no task '{words[0]}'. {suggest(words[0], tasks.task_names)}")
            check_words(words[0], flags_of(words[0]), words[1:], strict=True)
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    version = _version() if {"--version", "-V"} & set(words) else None
    program = Program(
        name="nightbench", binary="nightbench", binary_names=["nightbench"], version=version, namespace=tasks
    )
    try:
        program.run()
    except BrokenPipeError:  # as in `--help | head`
        os._exit(128 + signal.SIGPIPE)
