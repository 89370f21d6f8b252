"""Fills an environment: torch first, then everything else with torch held in place."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nightbench.base.errors import EnvironmentFailure
from nightbench.base.masking import without_url_credentials
from nightbench.envs.checkouts import Repository, build_inputs, code_stamp
from nightbench.envs.environment import CheckedOut, Environment, Interpreter, Inventory, setup_log
from nightbench.envs.family import is_family
from nightbench.envs.installer import InstallerError
from nightbench.envs.recipe import Recipe
from nightbench.specs.documents import read_toml
from nightbench.specs.envspec import Checkout
from nightbench.specs.requirements import LocalProject, Requirements, parse_requirement, pins


@dataclass
class Contents:
    """What has gone into an environment. The cache stores it, so that a later task can tell what is out of date."""

    inventory: Inventory = field(default_factory=lambda: Inventory("", "", "", {}, {}, {}))
    held: dict[str, str] = field(default_factory=dict)  # the versions that no later step may change
    from_torch: list[str] = field(default_factory=list)  # torch's own dependencies, which may move
    asked: list[Requirements] = field(default_factory=list)  # of an index, after torch
    built: dict[str, list[str]] = field(default_factory=dict)  # by folder in `install`: what it was built from
    commits: list[str] = field(default_factory=list)  # of the checkouts


class Populator:
    def __init__(self, recipe: Recipe, interpreter: Interpreter, folder: Path) -> None:
        self.recipe, self.spec, self.folder, self.contents = recipe, recipe.spec, folder, Contents()
        self.interpreter = interpreter.with_caches_in(folder).with_variables(self.spec.file.env)
        self.installer = replace(recipe.installer, interpreter=self.interpreter, log=setup_log(folder))
        self.runtime, self.say = self.installer.runtime, self.installer.runtime.console.say

    @property
    def packages(self) -> dict[str, str]:
        return self.contents.inventory.packages

    def environment(self) -> Environment:
        checkouts = [
            CheckedOut(checkout, self.contents.commits[index], self.folder / "checkouts" / str(index))
            for index, (checkout, _) in enumerate(self.recipe.commits)
        ]
        return Environment(self.spec.name, self.interpreter, self.contents.inventory, self.folder, self.spec, checkouts)

    def populate(self) -> None:
        self._install_torch()
        for entry in self.spec.install:
            self.say(f"installing {entry.text}")
            self._install(entry)
            self._build_projects(entry)
        if any(checkout.setup for checkout, _ in self.recipe.commits):
            self._install_suite_packages()  # a set-up may need them, and may also replace them
        for index, (checkout, commit) in enumerate(self.recipe.commits):
            self._check_out(checkout, commit, self.folder / "checkouts" / str(index))
        self._install_suite_packages()
        locked = self.spec.file.lock.packages if self.spec.file.lock else {}
        missing = {name: version for name, version in locked.items() if name not in self.packages}
        self._install(Requirements("the rest of the lock", pins(missing)).with_options("--no-deps"))
        for name, version in locked.items():
            if self.packages[name] != version:
                raise EnvironmentFailure(f"the lock has {name} {version}, but {self.packages[name]} is installed")

    def projects_changed(self) -> bool:
        folders = [project.folder for entry in self.spec.install for project in entry.projects]
        now = {str(f): [build_inputs(f, self.interpreter, self.runtime), code_stamp(f, self.runtime)] for f in folders}
        return now != self.contents.built

    def rebuild_projects(self) -> None:
        """Build all local projects again, since a later one may be compiled against an earlier one."""
        asked, self.contents.built = list(self.contents.asked), {}
        for entry in self.spec.install:
            self._build_projects(entry)
        self.contents.asked = asked

    def upgrades(self) -> list[list[str] | None]:
        """For each earlier request, what the index would change today. None where it has no solution any more."""
        movable = [name for name in self.packages if name not in (*self.contents.held, *self.contents.from_torch)]
        quiet = replace(self.installer, log=self.runtime.guard.scratch / "resolve.log")
        answers: list[list[str] | None] = []
        for wanted in self.contents.asked if movable else []:
            try:
                answers.append([without_url_credentials(line) for line in quiet.upgrades(wanted, movable)])
            except InstallerError as error:
                if error.transient:
                    raise
                answers.append(None)
        return answers

    def _build_projects(self, entry: Requirements) -> None:
        for project in entry.projects:
            inputs = build_inputs(project.folder, self.interpreter, self.runtime)
            self._build(project, entry)
            self.contents.built[str(project.folder)] = [inputs, code_stamp(project.folder, self.runtime)]

    def _install_torch(self) -> None:
        torch, family, contents = self.spec.torch, self.recipe.family, self.contents
        if torch and family.pins:
            family.install(torch, self.installer)
        elif torch:
            for project in torch.projects:
                self._build(project, torch)
            self._install(torch)
        contents.inventory = Inventory.of(self.interpreter, self.runtime.guard)
        if torch and "torch" not in self.packages:
            raise EnvironmentFailure(f"{self.spec.path}: 'torch' is {torch.text!r}, which installs no torch")
        if (asked := family.version("torch")) and asked != self.packages["torch"]:
            raise EnvironmentFailure(f"asked for torch {asked}, but {self.packages['torch']} was installed")
        named = torch.named() if torch else {}
        contents.held = {name: version for name, version in self.packages.items() if is_family(name) or name in named}
        contents.from_torch, contents.asked = list(family.pins or self.packages), []

    def _install(self, entry: Requirements) -> None:
        """Install the entry's lines and archives, without a change to what is held."""
        if not (entry.lines or entry.archives):
            return
        held, lines = self.contents.held, entry.lines
        # As a requirement too, so that torch's own dependencies stay within what it allows.
        if "torch" in held and not entry.has("--no-deps") and not any("--hash" in line for line in lines):
            lines = [*lines, f"torch=={held['torch']}"]
        wanted = replace(entry, lines=lines, own_index=False).within([*pins(held), *self.spec.locked])
        try:
            self.installer.install(wanted)
        except InstallerError as error:
            said = " ".join(error.said.split())
            for name in held:
                if error.unsolvable and len(set(re.findall(rf"(?<![\w-]){name} ?[=<>~!]\S+\d", said))) > 1:
                    raise self._replacement(entry.text, name, f":\n{error.said}") from error
            raise
        self.contents.asked.append(wanted)
        self._take_inventory(entry.text)

    def _take_inventory(self, culprit: str) -> None:
        """List what is installed after a change, and blame `culprit` if a held package has moved."""
        self.contents.inventory = Inventory.of(self.interpreter, self.runtime.guard)
        for name, version in self.contents.held.items():
            if self.packages.get(name) != version:
                raise self._replacement(culprit, name, f" (it left {self.packages.get(name, 'none')})")

    def _replacement(self, culprit: str, name: str, detail: str) -> EnvironmentFailure:
        return EnvironmentFailure(
            f"{culprit!r} tried to replace {name} {self.contents.held[name]}, which is under test. Loosen that "
            f"requirement, or install it with --no-deps{detail}"
        )

    def _build(self, project: LocalProject, entry: Requirements) -> None:
        """Install a local project without isolation, which would compile an extension against some other torch."""
        self.say(f"building {project.folder}")
        is_torch, installer, uri = entry is self.spec.torch, self.installer, project.folder.as_uri()
        options = [option for option in entry.options if option[0] not in ("--no-deps", "--config-settings")]
        self._install(replace(entry.only(_build_requirements(project)), options=options))
        if not (is_torch or project.editable):
            # setuptools would reuse the objects in the project's build/, compiled against an earlier torch.
            config = self.runtime.guard.scratch_folder("build") / "setup.cfg"
            config.write_text(f"[build]\nbuild_base = {config.parent}/build\n[egg_info]\negg_base = {config.parent}\n")
            interpreter = self.interpreter.with_variables({"DIST_EXTRA_CONFIG": str(config)})
            installer = replace(installer, interpreter=interpreter)
        build = Requirements(str(project.folder), [f"-e {uri}" if project.editable else uri], options=entry.options)
        installer.install(build.with_options("--no-deps", "--no-build-isolation"), afresh=True)
        self.contents.inventory = Inventory.of(self.interpreter, self.runtime.guard)
        names = {folder.resolve(): name for name, folder in self.contents.inventory.source_folders.items()}
        if not (name := names.get(project.folder.resolve())):
            raise EnvironmentFailure(f"{project.folder} was built, but is not among the installed packages")
        if name == "torch" and not is_torch:
            raise EnvironmentFailure(f"{entry.text!r} tried to replace torch. A torch from source belongs in `torch`")
        self.contents.held[name] = self.packages[name]  # whoever installs their own torchao measures their own
        self._install(entry.only([f"{name}{project.extras}"]))

    def _check_out(self, checkout: Checkout, commit: str, folder: Path) -> None:
        self.say(f"checking out {checkout.label} ({commit[:12]})")
        self.contents.commits.append(Repository(checkout, self.runtime, self.installer.log).check_out(commit, folder))
        if checkout.setup and "pip" not in self.packages:
            self._install(Requirements("pip, for the set-up commands", ["pip"]))
        for command in checkout.setup:
            self._run_setup(command, folder)

    def _run_setup(self, command: list[str], folder: Path) -> None:
        """Run a checkout's set-up command, with the installers' configuration and with torch held."""
        text, python = " ".join(command), self.interpreter.python
        self.say(f"running {text}")
        constraints = self.runtime.guard.scratch_folder("setup") / "constraints.txt"
        constraints.write_text("\n".join([*pins(self.contents.held), *self.spec.locked]), "utf-8")
        config = self.installer.config.with_option("constraint", constraints.as_uri())
        variables = config.for_pip() | config.for_uv() | {"UV_CONSTRAINT": str(constraints)}
        argv = [word.replace("{python}", python).replace("{checkout}", str(folder)) for word in command]
        if argv[0] == "python":
            argv[0] = python
        finished = self.interpreter.run(self.runtime.guard, argv, variables, folder, log=self.installer.log)
        if not finished.ok:
            raise EnvironmentFailure(f"the set-up command `{text}` {finished.ending}:\n{finished.last_lines(25)}")
        self._take_inventory(text)

    def _install_suite_packages(self) -> None:
        if missing := [line for line in self.recipe.packages if not self._already_has(Requirement(line))]:
            self.say(f"installing {', '.join(missing)} for the suite")
            own = {name: version for name, version in self.packages.items() if name not in self.contents.from_torch}
            self._install(Requirements(" ".join(missing), missing, constraints=pins(own)))

    def _already_has(self, requirement: Requirement) -> bool:
        if (name := canonicalize_name(requirement.name)) not in self.packages:
            return False
        fits = requirement.specifier.contains(self.packages[name], prereleases=True)
        if not fits and (name in self.contents.held or name not in self.contents.from_torch):
            self.runtime.console.warn(f"the suite asks for {requirement}; keeping your {self.packages[name]}")
            return True
        return fits and not requirement.extras


def _build_requirements(project: LocalProject) -> list[str]:
    """What a project's build needs, apart from the torch family: it is built against the one under test."""
    pyproject = project.folder / "pyproject.toml"
    table = read_toml(pyproject).get("build-system", {}) if pyproject.is_file() else {}
    lines = table.get("requires", ["setuptools", "wheel"])
    return [line for line in lines if not ((found := parse_requirement(line)) and is_family(found.name))]
