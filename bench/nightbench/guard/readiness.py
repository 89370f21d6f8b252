"""Finds a port for a server, and waits until the server answers."""

import http.client
import socket
import time
from contextlib import closing, suppress
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from nightbench.base.errors import BadInput
from nightbench.guard.child import BackgroundChild

_LONGEST_ANSWER_SECONDS = 10
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_SHARE = 0.005, 0.25, 0.02  # seconds, and of the time waited so far


def free_port() -> int:
    with socket.socket() as taken:
        taken.bind(("", 0))
        return int(taken.getsockname()[1])


class Address(NamedTuple):
    """Where a server shows that it is ready: by an answer to GET, or by taking a connection."""

    url: str
    host: str
    port: int
    path: str | None  # None for `tcp://`

    @classmethod
    def parse(cls, url: str, given_as: str) -> Self:
        with suppress(ValueError):
            parts = urlsplit(url)
            port = parts.port or (80 if parts.scheme == "http" else None)
            is_plain = url.isascii() and url.isprintable() and " " not in url
            if parts.scheme in ("http", "tcp") and parts.hostname and port and is_plain:
                path = (parts.path or "/") + (parts.query and f"?{parts.query}")
                return cls(url, parts.hostname, port, path if parts.scheme == "http" else None)
        raise BadInput(f"{given_as} should be http://HOST:PORT/PATH or tcp://HOST:PORT, not {url!r}")

    @property
    def is_taken(self) -> bool:
        return self._replace(path=None).objection(_LONGEST_ANSWER_SECONDS) is None

    def objection(self, seconds: float) -> str | None:
        """Ask the server once, without a proxy. Returns why it is not ready, or None if it is."""
        try:
            with closing(http.client.HTTPConnection(self.host, self.port, timeout=seconds)) as connection:
                connection.connect()
                if self.path is None:
                    return None
                connection.request("GET", self.path)
                with connection.getresponse() as response:
                    return None if response.status < 400 else f"HTTP {response.status}"
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            return getattr(error, "strerror", None) or repr(error)[:100]

    def wait(self, server: BackgroundChild, seconds: float) -> str | None:
        """None once the server is ready. Else why it is not, as in `exited with code 1`."""
        start = time.monotonic()
        while server.is_alive:
            left = start + seconds - time.monotonic()
            if not (objection := self.objection(min(max(left, _LONGEST_PAUSE), _LONGEST_ANSWER_SECONDS))):
                return None
            if (waited := time.monotonic() - start) >= seconds:
                return f"was not ready after {seconds:.0f} s ({self.url}: {objection})"
            time.sleep(min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, _PAUSE_SHARE * waited)))
        return server.ending
