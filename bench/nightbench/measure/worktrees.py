"""The user's project at another commit, in a temporary folder. Their repository is only read."""

import dataclasses
import os
import shutil
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput, EnvironmentFailure, failing_as
from nightbench.base.masking import without_url_credentials
from nightbench.envs.build import temporary_folder
from nightbench.envs.checkouts import Repository
from nightbench.envs.environment import Environment
from nightbench.guard.runtime import Runtime
from nightbench.measure.source import git
from nightbench.specs.checkout import Checkout
from nightbench.specs.envspec import EnvSpec
from nightbench.specs.settings import Settings
from nightbench.workloads.base import Suite


def project_at(commit: str, runtime: Runtime) -> Path:
    """Returns the project's root there."""
    top, prefix = git(runtime, "rev-parse", "--show-toplevel"), git(runtime, "rev-parse", "--show-prefix")
    assert top is not None and prefix is not None
    with failing_as(EnvironmentFailure, f"check out {commit}"):
        folder = temporary_folder(runtime) / Path(top).name
        Repository(Checkout(repo=top, ref=commit), runtime).check_out(commit, folder)
    # The project's own remote names the repository in the run, and is where a submodule's relative URL starts.
    if origin := git(runtime, "config", "--get", "remote.origin.url"):
        git(runtime, "-C", str(folder), "remote", "set-url", "origin", without_url_credentials(origin))
    has_submodules = (folder / ".gitmodules").exists()
    if has_submodules and git(runtime, "-C", str(folder), "submodule", "update", "--init", "--recursive") is None:
        raise EnvironmentFailure(f"cannot fetch the submodules of {commit}")
    return folder / prefix


def lend_suite(suite: Suite, source: Path, root: Path) -> Path:
    """Puts the suite of the project at `source` into the one at `root`, with those of its files that are missing."""
    if root == source or not suite.path.is_relative_to(source):
        return suite.path
    content = suite.file.model_dump()
    named = [
        content.get("entry", "").rpartition(":")[0],
        *content.get("run", []),
        *map(str, content["params"].values()),
    ]
    beside = (
        [] if suite.folder == source else [path for path in suite.folder.rglob("*") if "__pycache__" not in path.parts]
    )
    target = root / suite.path.relative_to(source)
    with failing_as(EnvironmentFailure, f"copy the suite {suite.name}"):
        files.remove(target)
        for path in (suite.path, *beside, *((suite.folder / name).resolve() for name in named if 0 < len(name) < 200)):
            if (
                path.is_file()
                and path.is_relative_to(source)
                and not (copy := root / path.relative_to(source)).exists()
            ):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)
    return target


def lend_spec_files(spec: EnvSpec, source: Path, root: Path) -> None:
    """A venv, a wheel or a site's own script is seldom committed. Both sides use the working tree's."""
    kind, name = spec.base
    paths = [archive for entry in spec.entries for archive in entry.archives]
    paths += [spec.activate_script(source)] * bool(spec.file.activate)
    paths += [source / name] * (kind in ("venv", "conda"))
    with failing_as(EnvironmentFailure, f"link the files of {spec.name}"):
        for path in (path for path in paths if path.exists() and path.is_relative_to(source)):
            link = Path(os.path.normpath(root / path.relative_to(source)))
            if link.is_relative_to(root) and not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)


def on_own_code(environment: Environment, commit: str, root: Path, settings: Settings) -> Environment:
    """A commit that imported the working tree's code would be called the same as any other."""
    here = settings.root
    for name, source in environment.inventory.source_folders.items():
        folder = source.resolve()
        is_ours = name != "nightbench" and folder.is_relative_to(here)
        if is_ours and not folder.is_relative_to(settings.cache_dir.resolve()):
            raise BadInput(
                f"{name} is installed from the working tree ({folder}), so {commit[:12]} would not run its own code. "
                'Use --env, with install = ["."] in the spec'
            )
    interpreter = environment.interpreter
    if not (search_path := interpreter.all_variables().get("PYTHONPATH")):
        return environment
    entries = map(Path, search_path.split(os.pathsep))
    moved = (root / entry.relative_to(here) if entry.is_relative_to(here) else entry for entry in entries)
    variables = {"PYTHONPATH": os.pathsep.join(map(str, moved))}
    return dataclasses.replace(environment, interpreter=interpreter.with_variables(variables))
