"""The `nightbench` command: invoke, with our tasks built in."""

import os
import signal
import sys
from importlib import metadata

from invoke.program import Program

from nightbench.base.errors import BadInput
from nightbench.cli.invoking import check_words, namespace


def _version() -> str:
    try:
        return metadata.version("nightbench")
    except metadata.PackageNotFoundError:
        return "(a checkout)"


class _Program(Program):
    def parse_tasks(self) -> None:
        check_words(self.core.unparsed, self.collection.to_contexts(), self.collection.task_names, self.initial_context)
        super().parse_tasks()

    def print_help(self) -> None:
        print("Usage: nightbench TASK [flags] [TASK [flags] ...]\n\n`nightbench TASK --help` lists a task's flags.\n")
        self.list_tasks()


def main() -> None:
    version = _version() if {"--version", "-V"} & set(sys.argv[1:]) else None
    program = _Program(
        name="nightbench", binary="nightbench", binary_names=["nightbench"], version=version, namespace=namespace()
    )
    try:
        program.run()
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except BrokenPipeError:  # as in `--help | head`
        os._exit(128 + signal.SIGPIPE)
