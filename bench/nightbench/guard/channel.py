"""JSON messages, with open files attached, between the host and its guardian."""

import json
import os
import socket
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Any

_LENGTH_BYTES = 4


class Order(StrEnum):
    """What the host can ask of a guardian. A message names it under `order`."""

    START = auto()  # a child; the answer comes when it has ended
    STOP = auto()
    HOLD = auto()  # the attached lock
    KEEP = auto()  # the locks held so far, until the guardian exits
    RELEASE = auto()  # the other locks; this is answered
    LEAVE = auto()


def send(connection: socket.socket, descriptors: Sequence[int] = (), **message: object) -> None:
    body = json.dumps(message).encode()
    socket.send_fds(connection, [len(body).to_bytes(_LENGTH_BYTES)], descriptors)
    connection.sendall(body)


def receive(connection: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Raises ConnectionError once the other side has gone."""
    header, descriptors, _, _ = socket.recv_fds(connection, _LENGTH_BYTES, 4)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    header += _exactly(connection, _LENGTH_BYTES - len(header))
    return json.loads(_exactly(connection, int.from_bytes(header))), descriptors


def _exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += chunk
    return data
