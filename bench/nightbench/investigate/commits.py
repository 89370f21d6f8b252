"""The link to the PyTorch commits between two nightlies."""

import json
import os
import re
import urllib.request
from http.client import HTTPException

_REPOSITORY = "pytorch/pytorch"
_API_VARIABLE = "NIGHTBENCH_GITHUB_API"
# A nightly is one commit on the `nightly` branch: the tree of a commit on main, which its message names.
_NIGHTLY_MESSAGE = re.compile(r"nightly release \(([0-9a-f]{40})\)")


def _on_main(commit: str) -> str | None:
    api = os.environ.get(_API_VARIABLE) or "https://api.github.com"
    try:
        with urllib.request.urlopen(f"{api}/repos/{_REPOSITORY}/git/commits/{commit}", timeout=10) as response:
            found = _NIGHTLY_MESSAGE.search(json.load(response)["message"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError):
        return None
    return found[1] if found else None


def commit_range(good: str | None, bad: str | None) -> dict[str, str] | None:
    if not (good and bad and re.fullmatch(r"[0-9a-f]{80}", good + bad)):
        return None
    first = _on_main(good)
    last = first and _on_main(bad)
    branch, ends = ("main", (first, last)) if last else ("nightly", (good, bad))
    return {"branch": branch, "url": f"https://github.com/{_REPOSITORY}/compare/{ends[0]}...{ends[1]}"}
