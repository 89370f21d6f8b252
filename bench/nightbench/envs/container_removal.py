"""The undo of a container. Apart from container.py, so that the guardian imports little."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from nightbench.base.errors import CleanupIncomplete
from nightbench.guard.undo import RunCommand

_PATHS_PER_COMMAND = 200
_CLOCK_SLACK_SECONDS = 0.1  # the kernel stamps files with a coarse clock


def remove_container(entry: dict[str, Any], run: RunCommand) -> None:
    engine, name = entry["engine"], entry["name"]
    # Files that its root left in our folders could not be deleted from outside.
    for folder in entry["written"]:
        run([engine, "exec", "--user", "0:0", name, "chown", "-hR", f"--reference={folder}", folder])
    hand_back(engine, name, entry.get("projects", {}), run)
    # `podman rm --force` would first wait ten seconds for it to stop.
    run([engine, "kill", name])
    code, output = run([engine, "rm", "--force", "--volumes", name])
    if code and "no such container" not in output.lower():
        raise CleanupIncomplete(output.strip() or f"{engine} exited with code {code}")


def hand_back(engine: str, name: str, projects: Mapping[str, float], run: RunCommand) -> None:
    """Gives each project's owner what root has made there since the given time. Older files of root's stay so."""
    for folder, since in projects.items():
        is_roots = not os.path.isdir(folder) or os.stat(folder).st_uid == 0
        paths = [] if is_roots else list(_made_by_root(folder, since - _CLOCK_SLACK_SECONDS))
        for start in range(0, len(paths), _PATHS_PER_COMMAND):
            batch = paths[start : start + _PATHS_PER_COMMAND]
            run([engine, "exec", "--user", "0:0", name, "chown", "-hR", f"--reference={folder}", *batch])


def _made_by_root(folder: str, since: float) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            found = entry.stat(follow_symlinks=False)
            if found.st_uid == 0 and found.st_ctime >= since:
                yield entry.path
            elif entry.is_dir(follow_symlinks=False):
                yield from _made_by_root(entry.path, since)
