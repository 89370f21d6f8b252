"""Job: rewrite pickled shards as safetensors files, which the host can read without torch."""

import ctypes
import json
import struct
import zipfile

import torch

from .protocol import Problem

_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def run(shards: list[str], targets: list[str]) -> None:
    for shard, target in zip(shards, targets):
        try:
            tensors = torch.load(shard, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(shard))
        except Exception as error:
            what = f"{shard} is truncated, damaged or holds more than tensors ({type(error).__name__})"
            raise Problem(f"{what}. Delete it and fetch the model again") from error
        if not isinstance(tensors, dict) or not all(isinstance(value, torch.Tensor) for value in tensors.values()):
            raise Problem(f"{shard} is not a flat dict of tensors")
        if odd := {tensor.dtype for tensor in tensors.values()} - _DTYPES.keys():
            raise Problem(f"{shard} holds {odd.pop()}, which cannot be converted")
        _write(tensors, target)
        del tensors  # before the next shard is loaded


def _write(tensors: dict[str, torch.Tensor], target: str) -> None:
    header, offset = {}, 0
    for name, tensor in tensors.items():
        dtype = _DTYPES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    encoded = json.dumps(header).encode()
    with open(target, "wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for tensor in tensors.values():
            dense = tensor.contiguous()
            # Not .numpy(): NumPy may be absent, and has no bfloat16.
            file.write((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
