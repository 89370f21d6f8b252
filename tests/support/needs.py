"""Something that a test needs may be missing on a laptop, but never in CI."""

import os
import shutil
import subprocess

import pytest


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name):
    return shutil.which(name) or missing(name)


def on_small_disk(folder, size):
    """A wrapper that runs a command with a small tmpfs at `folder`, and keeps its files in `folder`.after."""
    folder.mkdir(parents=True, exist_ok=True)
    script = f'mount -t tmpfs -o size={size} small "$0" || exit 99; "$@"; code=$?; cp -r "$0" "$0.after"; exit $code'
    if subprocess.run([program("unshare"), "-rm", "mount", "-t", "tmpfs", "small", folder], check=False).returncode:
        missing("user namespaces, to mount a small disk")
    return ["unshare", "-rm", "sh", "-c", script, str(folder)]
