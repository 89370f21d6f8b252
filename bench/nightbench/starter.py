"""The files that `init` writes into a user's repository."""

import json
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from nightbench.errors import BadInput, suggest
from nightbench.launch import shipped
from nightbench.masking import without_url_credentials

_PACKAGE_VARIABLE = "${{ vars.NIGHTBENCH_PACKAGE }}"
_WORKFLOWS = Path(".github/workflows")


def starter_files(workflow: str | None) -> dict[Path, str]:
    examples = shipped("examples")
    found = {_WORKFLOWS / "nightbench.yml": shipped("examples/nightbench.yml", ".github/workflows/nightbench.yml")}
    if workflow is None:
        starter = examples / "starter"
        paths = sorted(path for path in starter.rglob("*.*") if path.suffix in (".py", ".toml", ".yml"))
        found = {_WORKFLOWS / p.name if p.suffix == ".yml" else p.relative_to(starter): p for p in paths} | found
    else:
        known = {path.stem: path for path in (examples / "workflows").glob("*.yml")}
        if workflow not in known:
            raise BadInput(f"unknown workflow '{workflow}'. {suggest(workflow, known)}")
        found[_WORKFLOWS / known[workflow].name] = known[workflow]
        specs = (
            path
            for path in (examples / "envspecs").glob("*.toml")
            if f"envs: {path.stem}\n" in known[workflow].read_text()
        )
        found |= {Path("envspecs", path.name): path for path in specs}
    return {
        target: source.read_text("utf-8").replace(_PACKAGE_VARIABLE, package_source())
        for target, source in found.items()
    }


def package_source() -> str:
    """Where CI can get this very version, if it was installed from a git server."""
    with suppress(metadata.PackageNotFoundError, LookupError, ValueError):
        origin = json.loads(metadata.distribution("nightbench").read_text("direct_url.json") or "{}")
        if not origin["url"].startswith("file:"):
            return f"git+{without_url_credentials(origin['url'])}@{origin['vcs_info']['commit_id']}"
    return _PACKAGE_VARIABLE


def existing(target: Path, root: Path) -> Path | None:
    """invoke's tasks may also be a package, which a new tasks.py would not be found beside."""
    candidates = [root / target, *([root / "tasks/__init__.py"] if target == Path("tasks.py") else [])]
    return next((path for path in candidates if path.exists() or path.is_symlink()), None)


def lines_to_add(target: Path, present: Path) -> list[str]:
    if target not in (Path("noxfile.py"), Path("tasks.py")) or not present.is_file():
        return []
    text = present.read_text("utf-8", errors="replace")
    if "nightbench" in text:
        return []
    if target.name == "noxfile.py":
        return ["import nightbench", "nightbench.register_sessions()"]
    if own := re.search(r"(?m)^(ns|namespace)\s*[:=]", text):
        return ["import nightbench", f'{own[1]}.add_collection(nightbench.task_namespace(), "nightbench")']
    # A `namespace` would hide the file's own tasks.
    return ["import nightbench", "globals().update(nightbench.task_namespace().tasks)"]
