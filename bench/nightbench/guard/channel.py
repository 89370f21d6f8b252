"""JSON messages, with open files attached, between the host and its guardian."""

import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

_LENGTH = struct.Struct("!I")
Message = dict[str, Any]


def send(connection: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    body = json.dumps(message).encode()
    socket.send_fds(connection, [_LENGTH.pack(len(body))], descriptors)
    connection.sendall(body)


def receive(connection: socket.socket) -> tuple[Message, list[int]]:
    """Raises ConnectionError once the other side has gone."""
    header, descriptors, _, _ = socket.recv_fds(connection, _LENGTH.size, 4)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    header += _exactly(connection, _LENGTH.size - len(header))
    return json.loads(_exactly(connection, _LENGTH.unpack(header)[0])), descriptors


def _exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        chunk = connection.recv(size - len(data))
        if not chunk:
            raise ConnectionResetError
        data += chunk
    return data
