"""Where CI can get this very nightbench: from the place that it was installed from, or else as a wheel."""

import base64
import hashlib
import io
import json
import re
import tomllib
import zipfile
from functools import partial
from importlib import metadata
from typing import Any
from urllib.parse import unquote, urlsplit

from nightbench.base.launch import PACKAGE, shipped
from nightbench.base.masking import without_url_credentials
from nightbench.guard.runtime import Runtime
from nightbench.measure.source import git

_CHECKOUT = PACKAGE.parents[1]
_IS_CHECKOUT = PACKAGE.parent.name == "bench" and (_CHECKOUT / "pyproject.toml").is_file()
REUSABLE_WORKFLOW = shipped("examples/nightbench.yml", ".github/workflows/nightbench.yml")


def package_requirement(runtime: Runtime) -> str | None:
    """What pip can install this nightbench from. The bare name is not ours on PyPI."""
    if _IS_CHECKOUT:
        return requirement_of({"url": _CHECKOUT.as_uri()}, runtime)
    return requirement_of(json.loads(metadata.distribution("nightbench").read_text("direct_url.json") or "{}"), runtime)


def requirement_of(origin: dict[str, Any], runtime: Runtime) -> str | None:
    """`origin` is PyPA's direct_url.json. None where no server is known to have what it names."""
    url, commit = origin.get("url", ""), origin.get("vcs_info", {}).get("commit_id")
    inside = origin.get("subdirectory", "")
    if url.startswith("file:") and "archive_info" not in origin:
        ask = partial(git, runtime, "-C", unquote(urlsplit(url).path))
        if not commit and ask("status", "--porcelain", "--untracked-files=no") == "":
            commit = ask("rev-parse", "HEAD")
        if not (commit and ask("for-each-ref", f"--contains={commit}", "refs/remotes/origin")):
            return None
        url = ask("config", "--get", "remote.origin.url") or ""
        inside = f"{ask('rev-parse', '--show-prefix')}{inside}".rstrip("/")
    # A runner has no SSH key.
    url = without_url_credentials(re.sub(r"^(?:ssh://)?git@([^:/]+)(?::\d+/|[:/])", r"https://\1/", url))
    if not url.startswith(("https://", "http://")):
        return None
    requirement = f"git+{url}@{commit}" if commit else url
    return f"{requirement}#subdirectory={inside}" if inside else requirement


def own_wheel() -> tuple[str, bytes]:
    """The running package, packed again. Returns the file's name and content."""
    if _IS_CHECKOUT:
        project = tomllib.loads((_CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
        version, requirements = project["version"], project["dependencies"]
    else:
        version, requirements = metadata.version("nightbench"), metadata.requires("nightbench") or []
    folders = {"": PACKAGE, "envspecs/": shipped("envspecs"), "examples/": shipped("examples")}
    content = {
        f"nightbench/{name}{path.relative_to(folder)}": path.read_bytes()
        for name, folder in folders.items()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    content["nightbench/examples/nightbench.yml"] = REUSABLE_WORKFLOW.read_bytes()
    info = f"nightbench-{version}.dist-info"
    about = f"Metadata-Version: 2.1\nName: nightbench\nVersion: {version}\nLicense: MIT\nRequires-Python: >=3.11\n"
    content[f"{info}/METADATA"] = (about + "".join(f"Requires-Dist: {line}\n" for line in requirements)).encode()
    content[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: nightbench\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    content[f"{info}/entry_points.txt"] = b"[console_scripts]\nnightbench = nightbench.cli.program:main\n"
    record = f"{info}/RECORD,,\n"
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in content.items():
            archive.writestr(name, data)
            checksum = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            record += f"{name},sha256={checksum},{len(data)}\n"
        archive.writestr(f"{info}/RECORD", record)
    return f"nightbench-{version}-py3-none-any.whl", packed.getvalue()
