"""The undo of a container. Apart from container.py, so that the guardian imports little."""

from typing import Any

from nightbench.errors import CleanupIncomplete
from nightbench.guard.undo import RunCommand


def remove_container(entry: dict[str, Any], run: RunCommand) -> None:
    engine, name = entry["engine"], entry["name"]
    # Files that its root left in our folders could not be deleted from outside.
    for folder in entry["written"]:
        run([engine, "exec", "--user", "0:0", name, "chown", "-hR", f"--reference={folder}", folder])
    # `podman rm --force` would first wait ten seconds for it to stop.
    run([engine, "kill", name])
    code, output = run([engine, "rm", "--force", "--volumes", name])
    if code and "no such container" not in output.lower():
        raise CleanupIncomplete(output.strip() or f"{engine} exited with code {code}")
