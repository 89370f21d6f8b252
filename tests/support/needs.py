"""Something that a test needs may be missing on a laptop, but never in CI."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def shared(name):
    """Reference files lie beside the checkout. They are not part of the project, so CI may lack them too."""
    path = Path(__file__).parents[3] / "shared" / name
    return path if path.exists() else pytest.skip(f"needs ../shared/{name}")


def program(name):
    """.ci/run puts the servers and linters from conda-forge into .nox/tools."""
    tools = Path(__file__).parents[2] / ".nox/tools/bin"
    return shutil.which(name, path=tools) or shutil.which(name) or missing(name)


def on_small_disk(folder, size):
    """A wrapper that runs a command with a small tmpfs at `folder`, and keeps its files in `folder`.after."""
    folder.mkdir(parents=True, exist_ok=True)
    script = f'mount -t tmpfs -o size={size} small "$0" || exit 99; "$@"; code=$?; cp -r "$0" "$0.after"; exit $code'
    if subprocess.run([program("unshare"), "-rm", "mount", "-t", "tmpfs", "small", folder], check=False).returncode:
        missing("user namespaces, to mount a small disk")
    return ["unshare", "-rm", "sh", "-c", script, str(folder)]
