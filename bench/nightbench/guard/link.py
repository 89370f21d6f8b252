"""The host's line to one guardian process."""

import json
import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress

import psutil

from nightbench.base.launch import module_command
from nightbench.base.masking import public_variables
from nightbench.guard import channel
from nightbench.guard.command import Command
from nightbench.guard.journal import Journal
from nightbench.guard.processes import OWNER_VARIABLE

# A guardian learns of the host's death from a closed socket, which a fork of the user's program would keep open.
_connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_connections() -> None:
    for connection in _connections:
        connection.close()


os.register_at_fork(after_in_child=_close_connections)


class Link:
    def __init__(self, module: str, owner: str, journal: Journal | None = None, lifeline: int | None = None) -> None:
        self._owner = owner
        self.connection, theirs = socket.socketpair()
        _connections.add(self.connection)
        setup = {
            "host": theirs.fileno(),
            "host_pid": os.getpid(),
            "lifeline": lifeline,
            "journal": str(journal.folder) if journal else None,
            "journal_lock": journal.lock if journal else None,
        }
        variables = public_variables()
        # At the end of a job, GitHub's runner kills whatever carries this variable.
        variables.pop("RUNNER_TRACKING_ID", None)
        inherited = (theirs.fileno(), lifeline, journal.lock if journal else None)
        with theirs:
            self._guardian = subprocess.Popen(
                module_command(sys.executable, module, json.dumps(setup)),
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor for descriptor in inherited if descriptor is not None],
                start_new_session=True,
            )

    def start(self, command: Command, outputs: Sequence[int], lingers: bool = False) -> None:
        """A child that `lingers` has ended only when its last descendant has."""
        message = {
            "do": "start",
            "argv": list(command.argv),
            "variables": {**command.variables, OWNER_VARIABLE: self._owner},
            "cwd": str(command.cwd or os.getcwd()),
            "lingers": lingers,
        }
        channel.send(self.connection, message, outputs)

    def descendants(self) -> list[psutil.Process]:
        """The child's whole tree, parents first. The guardian adopts its orphans."""
        with suppress(psutil.Error):
            return psutil.Process(self._guardian.pid).children(recursive=True)
        return []

    def leave(self) -> None:
        """Returns when the guardian has ended its child's whole tree, and gone."""
        with suppress(ConnectionError):
            channel.send(self.connection, {"do": "leave"})
        self._guardian.wait()
