"""Parses pip-style argument strings and requirements files into what they ask for."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from nightbench.base.errors import BadInput, suggest
from nightbench.specs.documents import read_text
from nightbench.specs.settings import OFFICIAL_TORCH_INDEX

_SHORT = {"-i": "--index-url", "-f": "--find-links", "-r": "--requirement", "-c": "--constraint"}
_SHORT |= {"-e": "--editable", "-C": "--config-settings", "-U": "--upgrade", "-v": "--verbose", "-q": "--quiet"}
_WITH_VALUE = {
    *("--index-url", "--extra-index-url", "--find-links", "--trusted-host", "--requirement", "--constraint"),
    *("--editable", "--config-settings", "--only-binary", "--no-binary"),
    *("--index", "--default-index", "--prerelease", "--torch-backend", "--index-strategy"),  # uv's
}
_SWITCHES = {"--pre", "--no-deps", "--no-index", "--no-build-isolation", "--require-hashes"}
# Common in workflows, and without meaning for an environment that is built from nothing.
_IGNORED = {"--upgrade", "--force-reinstall", "--no-cache-dir", "--verbose", "--quiet", "--prefer-binary"}
_IGNORED |= {"--system", "--reinstall", "--no-cache"}
SOURCE_OPTIONS = ("--index-url", "--extra-index-url", "--find-links", "--trusted-host", "--no-index")
TORCH_BACKEND = r"cpu|xpu|cu\d+|rocm[\d.]+"
_PRERELEASE = ("allow", "disallow", "if-necessary", "explicit", "if-necessary-or-explicit")
_ARCHIVES = (".whl", ".tar.gz", ".zip")


@dataclass(frozen=True)
class LocalProject:
    folder: Path
    extras: str = ""
    editable: bool = False


@dataclass
class Requirements:
    """What one `pip install` line asks for, with its requirements files read in."""

    text: str
    lines: list[str] = field(default_factory=list)
    archives: list[Path] = field(default_factory=list)
    projects: list[LocalProject] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    options: list[tuple[str, ...]] = field(default_factory=list)
    own_index: bool = False  # whether an --index-url shuts out the configured sources, as it does for torch

    def has(self, option: str) -> bool:
        return any(given[0] == option for given in self.options)

    @property
    def index_url(self) -> str | None:
        return next((option[1] for option in reversed(self.options) if option[0] == "--index-url"), None)

    @property
    def is_exclusive(self) -> bool:
        return self.own_index and self.index_url is not None

    def only(self, lines: list[str]) -> Self:
        """Other requirements, from the same sources."""
        return replace(self, lines=lines, archives=[], projects=[])

    def within(self, constraints: Iterable[str]) -> Self:
        return replace(self, constraints=[*self.constraints, *constraints])

    def with_options(self, *words: str) -> Self:
        return replace(self, options=[*self.options, *((word,) for word in words)])

    def named(self) -> dict[str, Requirement]:
        parsed = (parse_requirement(line) for line in self.lines)
        return {canonicalize_name(requirement.name): requirement for requirement in parsed if requirement}

    def for_python(self, python: str) -> Self:
        return replace(self, lines=applicable(self.lines, python))


def applicable(lines: list[str], python: str) -> list[str]:
    """The lines whose markers hold for this Python on this platform."""
    major, minor, micro = [*re.findall(r"\d+", python), "0"][:3]
    facts = {"python_version": f"{major}.{minor}", "python_full_version": f"{major}.{minor}.{micro}"}
    parsed = ((line, parse_requirement(line)) for line in lines)
    return [line for line, found in parsed if not (found and found.marker) or found.marker.evaluate(facts)]


def parse_requirement(line: str) -> Requirement | None:
    try:
        return Requirement(line.split(" --")[0])
    except InvalidRequirement:
        return None


def is_pinned(requirement: Requirement) -> bool:
    return any(part.operator in ("==", "===") and "*" not in part.version for part in requirement.specifier)


def pins(versions: Mapping[str, str]) -> list[str]:
    return [f"{name}=={version}" for name, version in versions.items()]


def expand_variables(text: str) -> str:
    """Fill in `${NAME}`, as requirements files do. It keeps an index's password out of a spec."""

    def value(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise BadInput(f"the variable {found[1]} is not set, and a requirement or index needs it")
        return os.environ[found[1]]

    return re.sub(r"\$\{([A-Z0-9_]+)\}", value, text)


def parse_arguments(text: str, root: Path, where: str, own_index: bool = False) -> Requirements:
    """Parse pip's or uv's arguments. With `own_index`, the index that uv would try first becomes `--index-url`."""
    parser = _Parser(Requirements(text, own_index=own_index), root)
    # One requirement may hold spaces and quotes that a shell would need quoted: "a >= 1; os_name == 'posix'".
    if " -" not in text and parse_requirement(text):
        parser.add_requirement(text.strip(), where)
    else:
        parser.add_words(_split(text, where), root, where)
    if not (parser.found.lines or parser.found.archives or parser.found.projects or parser.files_read):
        raise BadInput(f"{where}: {text!r} names nothing to install")
    options, uv_indexes = parser.found.options, parser.uv_indexes
    if own_index and uv_indexes:
        options = [*as_extra_indexes(options), ("--index-url", uv_indexes.pop(0))]
    return replace(parser.found, options=[*options, *(("--extra-index-url", url) for url in uv_indexes)])


def as_extra_indexes(options: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    return [("--extra-index-url", *option[1:]) if option[0] == "--index-url" else option for option in options]


def _split(text: str, where: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        raise BadInput(f"{where}: {text!r} is not a valid argument list: {error}") from error


@dataclass
class _Parser:
    found: Requirements
    root: Path
    files_read: set[Path] = field(default_factory=set)
    uv_indexes: list[str] = field(default_factory=list)

    def add_words(self, words: list[str], folder: Path, where: str) -> None:
        remaining = iter(words)
        for word in remaining:
            if not word.startswith("-"):
                self.add_requirement(word, where)
                continue
            name, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
            name = _SHORT.get(name, name)
            if name in _WITH_VALUE:
                if not (value := value or next(remaining, "")):
                    raise BadInput(f"{where}: {name} needs a value")
                self._add_option(name, value, folder, where)
            elif name in _SWITCHES:
                self.found.options.append((name,))
            elif name not in _IGNORED:
                raise BadInput(f"{where}: unknown option '{name}'. {suggest(name, _WITH_VALUE | _SWITCHES)}")

    def _add_option(self, name: str, value: str, folder: Path, where: str) -> None:
        if name == "--editable":
            self.add_requirement(value, where, editable=True)
        elif name in ("--requirement", "--constraint") and "://" in value:
            self.found.lines.append(f"{name} {value}")
        elif name == "--requirement":
            self._add_file(folder / value, where)
        elif name == "--constraint":
            self.found.constraints += [line for _, line in _logical_lines(folder / value, where) if line[0] != "-"]
        elif name == "--find-links" and "://" not in value:
            self.found.options.append((name, str(folder / value)))
        elif name == "--index":
            self.uv_indexes += [re.sub(r"^[\w.-]+=", "", index) for index in value.split()]
        elif name == "--torch-backend":
            if re.fullmatch(TORCH_BACKEND, value):
                self.uv_indexes.insert(0, f"{OFFICIAL_TORCH_INDEX}/{value}")
            elif value != "auto":  # which is what happens without the option
                raise BadInput(f"{where}: --torch-backend takes auto, cpu or a name such as cu130, not {value!r}")
        elif name == "--prerelease":
            if value not in _PRERELEASE:
                raise BadInput(f"{where}: --prerelease cannot be {value!r}. {suggest(value, _PRERELEASE)}")
            if value == "allow":
                self.found.options.append(("--pre",))
        elif name != "--index-strategy":  # pip's rule always holds, and the torch family has one index
            self.found.options.append(("--index-url" if name == "--default-index" else name, value))

    def _add_file(self, path: Path, where: str) -> None:
        if path.resolve() in self.files_read:
            return
        self.files_read.add(path.resolve())
        for place, line in _logical_lines(path, where):
            if line.startswith("-"):
                self.add_words(_split(line, place), path.parent, place)
            else:
                self.add_requirement(line, place)

    def add_requirement(self, text: str, where: str, editable: bool = False) -> None:
        is_path = text.startswith((".", "~")) or "/" in text or text.endswith(_ARCHIVES) or editable
        if "://" in text or (not is_path and parse_requirement(text)):
            self.found.lines.append(text)
            return
        if not is_path:
            raise BadInput(f"{where}: {text!r} is not a valid requirement")
        name, bracket, extras = text.partition("[") if text.endswith("]") else (text, "", "")
        path = Path(os.path.normpath(self.root / Path(name).expanduser()))
        if path.is_file():
            self.found.archives.append(path)
        elif (path / "pyproject.toml").is_file() or (path / "setup.py").is_file():
            self.found.projects.append(LocalProject(path, bracket + extras, editable))
        else:
            problem = "has no pyproject.toml or setup.py" if path.is_dir() else "does not exist"
            raise BadInput(f"{where}: cannot install {text!r}: {path} {problem}")


def _logical_lines(path: Path, where: str) -> list[tuple[str, str]]:
    """A requirements file's lines, each with its place, joined at backslashes and without comments."""
    if not path.is_file():
        raise BadInput(f"{where}: there is no file {path}")
    lines, pending = [], ""
    for number, line in enumerate([*read_text(path).split("\n"), ""], start=1):
        pending += re.sub(r"(^|\s)#.*", "", line)
        if pending.endswith("\\"):
            pending = pending[:-1] + " "
            continue
        if pending.strip():
            lines.append((f"{path}, line {number}", pending.strip()))
        pending = ""
    return lines
