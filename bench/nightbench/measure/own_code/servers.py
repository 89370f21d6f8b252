"""Notices a server of the project's that runs beside a comparison. It would answer both sides with the same code."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from nightbench.envs.trees import Tree, is_compiled, is_part_of, is_program
from nightbench.measure.sides import Side
from nightbench.workloads.placeholders import UsersFile


class SharedServers:
    """Make it before the first case runs."""

    def __init__(self, side: Side) -> None:
        files = (case.suite.file for case in side.plan.cases)
        self._is_wanted = any(isinstance(file, UsersFile) and not file.shared_server for file in files)
        self._tree, self._guard = side.plan.tree, side.plan.runtime.guard
        self._before = {(each.laddr, each.raddr) for each in _sockets("tcp")} if self._is_wanted else set()

    def shared(self) -> Iterator[str]:
        """Once the cases have run. A closed connection stays listed for a minute, though not whose it was."""
        if not self._is_wanted:
            return
        sockets = _sockets("tcp")
        new = [each for each in sockets if each.raddr and (each.laddr, each.raddr) not in self._before]
        used = {address.port for each in new for address in (each.laddr, each.raddr)}
        servers = {each.pid for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr.port in used}
        started = {pid for child in self._guard.beside for pid in child.pids()}
        servers |= started.intersection(each.pid for each in sockets if each.status == psutil.CONN_LISTEN)
        # A Unix socket's connections leave no trace. An abstract or temporary one is a library's own.
        servers |= {each.pid for each in _sockets("unix") if each.laddr[:1] == "/" and "/pymp-" not in each.laddr}
        for pid in sorted(filter(None, servers)):
            if path := _project_file_of(pid, self._tree):
                yield (
                    f"one server (pid {pid}) runs {path} for both sides. Move it into a [server] table of the "
                    "suite. If it is no part of what you compare, write `shared_server = true` in the suite"
                )


def _sockets(kind: Any) -> list[Any]:
    with suppress(psutil.AccessDenied):  # macOS lists them only to root
        return psutil.net_connections(kind)
    return []


def _project_file_of(pid: int, tree: Tree) -> Path | None:
    """One that its command names, as a file or as a module."""
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        cwd, words = Path(process.cwd()), [process.exe(), *process.cmdline()]
        modules = [word.partition(":")[0].replace(".", "/") for word in words if re.fullmatch(r"[\w.]+(:\S+)?", word)]
        paths = [cwd / word for word in words]
        for script in (path for path in paths[1:3] if path.parent.name == "bin" and is_program(path)):
            if not is_compiled(script):  # a console script only imports its module
                imported = re.findall(r"(?m)^\s*from ([\w.]+) import", os.fsdecode(script.read_bytes()))
                modules += [name.replace(".", "/") for name in imported]
        for folder in (cwd, cwd / "src", tree.working, tree.working / "src"):
            paths += [
                folder / f"{module}{ending}" for module in modules for ending in (".py", "/__main__.py", "/__init__.py")
            ]
        programs = (path.resolve() for path in paths if is_program(path))
        return next((path for path in programs if is_part_of(path, tree.working.resolve())), None)
    return None
