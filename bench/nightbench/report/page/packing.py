"""How the page's data is kept small: numbers as binary, and whatever repeats only once."""

import base64
import json
import math
from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from nightbench.base.masking import mask_document

T = TypeVar("T", bound=Hashable)


class Table(Generic[T]):
    """Numbers each distinct item, in the order of its first use."""

    def __init__(self) -> None:
        self._numbers: dict[T, int] = {}

    def number(self, item: T) -> int:
        return self._numbers.setdefault(item, len(self._numbers))

    def items(self) -> list[T]:
        return list(self._numbers)


def packed(values: Iterable[float | None]) -> bytes:
    """As 32-bit floats, which keep seven digits. A missing value is NaN."""
    return array("f", [math.nan if value is None else value for value in values]).tobytes()


def thinned(values: Sequence[T], most: int) -> Sequence[T]:
    return values[:: math.ceil(len(values) / most) or 1]


def encoded(document: object) -> str:
    """With `<` escaped, no text in the data can close its script element."""
    text = json.dumps(
        mask_document(document), separators=(",", ":"), allow_nan=False, default=lambda b: base64.b64encode(b).decode()
    )
    return text.replace("<", "\\u003c")
