"""The commit of the user's project, as a run records it."""

import os
import re
from typing import Any

from nightbench.guard.command import Command
from nightbench.runtime import Runtime


def describe_source(runtime: Runtime) -> dict[str, Any]:
    def git(*arguments: str) -> str:
        command = Command(["git", "--no-optional-locks", *arguments], cwd=runtime.settings.root)
        finished = runtime.guard.run(command, capture_stdout=True, timeout=60)
        return finished.stdout if finished.ok else ""

    # Untracked files do not count as dirty: CI leaves plenty of them in a checkout.
    status = git("status", "--porcelain=v2", "--branch", "--untracked-files=no").splitlines()
    heads = dict(line.split(" ", 2)[1:] for line in status if line.startswith("# branch."))
    branch, sha = (None if value.startswith("(") else value for value in _head(heads))
    remote = git("config", "--get", "remote.origin.url").strip() if status else ""
    return {
        "repo": _repository_name(remote) or os.environ.get("GITHUB_REPOSITORY") or runtime.settings.root.name,
        "branch": branch or os.environ.get("GITHUB_HEAD_REF") or os.environ.get("GITHUB_REF_NAME"),
        "sha": sha or os.environ.get("GITHUB_SHA"),
        "dirty": any(not line.startswith("#") for line in status),
    }


def _head(heads: dict[str, str]) -> tuple[str, str]:
    return heads.get("branch.head", "(none)"), heads.get("branch.oid", "(none)")


def _repository_name(remote: str) -> str:
    """`owner/name`: the same over SSH and HTTPS, and free of credentials."""
    path = re.sub(r"^(\w+://[^/]*|[^/]*:)", "", remote)
    return "/".join(path.strip("/").removesuffix(".git").split("/")[-2:])
