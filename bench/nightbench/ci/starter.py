"""The files that `init` writes into a user's repository."""

import itertools
import re
from collections.abc import Callable, Collection
from pathlib import Path

from nightbench.base.console import Console
from nightbench.base.errors import BadInput, suggest
from nightbench.base.launch import shipped
from nightbench.ci.origin import REUSABLE_WORKFLOW, own_wheel, package_requirement
from nightbench.guard.runtime import Runtime
from nightbench.measure.source import git

_PACKAGE_VARIABLE = "${{ vars.NIGHTBENCH_PACKAGE }}"
_WORKFLOWS = Path(".github/workflows")
_REUSABLE = _WORKFLOWS / "nightbench.yml"
# Every caller that `init` has ever written uses the reusable workflow, and gives it a package.
_CALLS_OURS = re.compile(rb"(?ms)^ *uses: *\S*\.github/workflows/nightbench(-\d+)?\.yml\b.*^ *package:")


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
    text, reusable = found.pop(caller).decode(), REUSABLE_WORKFLOW.read_bytes()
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
