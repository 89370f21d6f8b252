"""Writes a torch.save archive without torch, one chunk at a time: a zip of raw tensors and one pickle.

The checksum is zlib-ng's, as zipfile's own takes as long as the copy.
"""

import math
import pickle
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from zlib_ng.zlib_ng import crc32

_FOLDER = "nightbench"  # torch ignores the name of the archive's one folder, so it can say who wrote the file
_HEADER_BYTES = 30  # of an entry, without its name
_ALIGNMENT = 64  # torch.load(mmap=True) uses the bytes where they lie


class Dtype(NamedTuple):
    item_bytes: int
    torch_name: str  # of its storage class. The types of one byte have none, and go by their dtype


# By safetensors' name.
DTYPES = {
    "F64": Dtype(8, "DoubleStorage"),
    "F32": Dtype(4, "FloatStorage"),
    "F16": Dtype(2, "HalfStorage"),
    "BF16": Dtype(2, "BFloat16Storage"),
    "F8_E4M3": Dtype(1, "float8_e4m3fn"),
    "F8_E5M2": Dtype(1, "float8_e5m2"),
    "F8_E4M3FNUZ": Dtype(1, "float8_e4m3fnuz"),
    "F8_E5M2FNUZ": Dtype(1, "float8_e5m2fnuz"),
}


def is_foreign(path: Path) -> bool:
    """Whether something is there that we did not write. A truncated file of ours is still recognised."""
    if not path.is_file():
        return path.exists()
    with path.open("rb") as file:
        return not file.read(_HEADER_BYTES + 20)[_HEADER_BYTES:].startswith(f"{_FOLDER}/".encode())


class PthWriter(zipfile.ZipFile):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, "w")
        self._file = file
        self.pickled: dict[str, bytes] = {}  # by the tensor's name
        self._add_entry("version", [b"3\n"])
        self._add_entry("byteorder", [b"little"])

    def add_tensor(self, name: str, dtype: str, shape: tuple[int, ...], chunks: Iterable[bytes | memoryview]) -> None:
        key = str(len(self.pickled))
        self._add_entry(f"data/{key}", chunks)
        self.pickled[name] = _tensor(key, DTYPES[dtype], shape)

    def add_state_dict(self) -> None:
        items = b"".join(_text(name) + tensor for name, tensor in self.pickled.items())
        state_dict = pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
        self._add_entry("data.pkl", [pickle.PROTO + b"\x02" + state_dict + pickle.STOP])

    def _add_entry(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Add an aligned entry. `ZipFile.open` would use zlib's checksum, which takes as long as the copying."""
        info, file = zipfile.ZipInfo(f"{_FOLDER}/{name}"), self._file
        info.header_offset, info.CRC = file.tell(), 0
        padding = -(file.tell() + len(info.FileHeader(zip64=True)) + 4) % _ALIGNMENT
        info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)  # as torch pads
        file.write(info.FileHeader(zip64=True))
        for chunk in chunks:
            info.CRC = crc32(chunk, info.CRC)
            info.file_size += file.write(chunk)
        info.compress_size, self.start_dir = info.file_size, file.tell()  # `close` lists the entries at `start_dir`
        file.seek(info.header_offset)
        file.write(info.FileHeader(zip64=True))
        file.seek(self.start_dir)
        self.filelist.append(info)


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text.encode())) + text.encode()


def _number(number: int) -> bytes:
    return pickle.LONG1 + struct.pack("<Bq", 8, number)


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tensor(key: str, dtype: Dtype, shape: tuple[int, ...]) -> bytes:
    """The call with which torch rebuilds a tensor: storage, offset, shape, strides, requires_grad and hooks."""
    rebuild, kind, extra = "_rebuild_tensor_v2", _name("torch", dtype.torch_name), b""
    if dtype.item_bytes == 1:
        rebuild, kind, extra = "_rebuild_tensor_v3", _name("torch.storage", "UntypedStorage"), kind
    storage = _tuple(_text("storage"), kind, _text(key), _text("cpu"), _number(math.prod(shape))) + pickle.BINPERSID
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    no_hooks = _name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    geometry = (_number(0), _tuple(*map(_number, shape)), _tuple(*map(_number, strides)))
    return _name("torch._utils", rebuild) + _tuple(storage, *geometry, pickle.NEWFALSE, no_hooks, extra) + pickle.REDUCE
