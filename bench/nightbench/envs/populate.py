"""Fills an environment: torch first, then everything else with torch held in place."""

import dataclasses
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nightbench.base.errors import EnvironmentFailure
from nightbench.envs.checkouts import Repository
from nightbench.envs.environment import CheckedOut, Inventory
from nightbench.envs.family import install_family, is_family
from nightbench.envs.installer import Installer, InstallerError, Request, real_url
from nightbench.envs.projects import build_inputs, code_stamp
from nightbench.envs.recipe import Recipe
from nightbench.specs.checkout import Checkout
from nightbench.specs.documents import read_toml
from nightbench.specs.requirements import LocalProject, Requirements, parse_requirement


def run_setup(command: list[str], folder: Path, installer: Installer, held: list[str], extra_index: str | None) -> None:
    runtime, interpreter = installer.runtime, installer.interpreter
    runtime.console.say(f"running {' '.join(command)}")
    constraints = runtime.guard.scratch_folder("setup") / "constraints.txt"
    constraints.write_text("".join(f"{line}\n" for line in held), "utf-8")
    config = installer.config.adding("constraint", constraints.as_uri())
    if extra_index:
        config = config.adding("extra-index-url", real_url(extra_index, runtime.settings))
    variables = config.for_pip() | config.for_uv() | {"UV_CONSTRAINT": str(constraints)}
    argv = [word.replace("{python}", interpreter.python).replace("{checkout}", str(folder)) for word in command]
    if argv[0] == "python":
        argv[0] = interpreter.python
    finished = interpreter.run(runtime.guard, argv, variables, folder, log=installer.log)
    if not finished.ok:
        raise EnvironmentFailure(
            f"the set-up command `{' '.join(command)}` {finished.ending}:\n{finished.last_lines(25)}"
        )


@dataclass
class Populator:
    recipe: Recipe
    installer: Installer
    folder: Path
    inventory: Inventory | None = None
    # The versions that no later step may change, and the names of torch's own dependencies, which may move.
    held: dict[str, str] = field(default_factory=dict)
    from_torch: list[str] = field(default_factory=list)
    # What was asked of an index, so that a later run can ask whether the answer has changed.
    asked: list[Request] = field(default_factory=list)
    # By folder in `install`: what it was built from.
    built: dict[str, list[str]] = field(default_factory=dict)

    def populate(self) -> list[CheckedOut]:
        self._install_torch()
        for entry in self.recipe.spec.install:
            self._install_entry(entry)
        if any(checkout.setup for checkout, _ in self.recipe.commits):
            self._install_suite_packages()  # a set-up may need them, and may also replace them
        checkouts = [self._check_out(index, *pair) for index, pair in enumerate(self.recipe.commits)]
        self._install_suite_packages()
        self._check_lock()
        return checkouts

    def projects_changed(self) -> bool:
        interpreter, runtime = self.installer.interpreter, self.installer.runtime
        folders = [project.folder for entry in self.recipe.spec.install for project in entry.projects]
        return self.built != {
            str(folder): [build_inputs(folder, interpreter, runtime), code_stamp(folder, runtime)] for folder in folders
        }

    def rebuild_projects(self) -> None:
        """All of them, since a later one may be compiled against an earlier one."""
        self.built = {}
        for entry in self.recipe.spec.install:
            self._build_projects(entry)

    @property
    def packages(self) -> dict[str, str]:
        return self.take_inventory().packages

    def take_inventory(self) -> Inventory:
        if self.inventory is None:
            self.inventory = Inventory.of(self.installer.interpreter, self.installer.runtime.guard)
        return self.inventory

    def _say(self, text: str) -> None:
        self.installer.runtime.console.say(text)

    def _install_torch(self) -> None:
        torch, family = self.recipe.spec.torch, self.recipe.family
        if torch and family.pins:
            self._say(f"installing {family}")
            install_family(family, torch, self.installer)
        elif torch:
            for project in torch.projects:
                self._build_project(project, torch, is_torch=True)
            self._install_lines(torch, [*torch.lines, *(archive.as_uri() for archive in torch.archives)])
        self.inventory, self.asked = None, []
        if torch and "torch" not in self.packages:
            raise EnvironmentFailure(f"{self.recipe.spec.path}: 'torch' is {torch.text!r}, which installs no torch")
        if (asked := family.version("torch")) and asked != self.packages["torch"]:
            raise EnvironmentFailure(f"asked for torch {asked}, but {self.packages['torch']} was installed")
        named = torch.named() if torch else {}
        self.held = {name: version for name, version in self.packages.items() if is_family(name) or name in named}
        self.from_torch = list(family.pins or self.packages)

    def _install_entry(self, entry: Requirements) -> None:
        self._say(f"installing {entry.text}")
        self._install_lines(entry, [*entry.lines, *(archive.as_uri() for archive in entry.archives)])
        self._build_projects(entry)

    def _build_projects(self, entry: Requirements) -> None:
        runtime = self.installer.runtime
        for project in entry.projects:
            inputs = build_inputs(project.folder, self.installer.interpreter, runtime)
            self._build_project(project, entry)
            self.built[str(project.folder)] = [inputs, code_stamp(project.folder, runtime)]

    def _install_lines(self, entry: Requirements, lines: list[str], also_held: dict[str, str] | None = None) -> None:
        if not lines:
            return
        held = [f"{name}=={version}" for name, version in (self.held | (also_held or {})).items()]
        # As a requirement too, so that torch's own dependencies stay within what it allows.
        if "torch" in self.held and not entry.has("--no-deps") and not any("--hash" in line for line in lines):
            lines = [*lines, f"torch=={self.held['torch']}"]
        options = [*entry.options, *([("--extra-index-url", index)] if (index := self.recipe.extra_index) else [])]
        request = Request(repr(entry.text), lines, options, [*entry.constraints, *held, *self.recipe.locked])
        try:
            self.installer.install(request)
        except InstallerError as error:
            said = " ".join(error.said.split())
            blocked = [name for name in self.held if len(set(re.findall(rf"(?<![\w-]){name} ?[=<>~!]\S+\d", said))) > 1]
            if blocked and error.unsolvable:
                raise self._replacement(entry.text, blocked[0], f":\n{error.said}") from error
            raise
        self.asked.append(request)
        self._check_held(entry.text)

    def _replacement(self, culprit: str, name: str, detail: str) -> EnvironmentFailure:
        return EnvironmentFailure(
            f"{culprit!r} tried to replace {name} {self.held[name]}, which is under test. Loosen that requirement, "
            f"or install it with --no-deps{detail}"
        )

    def _check_held(self, culprit: str) -> None:
        self.inventory = None
        for name, version in self.held.items():
            if self.packages.get(name) != version:
                raise self._replacement(culprit, name, f" (it left {self.packages.get(name, 'none')})")

    def _build_project(self, project: LocalProject, entry: Requirements, is_torch: bool = False) -> None:
        """Without isolation, which would compile an extension against some other torch."""
        self._say(f"building {project.folder}")
        sources = dataclasses.replace(
            entry, options=[o for o in entry.options if o[0] not in ("--no-deps", "--config-settings")]
        )
        self._install_lines(sources, _build_requirements(project))
        line = "-e " * project.editable + project.folder.as_uri()
        options = [*entry.options, ("--no-deps",), ("--no-build-isolation",)]
        variables = {} if is_torch or project.editable else self._build_elsewhere()
        self.installer.install(Request(str(project.folder), [line], options, variables=variables), rebuild=True)
        self.inventory = None
        name = self._name_of(project)
        if name == "torch" and not is_torch:
            raise (
                self._replacement(entry.text, name, "")
                if name in self.held
                else EnvironmentFailure("torch belongs in `torch`")
            )
        # Whoever installs their own torchao measures their own.
        self.held[name] = self.packages[name]
        self._install_lines(entry, [f"{name}{project.extras}"])

    def _build_elsewhere(self) -> dict[str, str]:
        """setuptools would reuse the objects in the project's build/, compiled against an earlier torch."""
        folder = self.installer.runtime.guard.scratch_folder("build")
        (folder / "setup.cfg").write_text(f"[build]\nbuild_base = {folder}/build\n[egg_info]\negg_base = {folder}\n")
        return {"DIST_EXTRA_CONFIG": str(folder / "setup.cfg")}

    def _name_of(self, project: LocalProject) -> str:
        for name, origin in self.take_inventory().origins.items():
            if Path(unquote(urlsplit(origin["url"]).path)).resolve() == project.folder.resolve():
                return name
        raise EnvironmentFailure(f"{project.folder} was built, but is not among the installed packages")

    def _check_out(self, index: int, checkout: Checkout, commit: str) -> CheckedOut:
        self._say(f"checking out {checkout.label} ({commit[:12]})")
        folder = self.folder / "checkouts" / str(index)
        commit = Repository(checkout, self.installer.runtime, self.installer.log).check_out(commit, folder)
        if checkout.setup and "pip" not in self.packages:
            self._install_lines(Requirements("pip, for the set-up commands"), ["pip"])
        for command in checkout.setup:
            held = [*(f"{name}=={version}" for name, version in self.held.items()), *self.recipe.locked]
            run_setup(command, folder, self.installer, held, self.recipe.extra_index)
            self._check_held(" ".join(command))
        return CheckedOut(checkout, commit, folder)

    def _install_suite_packages(self) -> None:
        missing = [line for line in self.recipe.packages if not self._already_has(Requirement(line))]
        if missing:
            self._say(f"installing {', '.join(missing)} for the suite")
            own = {name: version for name, version in self.packages.items() if name not in self.from_torch}
            self._install_lines(Requirements(" ".join(missing)), missing, also_held=own)

    def _already_has(self, requirement: Requirement) -> bool:
        name = canonicalize_name(requirement.name)
        if name not in self.packages:
            return False
        fits = requirement.specifier.contains(self.packages[name], prereleases=True)
        if not fits and (name in self.held or name not in self.from_torch):
            self.installer.runtime.console.warn(f"the suite asks for {requirement}; keeping your {self.packages[name]}")
            return True
        return fits and not requirement.extras

    def _check_lock(self) -> None:
        if not (lock := self.recipe.spec.file.lock):
            return
        if missing := [f"{name}=={version}" for name, version in lock.packages.items() if name not in self.packages]:
            self._install_lines(Requirements("the rest of the lock", options=[("--no-deps",)]), missing)
        for name, version in lock.packages.items():
            if self.packages[name] != version:
                raise EnvironmentFailure(f"the lock has {name} {version}, but {self.packages[name]} is installed")


def _build_requirements(project: LocalProject) -> list[str]:
    pyproject = project.folder / "pyproject.toml"
    table = read_toml(pyproject).get("build-system", {}) if pyproject.is_file() else {}
    lines = table.get("requires", ["setuptools", "wheel"])
    # The torch to build against is the one under test, whatever the project pins.
    return [
        line for line in lines if not ((found := parse_requirement(line)) and is_family(canonicalize_name(found.name)))
    ]
