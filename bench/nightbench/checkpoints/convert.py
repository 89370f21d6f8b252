"""Converts Hugging Face weights to model.pth: streamed, atomic, and skipped when already done."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.errors import CheckpointFailure
from nightbench.checkpoints.config import Architecture
from nightbench.checkpoints.layout import EMBEDDINGS, FUSED_QKV, HF_OUTPUT, OUTPUT, Part, head_order, layout
from nightbench.checkpoints.pth import PthWriter, is_ours
from nightbench.checkpoints.shards import ITEM_BYTES, StoredTensor, WeightSet, read_safetensors
from nightbench.guard.runtime import Runtime

MANIFEST_FORMAT = 1
# Rewrites pickled shards as safetensors files in the given folder. That takes a torch.
Unpickle = Callable[[Sequence[Path], Path], list[Path]]


def manifest_of(target: Path) -> Path:
    return target.with_name(f"{target.name}.json")


def _manifest(folder: Path, weights: WeightSet, target: Path) -> dict[str, Any]:
    shards = {name: (folder / name).stat() for name in weights.shards}
    return {
        "format": MANIFEST_FORMAT,
        "config_sha256": files.sha256_of(folder / "config.json"),
        "sources": {name: {"size": stat.st_size, "modified": stat.st_mtime_ns} for name, stat in shards.items()},
        "size": target.stat().st_size,
    }


def is_converted(folder: Path, weights: WeightSet, target: Path) -> bool:
    try:
        return files.read_json_object(manifest_of(target)) == _manifest(folder, weights, target)
    except FileNotFoundError:
        return False


def is_foreign(target: Path) -> bool:
    return target.exists() and not (target.is_file() and is_ours(target))


def convert(
    folder: Path, weights: WeightSet, arch: Architecture, target: Path, runtime: Runtime, unpickle: Unpickle
) -> None:
    if is_converted(folder, weights, target):
        runtime.console.say(f"already converted: {target}")
        return
    if is_foreign(target):
        raise CheckpointFailure(f"{target} exists, and nightbench did not write it. Move it away or choose another")
    shards = [folder / name for name in weights.shards]
    require_space(target, sum(shard.stat().st_size for shard in shards) * (2 if weights.pickled else 1))
    target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if weights.pickled:
            staging = stack.enter_context(runtime.guard.temporary(files.partial_name(target)))
            staging.mkdir()
            shards = unpickle(shards, staging)
        stored = {name: tensor for shard in shards for name, tensor in read_safetensors(shard).items()}
        tensors = _checked_layout(arch, stored, folder)
        partial = stack.enter_context(runtime.guard.temporary(files.partial_name(target)))
        with runtime.console.transfer(target.name, sum(tensor.size for tensor in stored.values())) as progress:
            _write(partial, tensors, stored, head_order(arch), progress)
        manifest_of(target).unlink(missing_ok=True)
        partial.replace(target)
    files.write_json(manifest_of(target), _manifest(folder, weights, target))
    runtime.console.say(f"converted: {target} ({files.human_size(target.stat().st_size)})")


def require_space(path: Path, needed: int) -> None:
    if (free := files.free_bytes(path)) < needed:
        raise CheckpointFailure(
            f"the disk is too full for {path}: it needs {files.human_size(needed)} of free space and has "
            f"{files.human_size(free)}. Free some, or point CHECKPOINT_PATH at a larger disk"
        )


def _checked_layout(arch: Architecture, stored: Mapping[str, StoredTensor], folder: Path) -> dict[str, list[Part]]:
    tensors = layout(arch, fused=FUSED_QKV in stored)
    if arch.tied and HF_OUTPUT not in stored:
        del tensors[OUTPUT]
    mismatch = f"the weights in {folder} do not fit its config.json"
    for parts in tensors.values():
        for part in parts:
            if (tensor := stored.get(part.name)) is None:
                raise CheckpointFailure(f"{mismatch}: {part.name} is missing")
            if tensor.shape != part.shape:
                raise CheckpointFailure(f"{mismatch}: {part.name} has shape {tensor.shape}, not {part.shape}")
            if tensor.dtype not in ITEM_BYTES or tensor.dtype != stored[parts[0].name].dtype:
                raise CheckpointFailure(f"{folder}: {part.name} is stored as {tensor.dtype}, which is not supported")
    used = {part.name for parts in tensors.values() for part in parts}
    if extra := [name for name in stored if name not in used and not name.endswith("rotary_emb.inv_freq")]:
        raise CheckpointFailure(f"{mismatch}: it has no place for {extra[0]}")
    return tensors


def _write(
    path: Path,
    tensors: Mapping[str, list[Part]],
    stored: Mapping[str, StoredTensor],
    order: list[int],
    progress: Callable[[int], None],
) -> None:
    with path.open("xb") as file, ThreadPoolExecutor(1) as background:
        # The disk works while we copy, which leaves little to the last sync.
        writer, syncing = PthWriter(file), background.submit(os.fsync, file.fileno())
        for name, parts in tensors.items():
            shape = (sum(len(part.rows) for part in parts), *parts[0].shape[1:])
            chunks = (chunk for part in parts for chunk in _chunks(part, stored[part.name].rows(part.rows), order))
            writer.add(name, stored[parts[0].name].dtype, shape, chunks)
            progress(file.tell())
            if syncing.done():
                syncing.result()
                syncing = background.submit(os.fsync, file.fileno())
        if OUTPUT not in tensors:
            writer.alias(OUTPUT, EMBEDDINGS)
        writer.finish()
        file.flush()
        os.fsync(file.fileno())
        syncing.result()


def _chunks(part: Part, tensor: StoredTensor, order: list[int]) -> Iterator[bytes | memoryview]:
    if not part.is_rotated:
        yield from tensor.chunks()
        return
    row_bytes = tensor.size // len(part.rows)
    for head in tensor.chunks(len(order) * row_bytes):
        yield b"".join(head[row * row_bytes : (row + 1) * row_bytes] for row in order)
