"""Reads TOML into frozen models, and words every mistake for the person who made it."""

import codecs
import os
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from nightbench.base.errors import BadInput, suggest
from nightbench.base.files import human_size

MOST_BYTES = 4_000_000
YAML_SUFFIXES = (".yml", ".yaml")


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


ModelT = TypeVar("ModelT", bound=Model)


def as_text(value: object) -> str:
    """A parameter as it appears in a case's name or on a command line."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _variable_name(name: str) -> str:
    if not name or "=" in name or "\0" in name:
        raise ValueError(f"{name!r} cannot be the name of a variable")
    return name


VariableName = Annotated[str, AfterValidator(_variable_name)]
ScalarText = Annotated[
    str,
    BeforeValidator(
        lambda v: as_text(v) if isinstance(v, int | float) else v, json_schema_input_type=str | float | bool
    ),
]
Variables = dict[VariableName, ScalarText]


def read_text(path: Path, most_bytes: int = MOST_BYTES) -> str:
    """Read a user's text file, also as Windows tools save it: with a byte-order mark, UTF-16 or CRLF."""
    try:
        with path.open("rb") as file:
            data = b"" if (size := os.fstat(file.fileno()).st_size) > most_bytes else file.read(size or most_bytes + 1)
        if max(size, len(data)) > most_bytes:
            raise BadInput(f"{path} is larger than {human_size(most_bytes)}, the limit for such a file")
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8") from error


class WrittenFloat(float):
    """Remembers its spelling: `python = 3.10` does not mean Python 3.1."""

    text: str

    def __new__(cls, text: str) -> "WrittenFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number


def read_toml(path: Path, parse_float: type[float] = float) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path), parse_float=parse_float)
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from error


def read_stored(model: type[ModelT], path: Path) -> ModelT | None:
    """A JSON file of our own. None where it is missing, damaged or of another format."""
    try:
        return model.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def validate(model: type[ModelT], content: Mapping[str, Any], where: str, noun: str = "key") -> ModelT:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise BadInput(f"{where}: {_explain(model, problems[0], noun)}") from error


def _explain(model: type[Model], problem: ErrorDetails, noun: str) -> str:
    location = problem["loc"]
    key = ".".join(str(part) for part in location if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        return f"unknown {noun} '{key}'. {suggest(str(location[-1]), _keys_at(model, location[:-1]))}"
    if problem["type"] == "missing":
        return f"'{key}' is missing"
    if problem["type"] == "value_error":
        reason = str(problem["ctx"]["error"])
        return f"'{key}': {reason}" if key else reason
    if problem["type"] == "literal_error":
        choices = [choice.strip("' ") for choice in problem["ctx"]["expected"].replace(" or ", ",").split(",")]
        return f"'{key}' cannot be {problem['input']!r}. {suggest(str(problem['input']), choices)}"
    expected = problem["msg"].removeprefix("Input ").replace("a valid ", "a ").replace("a integer", "an integer")
    if problem["type"] in ("model_type", "dict_type"):
        expected = "should be a table"
    return f"'{key}' {expected[0].lower()}{expected[1:]}, not {problem['input']!r}"


def _keys_at(model: type[Model], location: tuple[int | str, ...]) -> list[str]:
    for part in location:
        for name, field in model.model_fields.items():
            if part == (field.alias or name):
                candidates = (field.annotation, *typing.get_args(field.annotation))
                model = next((c for c in candidates if isinstance(c, type) and issubclass(c, Model)), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def repository_at(repo: str, folder: Path) -> str:
    """Make a repository's path absolute, starting from `folder`. A URL stays as it is."""
    is_url = ":" in repo.split("/")[0] or repo.startswith("${")
    return repo if is_url else str((folder / Path(repo).expanduser()).resolve())


def is_path(name: str) -> bool:
    return "/" in name or name.lower().endswith((".toml", *YAML_SUFFIXES))


def find_named(name: str, noun: str, folders: list[Path], suffixes: tuple[str, ...] = (".toml",)) -> Path:
    """A file given by its path, or by its name in the first of `folders` that has it."""
    if is_path(name):
        candidates = [Path(name).expanduser(), *(folder / name for folder in folders)]
        if found := next((path for path in candidates if path.is_file()), None):
            return found.absolute()
        raise BadInput(f"there is no {noun} file {name}")
    paths = (path for folder in reversed(folders) for suffix in suffixes for path in folder.glob(f"*{suffix}"))
    available = {path.stem: path for path in paths}
    if name not in available:
        raise BadInput(f"unknown {noun} '{name}'. {suggest(name, available)}")
    return available[name]
