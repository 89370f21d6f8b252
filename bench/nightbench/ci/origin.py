"""Where CI can get this very nightbench: from the place that it was installed from, or else as a wheel."""

import base64
import hashlib
import io
import json
import re
import tomllib
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from nightbench.base.launch import PACKAGE, shipped
from nightbench.base.masking import without_url_credentials
from nightbench.guard.runtime import Runtime
from nightbench.measure.source import git

_CHECKOUT = PACKAGE.parents[1]


def _is_checkout() -> bool:
    return PACKAGE.parent.name == "bench" and (_CHECKOUT / "pyproject.toml").is_file()


def _origin() -> dict[str, Any]:
    """PyPA's direct_url.json. An install from an index has none."""
    if _is_checkout():
        return {"url": _CHECKOUT.as_uri(), "dir_info": {}}
    with suppress(metadata.PackageNotFoundError, ValueError):
        return dict(json.loads(metadata.distribution("nightbench").read_text("direct_url.json") or "{}"))
    return {}


def requirement_of(origin: dict[str, Any], runtime: Runtime) -> str | None:
    """None where no server is known to have it. The bare name is not ours on PyPI."""
    url, commit = origin.get("url", ""), origin.get("vcs_info", {}).get("commit_id")
    inside = origin.get("subdirectory", "")
    if url.startswith("file:"):
        if "archive_info" in origin:
            return None
        clone = ("-C", unquote(urlsplit(url).path))
        url = git(runtime, *clone, "config", "--get", "remote.origin.url") or ""
        if not commit and git(runtime, *clone, "status", "--porcelain", "--untracked-files=no") == "":
            commit = git(runtime, *clone, "rev-parse", "HEAD")
        if not (commit and git(runtime, *clone, "for-each-ref", f"--contains={commit}", "refs/remotes/origin")):
            return None
        inside = f"{git(runtime, *clone, 'rev-parse', '--show-prefix')}{inside}".rstrip("/")
    # A runner has no SSH key.
    url = without_url_credentials(re.sub(r"^(?:ssh://)?git@([^:/]+)(?::\d+/|[:/])", r"https://\1/", url))
    if not url.startswith(("https://", "http://")):
        return None
    return (f"git+{url}@{commit}" if commit else url) + f"#subdirectory={inside}" * bool(inside)


def package_requirement(runtime: Runtime) -> str | None:
    return requirement_of(_origin(), runtime)


def _description() -> tuple[str, list[str]]:
    """The version, and the requirements."""
    if _is_checkout():
        project = tomllib.loads((_CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
        return project["version"], project["dependencies"]
    return metadata.version("nightbench"), [
        line for line in metadata.requires("nightbench") or [] if "extra ==" not in line
    ]


def own_wheel() -> tuple[str, bytes]:
    """The running package, packed again. Returns the file's name and content."""
    version, requirements = _description()
    folders = {
        "nightbench": PACKAGE,
        "nightbench/envspecs": shipped("envspecs"),
        "nightbench/examples": shipped("examples"),
    }
    content = {
        f"{name}/{path.relative_to(folder)}": path.read_bytes()
        for name, folder in folders.items()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    content["nightbench/examples/nightbench.yml"] = reusable_workflow().read_bytes()
    info = f"nightbench-{version}.dist-info"
    heads = [
        "Metadata-Version: 2.1",
        "Name: nightbench",
        f"Version: {version}",
        "License: MIT",
        "Requires-Python: >=3.11",
    ]
    content[f"{info}/METADATA"] = "\n".join([*heads, *(f"Requires-Dist: {line}" for line in requirements), ""]).encode()
    content[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: nightbench\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    content[f"{info}/entry_points.txt"] = b"[console_scripts]\nnightbench = nightbench.cli.program:main\n"
    lines = [f"{name},sha256={_checksum(data)},{len(data)}\n" for name, data in content.items()]
    content[f"{info}/RECORD"] = "".join([*lines, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in content.items():
            archive.writestr(name, data)
    return f"nightbench-{version}-py3-none-any.whl", packed.getvalue()


def _checksum(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def reusable_workflow() -> Path:
    return shipped("examples/nightbench.yml", ".github/workflows/nightbench.yml")
