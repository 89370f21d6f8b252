"""Converts Hugging Face weights to model.pth: streamed, atomic, and skipped when already done.

The safetensors library only validates: it would return whole tensors, and needs torch for bfloat16.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nightbench.base import files
from nightbench.base.console import Console
from nightbench.base.errors import CheckpointFailure
from nightbench.checkpoints.config import Architecture
from nightbench.checkpoints.download import require_space, writing_in
from nightbench.checkpoints.layout import EMBEDDINGS, HF_OUTPUT, OUTPUT, Part, fusions, head_order, layout
from nightbench.checkpoints.pth import DTYPES, PthWriter, is_foreign
from nightbench.checkpoints.source import Source
from nightbench.guard.runtime import Runtime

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
        """The bytes, each chunk valid until the next. safetensors has no such reader, and needs torch for bfloat16."""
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


_MANIFEST_FORMAT = 1
# Rewrites pickled shards as safetensors files in the given folder. That takes a torch.
Unpickle = Callable[[Sequence[Path], Path], list[Path]]


def _manifest(source: Source) -> dict[str, object]:
    """What model.pth.json must hold for the model.pth beside it to be up to date."""
    shards = {name: (source.folder / name).stat() for name in source.shards}
    return {
        "format": _MANIFEST_FORMAT,
        "config_sha256": files.sha256_of(source.folder / "config.json"),
        "sources": {name: {"size": stat.st_size, "modified": stat.st_mtime_ns} for name, stat in shards.items()},
        "size": source.pth.stat().st_size,
    }


def _is_converted(source: Source) -> bool:
    try:
        return not source.shards or files.read_json_object(Path(f"{source.pth}.json")) == _manifest(source)
    except FileNotFoundError:
        return False


def describe_conversion(source: Source) -> str:
    if not source.remote and _is_converted(source):
        return f"use {source.pth}, which is already converted"
    return f"convert to {source.pth}"


def make_pth(source: Source, runtime: Runtime, unpickle: Unpickle) -> None:
    target, console = source.pth, runtime.console
    if not _is_converted(source):
        with writing_in(target.parent, f"write {target}", console):
            if not _is_converted(source):  # by a run that we waited for
                _convert(source, runtime, unpickle)
                console.say(f"converted: {target} ({files.human_size(target.stat().st_size)})")
                return
    console.say(f"already converted: {target}")


def _convert(source: Source, runtime: Runtime, unpickle: Unpickle) -> None:
    target, manifest = source.pth, Path(f"{source.pth}.json")
    if is_foreign(target):
        raise CheckpointFailure(f"{target} exists, and nightbench did not write it. Move it away or choose another")
    shards = [source.folder / name for name in source.shards]
    pickled = any(shard.suffix != ".safetensors" for shard in shards)
    require_space(target, sum(shard.stat().st_size for shard in shards) * (2 if pickled else 1))
    with runtime.guard.temporary(files.partial_name(target)) as staging:
        staging.mkdir()
        if pickled:
            shards = unpickle(shards, staging)
        stored = {name: tensor for shard in shards for name, tensor in read_safetensors(shard).items()}
        _unfuse(stored, source.architecture)
        _write(staging / target.name, _checked_layout(source, stored), stored, source.architecture, runtime.console)
        manifest.unlink(missing_ok=True)
        (staging / target.name).replace(target)
    files.write_json(manifest, _manifest(source))


def _unfuse(stored: dict[str, StoredTensor], arch: Architecture) -> None:
    """Replace each fused tensor by its projections. One of another size stays, and fails the check of the layout."""
    for name, tensor in list(stored.items()):
        for fused, projections in fusions(arch).items():
            if fused in name and tensor.shape[:1] == (sum(projections.values()),):
                del stored[name]
                first = 0
                for projection, rows in projections.items():
                    stored[name.replace(fused, projection)] = tensor.rows(first, rows)
                    first += rows


def _checked_layout(source: Source, stored: dict[str, StoredTensor]) -> dict[str, list[Part]]:
    tensors = layout(source.architecture)
    if source.architecture.tied and HF_OUTPUT not in stored:
        del tensors[OUTPUT]
    mismatch = f"the weights in {source.folder} do not fit its config.json"
    used = {part.name for parts in tensors.values() for part in parts}
    if extra := [name for name in stored if name not in used and not name.endswith("rotary_emb.inv_freq")]:
        raise CheckpointFailure(f"{mismatch}: it has no place for {extra[0]} of shape {stored[extra[0]].shape}")
    for parts in tensors.values():
        for part in parts:
            if (tensor := stored.get(part.name)) is None:
                raise CheckpointFailure(f"{mismatch}: {part.name} is missing")
            if tensor.shape != part.shape:
                raise CheckpointFailure(f"{mismatch}: {part.name} has shape {tensor.shape}, not {part.shape}")
            if tensor.dtype != stored[parts[0].name].dtype:
                raise CheckpointFailure(f"{source.folder}: {part.name} and {parts[0].name} have different dtypes")
    return tensors


def _write(
    path: Path, tensors: dict[str, list[Part]], stored: dict[str, StoredTensor], arch: Architecture, console: Console
) -> None:
    order, total = head_order(arch), sum(tensor.size for tensor in stored.values())
    with path.open("xb") as file, ThreadPoolExecutor(1) as background:
        # The disk works while we copy, which leaves little to the last sync.
        syncing = background.submit(os.fsync, file.fileno())
        with PthWriter(file) as writer, console.transfer(path.name, total) as progress:
            for name, parts in tensors.items():
                shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
                chunks = (chunk for part in parts for chunk in _chunks(part, stored[part.name], order))
                writer.add_tensor(name, stored[parts[0].name].dtype, shape, chunks)
                progress(file.tell())
                if syncing.done():
                    syncing.result()
                    syncing = background.submit(os.fsync, file.fileno())
            writer.pickled.setdefault(OUTPUT, writer.pickled[EMBEDDINGS])  # tied weights share a storage
            writer.add_state_dict()
        file.flush()
        os.fsync(file.fileno())
        syncing.result()


def _chunks(part: Part, tensor: StoredTensor, order: list[int]) -> Iterator[bytes | memoryview]:
    if not part.is_rotated:
        return tensor.chunks()
    row_bytes = tensor.size // part.shape[0]
    heads = tensor.chunks(len(order) * row_bytes)
    return (b"".join(head[row * row_bytes : (row + 1) * row_bytes] for row in order) for head in heads)
