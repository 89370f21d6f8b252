"""The files that `init` writes into a user's repository, and where their workflow gets this very nightbench."""

import base64
import hashlib
import io
import itertools
import json
import re
import tomllib
import zipfile
from collections.abc import Callable, Collection
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from nightbench.base.console import Console
from nightbench.base.errors import BadInput, suggest
from nightbench.base.launch import PACKAGE, shipped
from nightbench.base.masking import without_url_credentials
from nightbench.guard.runtime import Runtime
from nightbench.measure.source import git

_PACKAGE_VARIABLE = "${{ vars.NIGHTBENCH_PACKAGE }}"
_WORKFLOWS = Path(".github/workflows")
_REUSABLE = _WORKFLOWS / "nightbench.yml"
# Every caller that `init` has ever written uses the reusable workflow, and gives it a package.
_CALLS_OURS = re.compile(rb"(?ms)^ *uses: *\S*\.github/workflows/nightbench(-\d+)?\.yml\b.*^ *package:")
_CHECKOUT = PACKAGE.parents[1]
_IS_CHECKOUT = PACKAGE.parent.name == "bench" and (_CHECKOUT / "pyproject.toml").is_file()
_SHIPPED_REUSABLE = shipped("examples/nightbench.yml", ".github/workflows/nightbench.yml")


def _sources(workflow: str | None) -> dict[Path, Path]:
    examples = shipped("examples")
    if workflow is None:
        starter = examples / "starter"
        paths = sorted(path for path in starter.rglob("*.*") if path.suffix in (".py", ".toml", ".yml"))
        return {_WORKFLOWS / p.name if p.suffix == ".yml" else p.relative_to(starter): p for p in paths}
    known = {path.stem: path for path in (examples / "workflows").glob("*.yml")}
    if workflow not in known:
        raise BadInput(f"unknown workflow '{workflow}'. {suggest(workflow, known)}")
    text = known[workflow].read_text()
    specs = {Path("envspecs", p.name): p for p in examples.glob("envspecs/*.toml") if f"envs: {p.stem}\n" in text}
    return {_WORKFLOWS / known[workflow].name: known[workflow]} | specs


def starter_files(workflow: str | None, runtime: Runtime) -> dict[Path, bytes]:
    """A workflow whose usual name is taken by another file gets a name of its own."""
    found = {target: source.read_bytes() for target, source in _sources(workflow).items()}
    caller = next(target for target in found if target.parent == _WORKFLOWS)
    text, reusable = found.pop(caller).decode(), _SHIPPED_REUSABLE.read_bytes()
    caller = _free_name(caller, lambda there: bool(_CALLS_OURS.search(there)), runtime)
    if existing(caller, runtime.settings.root):
        return found | {caller: b""}  # its own version of the reusable workflow stays too
    called = _free_name(_REUSABLE, lambda there: there == reusable, runtime)
    if not (package := package_requirement(runtime)):
        name, wheel = own_wheel()
        package, found[Path(".github", name)] = f"./.github/{name}", wheel
        runtime.console.say(f"no server is known to have this nightbench, so CI installs {package}. Commit that too")
    text = text.replace(_PACKAGE_VARIABLE, package).replace(str(_REUSABLE), str(called))
    return found | {caller: text.encode(), called: reusable}


def warn_unless_at_the_top(runtime: Runtime) -> None:
    root, top = runtime.settings.root, git(runtime, "rev-parse", "--show-toplevel")
    if top and Path(top).resolve() != root.resolve():
        runtime.console.warn(
            f"GitHub will not run the workflows in {root / _WORKFLOWS}: it reads only those at the repository's top. "
            f"For CI, run `nightbench init` in {top}, and keep your envspecs/ and suites/ there"
        )


def _free_name(usual: Path, is_ours: Callable[[bytes], bool], runtime: Runtime) -> Path:
    others = (usual.with_stem(f"{usual.stem}-{number}") for number in itertools.count(2))
    for target in itertools.chain([usual], others):
        there = existing(target, runtime.settings.root)
        if not there or (there.is_file() and is_ours(there.read_bytes())):
            break
    if target != usual:
        runtime.console.warn(f"{usual} is another workflow than the one that init writes, so ours is {target}")
    return target


def existing(target: Path, root: Path) -> Path | None:
    """invoke's tasks may also be a package, which a new tasks.py would not be found beside."""
    candidates = [root / target, *([root / "tasks/__init__.py"] if target == Path("tasks.py") else [])]
    return next((path for path in candidates if path.exists() or path.is_symlink()), None)


def lines_to_add(target: Path, present: Path, tasks: Collection[str], console: Console) -> list[str]:
    """`tasks` are the names of ours."""
    if target not in (Path("noxfile.py"), Path("tasks.py")) or not present.is_file():
        return []
    text = present.read_text("utf-8", errors="replace")
    if re.search(r"(?m)^[^#\n]*\b(register_sessions|task_namespace|(import|from) nightbench)\b", text):
        return []
    if target.name == "noxfile.py":
        return ["import nightbench", "nightbench.register_sessions()"]
    if own := re.search(r"(?m)^(ns|namespace)\s*[:=]", text):
        return ["import nightbench", f'{own[1]}.add_collection(nightbench.task_namespace(), "nightbench")']
    names = _names_in(text)
    if clashes := sorted(names.intersection(tasks)):
        console.warn(
            f"{present.name} already uses these names of nightbench's tasks: {', '.join(clashes)}. "
            f"The lines below keep yours, and ours get a prefix, as in `invoke nightbench.{clashes[0]}`"
        )
    if clashes or "*" in names:  # `import *` may bring any name
        return [
            "import sys, invoke, nightbench",
            "namespace = invoke.Collection.from_module(sys.modules[__name__])",
            'namespace.add_collection(nightbench.task_namespace(), "nightbench")',
        ]
    # A `namespace` would hide the file's own tasks.
    return ["import nightbench", "globals().update(nightbench.task_namespace().tasks)"]


def _names_in(text: str) -> set[str]:
    """The names and texts at the module's top level, as in `@task(name="check")`. The file is never run."""
    try:
        code = compile(text, "tasks.py", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {"*"}  # as from a newer Python: any name may be in it
    constants = (part for value in code.co_consts for part in (value if isinstance(value, tuple) else [value]))
    return {str(name).replace("_", "-") for name in (*code.co_names, *constants)}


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
    content["nightbench/examples/nightbench.yml"] = _SHIPPED_REUSABLE.read_bytes()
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
