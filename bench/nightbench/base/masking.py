"""Keeps secrets out of child processes, logs and records."""

import bisect
import functools
import gzip
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from nightbench.base.secrets import SHORTEST_PIECE, looks_secret, spellings

MASK = "***"
_INDEX_SETTINGS = ("PIP_", "UV_", "NIGHTBENCH_")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s'\"]{1,2000}(?=@)")
_SHORTEST_DECLARED = 4
_FILE_CHUNK_BYTES = 4 << 20

_declared: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    has_login = name.startswith(_INDEX_SETTINGS) and _mask_url_credentials(value) != value
    is_declared = len(value) >= SHORTEST_PIECE and value.strip() in _declared  # as one that a task notifies through
    return has_login or is_declared or looks_secret(name, value)


def public_variables(allowed: Iterable[str] = ()) -> dict[str, str]:
    """This process's variables without the secret ones, except those that are `allowed`."""
    allowed = set(allowed)
    return {name: value for name, value in os.environ.items() if name in allowed or not is_secret(name, value)}


def declare_secret(value: str | None) -> None:
    if value and len(value.strip()) >= _SHORTEST_DECLARED:
        _declared.add(value.strip())


def withheld_note(allowed: Iterable[str], from_whom: str) -> str:
    """Names the variables that `public_variables` leaves out, as one may be no secret. Empty if there are none."""
    names = sorted(os.environ.keys() - public_variables(allowed).keys())
    return f"withheld from {from_whom} as secret: {', '.join(names)}" if names else ""


def declare_secrets_in(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if looks_secret(name, value):
            urls = [word for word in value.split() if "://" in word]  # a variable may list several webhooks
            for secret in (value.strip(), *urls):
                declare_secret(secret if len(secret) >= SHORTEST_PIECE else f"{name}={secret}")
        declare_url_credentials(value)


def declare_url_credentials(text: str) -> None:
    for credentials in _URL_CREDENTIALS.findall(text):
        password = credentials.partition(":")[2] or credentials
        if len(password) >= SHORTEST_PIECE and "${" not in password:
            declare_secret(password)
            declare_secret(unquote(password))


def without_url_credentials(text: str) -> str:
    """Drop `user:password@` from URLs. References such as `${TOKEN}` are not secret, and stay."""
    pattern = _URL_CREDENTIALS.pattern + "@"
    return re.sub(pattern, lambda found: found[0] if "${" in found[0] or found[0] == "git@" else "", text)


def _spellings() -> list[str]:
    return _spellings_of(frozenset(_declared))


@functools.lru_cache(maxsize=1)
def _spellings_of(secrets: frozenset[str]) -> list[str]:
    """The longest first, so that a secret is masked whole and not by its pieces."""
    return sorted({form for secret in secrets for form in spellings(secret)}, key=len, reverse=True)


def _mask_url_credentials(text: str) -> str:
    if "://" not in text:
        return text
    return _URL_CREDENTIALS.sub(lambda found: found[0] if found[0] == "git" else MASK, text)


def mask(text: str) -> str:
    for secret in _spellings():
        text = text.replace(secret, MASK)
    return _mask_url_credentials(text)


def mask_document(document: Any) -> Any:
    if isinstance(document, str):
        return mask(document)
    if isinstance(document, dict):
        return {mask_document(key): mask_document(value) for key, value in document.items()}
    if isinstance(document, list | tuple):
        return [mask_document(item) for item in document]
    return document


class StreamMasker:
    """Masks a byte stream, holding back any ending that could be the start of a secret."""

    def __init__(self) -> None:
        # Latin-1 maps bytes to characters one to one, so output that is not text passes unharmed.
        longest_first = [os.fsencode(secret).decode("latin-1") for secret in _spellings()]
        self._secrets, self._longest = sorted(longest_first), max(map(len, longest_first), default=0)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._held = ""

    def feed(self, chunk: bytes) -> bytes:
        text = self._held + chunk.decode("latin-1")
        cut = self._start_of_possible_secret(text)
        for found in self._pattern.finditer(text):
            if found.start() < cut < found.end():
                cut = found.start()
        self._held = text[cut:]
        return self._masked(text[:cut])

    def finish(self) -> bytes:
        text, self._held = self._held, ""
        return self._masked(text)

    def _masked(self, text: str) -> bytes:
        return _mask_url_credentials(self._pattern.sub(MASK, text)).encode("latin-1")

    def _start_of_possible_secret(self, text: str) -> int:
        for start in range(max(0, len(text) - self._longest), len(text)):
            place = bisect.bisect_left(self._secrets, ending := text[start:])
            if place < len(self._secrets) and self._secrets[place].startswith(ending):
                return start
        return len(text)


def _mask_gzipped(path: Path) -> None:
    """Mask the content of a gzip file. It is written again only if it holds a secret."""

    def chunks() -> Iterator[tuple[bytes, bytes]]:
        masker = StreamMasker()
        with gzip.open(path) as file:
            while chunk := file.read(_FILE_CHUNK_BYTES):
                yield chunk, masker.feed(chunk)
        yield b"", masker.finish()

    with suppress(gzip.BadGzipFile, EOFError, zlib.error):
        if sum(masked.count(b"***") - plain.count(b"***") for plain, masked in chunks()):
            with gzip.open(copy := path.with_suffix(".partial"), "wb") as file:
                file.writelines(masked for _, masked in chunks())
            copy.replace(path)


def mask_file(path: Path) -> None:
    """Overwrite the secrets in a file with as many stars, so that a binary file keeps its layout."""
    secrets = [os.fsencode(secret) for secret in _spellings()]
    if not secrets or not os.access(path, os.R_OK | os.W_OK) or not path.stat().st_size:
        return
    if path.suffix == ".gz":
        _mask_gzipped(path)  # and below as any file, in case that it only has the name
    overlap = max(map(len, secrets))
    with path.open("r+b") as file:
        for start in range(0, path.stat().st_size, _FILE_CHUNK_BYTES):
            masked = chunk = os.pread(file.fileno(), _FILE_CHUNK_BYTES + overlap, start)
            for secret in secrets:
                masked = masked.replace(secret, b"*" * len(secret))
            if masked != chunk:
                os.pwrite(file.fileno(), masked, start)
