"""Finds one set of weights, and reads safetensors files as raw bytes.

The safetensors package hands out tensors of a framework, and none but torch has bfloat16.
"""

import json
import math
import struct
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from nightbench.base.errors import CheckpointFailure

ITEM_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
_LARGEST_HEADER = 100_000_000
_CHUNK_BYTES = 1 << 19  # small enough to stay in the CPU's cache between reading and writing
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class WeightSet:
    shards: list[str]
    index: str | None

    @property
    def pickled(self) -> bool:
        return not all(name.endswith(".safetensors") for name in self.shards)


def choose_weights(names: Collection[str], read: Callable[[str], bytes], where: str) -> WeightSet:
    """Repositories hold the same weights up to three times. Prefer safetensors."""
    for single in _WEIGHT_FILES:
        if single in names:
            return WeightSet([single], None)
        if (index := f"{single}.index.json") in names:
            shards = _shards_in(read(index), f"{where}/{index}")
            if missing := [shard for shard in shards if shard not in names]:
                raise CheckpointFailure(f"{where} lacks {missing[0]}, which {index} lists. Fetch the model again")
            return WeightSet(shards, index)
    raise CheckpointFailure(f"{where} has no weights: expected {' or '.join(_WEIGHT_FILES)}, or an index of shards")


def _shards_in(index: bytes, where: str) -> list[str]:
    try:
        shards = sorted(set(json.loads(index)["weight_map"].values()))
        if not shards or any(PurePosixPath(shard).name != shard for shard in shards):
            raise ValueError("it must list files of its own folder")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointFailure(f"{where} is not a valid index of shards: {error}") from error
    return shards


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int

    def rows(self, wanted: range) -> "StoredTensor":
        row_bytes, shape = self.size // self.shape[0], (len(wanted), *self.shape[1:])
        return StoredTensor(self.path, self.dtype, shape, self.start + wanted.start * row_bytes, shape[0] * row_bytes)

    def chunks(self, chunk_bytes: int = _CHUNK_BYTES) -> Iterator[memoryview]:
        """Each is valid until the next is taken."""
        buffer = memoryview(bytearray(min(chunk_bytes, self.size)))
        with self.path.open("rb") as file:
            file.seek(self.start)
            for offset in range(0, self.size, chunk_bytes):
                if file.readinto(chunk := buffer[: self.size - offset]) < len(chunk):
                    raise _damaged(self.path, "it was cut short while it was being read")
                yield chunk


def _damaged(path: Path, reason: str) -> CheckpointFailure:
    return CheckpointFailure(f"{path} is damaged: {reason}. Delete it and fetch the model again")


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        beginning = file.read(8)
        if beginning == b"version ":
            raise CheckpointFailure(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there")
        header_size = struct.unpack("<Q", beginning.ljust(8, b"\xff"))[0]
        if header_size > min(_LARGEST_HEADER, file_size - 8):
            raise _damaged(path, "it is truncated, or not a safetensors file")
        header = file.read(header_size)
    try:
        tensors = {
            name: _stored_tensor(path, 8 + header_size, entry["dtype"], entry["shape"], *entry["data_offsets"])
            for name, entry in json.loads(header).items()
            if name != "__metadata__"
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(path, f"its header is invalid ({error})") from error
    if (needed := max((tensor.start + tensor.size for tensor in tensors.values()), default=0)) > file_size:
        raise _damaged(path, f"it is truncated, with {file_size:,} of {needed:,} bytes")
    return tensors


def _stored_tensor(path: Path, data_start: int, dtype: str, shape: list[int], begin: int, end: int) -> StoredTensor:
    if not all(isinstance(number, int) and number >= 0 for number in (*shape, begin, end)):
        raise ValueError("a shape or offset is not a whole number")
    if dtype in ITEM_BYTES and end - begin != math.prod(shape) * ITEM_BYTES[dtype]:
        raise ValueError("a tensor's size does not fit its shape")
    return StoredTensor(path, dtype, tuple(shape), data_start + begin, end - begin)
