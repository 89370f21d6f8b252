"""Commits as a message names them: the user's, with their links and changed lines, and PyTorch's between two builds."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from nightbench.base.errors import UploadFailure
from nightbench.envs.package_history import NIGHTLY_MESSAGE
from nightbench.guard.runtime import Runtime
from nightbench.measure.source import git, is_code
from nightbench.model.bisection import CommitRange

_REMOTE = re.compile(r"(?:(?:https?|ssh)://)?(?:[^@/]+@)?([\w-]+(?:\.[\w-]+)+)(?::\d+(?=/))?[:/](.+?)(?:\.git)?/?")
_FILE_OR_HUNK = re.compile(r"(?m)^\+\+\+ b/(.+?)\t?$|^@@ \S+ \+(\d+).*\n((?:[-\\].*\n)*)(?:\+(.*))?")
_NOT_MEASURED = re.compile(r"(^|/)(tests?|docs?|\.github)/")


class ChangedLine(NamedTuple):
    path: str
    number: int
    text: str


@dataclass(frozen=True)
class Commits:
    """Of one project, as far as the clone that we are in has them."""

    repo: str
    runtime: Runtime

    def link(self, *path: str) -> str:
        """To a page of the project on GitHub, or on a server with the same paths. Empty where none is known."""
        if self.repo == os.environ.get("GITHUB_REPOSITORY"):
            home = f"{os.environ.get('GITHUB_SERVER_URL') or 'https://github.com'}/{self.repo}"
        else:
            remote = _REMOTE.fullmatch(git(self.runtime, "config", "--get", "remote.origin.url") or "")
            if not (remote and self.repo and remote[2].endswith(self.repo)):
                return ""
            home = f"https://{remote[1]}/{quote(remote[2])}"
        return "/".join([home, *map(quote, path)])

    def between(self, good: str, bad: str) -> list[str]:
        """Each as its subject and author, the newest first."""
        log = git(self.runtime, "log", "--first-parent", "--format=%s, by %an", "--end-of-options", f"{good}..{bad}")
        return (log or "").splitlines()

    def changed_lines(self, good: str, bad: str) -> list[ChangedLine]:
        """The first of each place where code differs. Tests and docs come last."""
        flags = ["--unified=0", "--no-color", "--no-ext-diff", "--diff-filter=d", "--src-prefix=a/", "--dst-prefix=b/"]
        difference = git(self.runtime, "-c", "core.quotePath=false", "diff", *flags, "--end-of-options", good, bad)
        found, path = [], ""
        for name, number, removed, added in _FILE_OR_HUNK.findall(f"{difference or ''}\n"):
            if name:
                path = name
            elif is_code(Path(path)):
                text = added.strip() or "removed: " + removed[1:].partition("\n")[0].strip()
                found.append(ChangedLine(path, max(1, int(number)), text))
        return sorted(found, key=lambda line: bool(_NOT_MEASURED.search(line.path)))


def commit_range(good: str | None, bad: str | None) -> CommitRange | None:
    """The link to PyTorch's commits between two builds: on main, if GitHub's API says where they lie there."""
    if not (good and bad and good != bad and re.fullmatch(r"[0-9a-f]{80}", good + bad)):
        return None
    branch = "nightly"
    if (first := _on_main(good)) and (last := _on_main(bad)):
        branch, good, bad = "main", first, last
    return CommitRange(branch=branch, url=f"https://github.com/pytorch/pytorch/compare/{good}...{bad}")


def _on_main(commit: str) -> str | None:
    from nightbench.notify.github_api import Api  # its HTTP client is slow to import

    api = Api.of_public("pytorch/pytorch")
    with suppress(UploadFailure):
        found = api.attempt(lambda: NIGHTLY_MESSAGE.search(api.read(f"git/commits/{commit}")["message"]))
        return found[1] if found else None
    return None
