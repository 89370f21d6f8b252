"""A task's options: one frozen class, from which its flags, its help and its keywords come."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar, Generic, Self, TypeVar, dataclass_transform, overload

from nightbench.base.errors import BadInput, suggest

if TYPE_CHECKING:
    from nightbench.specs.settings import Settings

Scalar = str | int | float | os.PathLike[str]
Given = TypeVar("Given")
Held = TypeVar("Held")


class Flag(Generic[Given, Held]):
    """One option. It takes what a Python caller would naturally pass, and holds what the command line gives."""

    kind: ClassVar[type] = str  # as invoke parses it

    def __init__(self, help: str) -> None:
        self.help = f"{help} Repeats." if self.kind is list else help

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.spelling = name, f"--{name.replace('_', '-')}"
        self.usage = self.spelling if self.kind is bool else f"{self.spelling} VALUE"

    @overload
    def __get__(self, options: None, owner: type) -> Self: ...
    @overload
    def __get__(self, options: object, owner: type) -> Held: ...
    def __get__(self, options: object, owner: type) -> object:
        return self if options is None else vars(options)[self.name]

    def __set__(self, options: object, value: Given | None) -> None:
        raise AttributeError("a task's options are frozen")  # `value` gives the keyword its type

    def convert(self, value: object) -> Held:
        raise NotImplementedError

    def _text(self, value: object) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike | None):
            raise TypeError(f"{self.name} takes text, a number or a path, not {value!r}")
        return "" if value is None else str(value)

    def _texts(self, value: object) -> tuple[str, ...]:
        if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
            return tuple(map(self._text, value))
        return (text,) if (text := self._text(value)) else ()


class Value(Flag[Scalar, str | None]):
    def convert(self, value: object) -> str | None:
        return self._text(value) or None


class Commas(Flag[Scalar | Iterable[Scalar], str | None]):
    """One value that lists several, with commas between."""

    def convert(self, value: object) -> str | None:
        return ",".join(self._texts(value)) or None


class Repeated(Flag[Scalar | Iterable[Scalar], tuple[str, ...]]):
    kind = list

    def convert(self, value: object) -> tuple[str, ...]:
        return self._texts(value)


class Count(Flag[int | str, int | None]):
    def convert(self, value: object) -> int | None:
        if (text := self._text(value)) and not (text.isdecimal() and int(text)):
            raise BadInput(f"{self.spelling} takes a number of 1 or more, not {text!r}")
        return int(text) if text else None


class Switch(Flag[bool, bool]):
    kind = bool

    def convert(self, value: object) -> bool:
        if value not in (None, False, True):
            raise TypeError(f"{self.name} takes True or False, not {value!r}")
        return bool(value)


class SwitchOrId(Flag[bool | str, bool | str]):
    """A switch that an id may follow."""

    def __set_name__(self, owner: type, name: str) -> None:
        super().__set_name__(owner, name)
        self.usage = f"{self.spelling} [ID]"

    def convert(self, value: object) -> bool | str:
        if value == "":
            raise BadInput(f"{self.spelling} was given an empty id")
        return bool(value) if value is None or isinstance(value, bool) else self._text(value)


# A real dataclass takes a millisecond to define, and listing the tasks defines dozens. Told that the class is frozen,
# mypy would give an inherited flag the wrong type.
@dataclass_transform(kw_only_default=True)
class _Frozen:
    def __init__(self, **keywords: object) -> None:
        flags = {flag.name: flag for flag in self.flags()}
        if unknown := min(keywords.keys() - flags, default=None):
            raise TypeError(f"this task has no keyword '{unknown}'. {suggest(unknown, flags)}")
        vars(self).update({name: flag.convert(keywords.get(name)) for name, flag in flags.items()})

    @classmethod
    def flags(cls) -> list[Flag[object, object]]:
        """The task's own first, then those that it shares with others."""
        names = dict.fromkeys(name for owner in cls.__mro__ for name, v in vars(owner).items() if isinstance(v, Flag))
        return [getattr(cls, name) for name in names]


class Options(_Frozen):
    """A task's subclass has its summary and an example as the docstring. A flag with a setting's name sets it."""

    changes_nothing: ClassVar[bool] = False  # then it needs no journal
    makes_runs: ClassVar[bool] = False  # then `latest` means those, later in the chain
    json_indent: ClassVar[int | None] = 1

    plan: Switch = Switch("Show what would happen, and change nothing.")
    json: Switch = Switch("Print one JSON document on stdout, and all else on stderr.")

    @property
    def needs_stdout(self) -> bool:
        """Whether stdout is for the task's document alone, so that all else goes to stderr."""
        return self.json

    def given(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value}

    def check(self, settings: "Settings") -> None:
        """Refuses bad flags, before any task of the chain starts."""

    def check_files(self, settings: "Settings") -> None:
        """Likewise for the files that the flags name. Left out where an earlier task might write them."""
