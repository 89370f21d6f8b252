"""Writes a torch.save archive without torch, one chunk at a time: a zip of raw tensors and one pickle."""

import math
import pickle
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from nightbench.checkpoints.archive import LOCAL_HEADER_BYTES, Archive

# torch ignores the name of the archive's one folder, so it can say who wrote the file.
_FOLDER = "nightbench"
_STORAGES = {"F64": "DoubleStorage", "F32": "FloatStorage", "F16": "HalfStorage", "BF16": "BFloat16Storage"}


def is_ours(path: Path) -> bool:
    """Looks at the first entry only, so a truncated file of ours is still recognised."""
    with path.open("rb") as file:
        return file.read(LOCAL_HEADER_BYTES + 20)[LOCAL_HEADER_BYTES:].startswith(f"{_FOLDER}/".encode())


class PthWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._archive = Archive(file)
        self._pickled: dict[str, bytes] = {}
        self._write("version", [b"3\n"])
        self._write("byteorder", [b"little"])

    def add(self, name: str, dtype: str, shape: tuple[int, ...], chunks: Iterable[bytes | memoryview]) -> None:
        key = str(len(self._pickled))
        self._write(f"data/{key}", chunks)
        self._pickled[name] = _tensor(key, dtype, shape)

    def alias(self, name: str, of: str) -> None:
        """A second name for the same storage, as tied weights have."""
        self._pickled[name] = self._pickled[of]

    def finish(self) -> None:
        items = b"".join(_text(name) + tensor for name, tensor in self._pickled.items())
        state_dict = pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
        self._write("data.pkl", [pickle.PROTO + b"\x02" + state_dict + pickle.STOP])
        self._archive.finish()

    def _write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        self._archive.add(f"{_FOLDER}/{name}", chunks)


def _text(text: str) -> bytes:
    encoded = text.encode()
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


def _number(number: int) -> bytes:
    return pickle.LONG1 + struct.pack("<Bq", 8, number)


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tensor(key: str, dtype: str, shape: tuple[int, ...]) -> bytes:
    kind = _name("torch", _STORAGES[dtype])
    storage = _tuple(_text("storage"), kind, _text(key), _text("cpu"), _number(math.prod(shape))) + pickle.BINPERSID
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    no_hooks = _name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    offset, requires_grad = _number(0), pickle.NEWFALSE
    geometry = (_tuple(*map(_number, shape)), _tuple(*map(_number, strides)))
    arguments = _tuple(storage, offset, *geometry, requires_grad, no_hooks)
    return _name("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE
