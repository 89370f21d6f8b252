"""Finds the tensors in a safetensors file, and reads their raw bytes in small chunks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nightbench.base.errors import CheckpointFailure
from nightbench.checkpoints.pth import DTYPES

_CHUNK_BYTES = 1 << 19  # small enough to stay in the CPU's cache between reading and writing


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].item_bytes

    def rows(self, first: int, count: int) -> "StoredTensor":
        return replace(self, shape=(count, *self.shape[1:]), start=self.start + first * self.size // self.shape[0])

    def chunks(self, chunk_bytes: int = _CHUNK_BYTES) -> Iterator[memoryview]:
        """Each is valid until the next is taken. The package has no such reader, and needs torch for bfloat16."""
        buffer = memoryview(bytearray(min(chunk_bytes, self.size)))
        with self.path.open("rb") as file:
            file.seek(self.start)
            for offset in range(0, self.size, chunk_bytes):
                if file.readinto(chunk := buffer[: self.size - offset]) < len(chunk):
                    raise CheckpointFailure(f"{self.path} was cut short while it was being read. Run again")
                yield chunk


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        if file.read(8) == b"version ":
            raise CheckpointFailure(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there")
    try:
        with safe_open(path, framework="numpy") as shard:
            slices = {name: shard.get_slice(name) for name in shard.offset_keys()}
    except SafetensorError as error:
        raise CheckpointFailure(
            f"{path} is truncated or damaged ({str(error)[:200]}). Delete it and fetch the model again"
        ) from error
    # The package has checked that the tensors follow each other without a gap, up to the file's end.
    tensors, end = {}, path.stat().st_size
    for name, found in reversed(slices.items()):
        if found.get_dtype() not in DTYPES:
            raise CheckpointFailure(f"{path}: {name} is stored as {found.get_dtype()}, which is not supported")
        tensor = StoredTensor(path, found.get_dtype(), tuple(found.get_shape()), start=0)
        end -= tensor.size
        tensors[name] = replace(tensor, start=end)
    return tensors
