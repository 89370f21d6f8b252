"""The `nightbench` command: invoke, with our tasks built in."""

import os
import signal
import sys
from importlib import metadata

from invoke.program import Program

from nightbench.base.errors import BadInput
from nightbench.cli.invoking import check_words, namespace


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
        version = next((found.version for found in metadata.distributions(name="nightbench")), version)
    program = _Program(version, namespace(), name="nightbench", binary="nightbench", binary_names=["nightbench"])
    try:
        program.run()
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except BrokenPipeError:  # as in `--help | head`
        os._exit(128 + signal.SIGPIPE)
