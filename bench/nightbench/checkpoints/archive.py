"""Writes an uncompressed ZIP64 archive whose entries are aligned. zipfile's CRC would take as long as the copying."""

import struct
from collections.abc import Iterable
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32

# torch.load(mmap=True) uses the bytes where they lie.
_ALIGNMENT = 64
LOCAL_HEADER_BYTES = 30
_ZIP64, _FIRST_DAY, _SEE_ZIP64 = 45, 0x21, 0xFFFFFFFF


def _common_fields(checksum: int, name: bytes, extra: bytes) -> bytes:
    return struct.pack("<5H3I2H", _ZIP64, 0, 0, 0, _FIRST_DAY, checksum, _SEE_ZIP64, _SEE_ZIP64, len(name), len(extra))


class Archive:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._directory: list[bytes] = []

    def add(self, path: str, chunks: Iterable[bytes | memoryview]) -> None:
        file, name, start = self._file, path.encode(), self._file.tell()

        def local_header(checksum: int, size: int, padding: int) -> bytes:
            extra = struct.pack("<2H2Q2sH", 1, 16, size, size, b"FB", padding) + bytes(padding)
            return b"PK\3\4" + _common_fields(checksum, name, extra) + name + extra

        padding = -(start + len(local_header(0, 0, 0))) % _ALIGNMENT
        file.write(local_header(0, 0, padding))
        checksum = size = 0
        for chunk in chunks:
            checksum, size = crc32(chunk, checksum), size + file.write(chunk)
        end = file.tell()
        file.seek(start)
        file.write(local_header(checksum, size, padding))
        file.seek(end)
        extra = struct.pack("<2H3Q", 1, 24, size, size, start)
        place = struct.pack("<3H2I", 0, 0, 0, 0, _SEE_ZIP64)
        self._directory.append(
            b"PK\1\2" + struct.pack("<H", _ZIP64) + _common_fields(checksum, name, extra) + place + name + extra
        )

    def finish(self) -> None:
        start, count, directory = self._file.tell(), len(self._directory), b"".join(self._directory)
        self._file.write(directory)
        self._file.write(
            struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, _ZIP64, _ZIP64, 0, 0, count, count, len(directory), start)
        )
        self._file.write(struct.pack("<4sIQI", b"PK\6\7", 0, start + len(directory), 1))
        self._file.write(struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0))
