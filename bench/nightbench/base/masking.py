"""Keeps secrets out of child processes, logs and records."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY|PAT|AUTH)($|_)"
    r"|(API|ACCESS|PRIVATE|SECRET|ACCOUNT|LICENSE)_KEY",
    re.IGNORECASE,
)
_LOCATION_NAME = re.compile(r"_(FILE|PATH|DIR|SOCK|URL|URI)$", re.IGNORECASE)
_NOT_A_SECRET = re.compile(r"\d{0,6}|true|false|yes|no|on|off", re.IGNORECASE)
_INDEX_SETTINGS = ("PIP_", "UV_", "NIGHTBENCH_")
_NOTIFY = "NIGHTBENCH_NOTIFY"  # a webhook's whole URL is its secret
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s'\"]{1,2000}(?=@)")
# Masking a shorter value would shred ordinary text that happens to contain it.
_SHORTEST_GUESSED, _SHORTEST_DECLARED = 8, 4
_FILE_CHUNK_BYTES = 4 << 20

_declared: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    has_login = name.startswith(_INDEX_SETTINGS) and _mask_url_credentials(value) != value
    return name == _NOTIFY or has_login or _has_secret_name(name, value)


def _has_secret_name(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not (_LOCATION_NAME.search(name) or _NOT_A_SECRET.fullmatch(value))


def public_variables(allowed: Iterable[str] = ()) -> dict[str, str]:
    """This process's variables without the secret ones, except those that are `allowed`."""
    allowed = set(allowed)
    return {name: value for name, value in os.environ.items() if name in allowed or not is_secret(name, value)}


def declare_secret(value: str | None) -> None:
    if value and len(value.strip()) >= _SHORTEST_DECLARED:
        _declared.add(value.strip())


def declare_secrets_in(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if _has_secret_name(name, value) and len(value.strip()) >= _SHORTEST_GUESSED:
            declare_secret(value)
        declare_url_credentials(value)
    for target in variables.get(_NOTIFY, "").split():
        declare_secret(target if "://" in target else None)


def declare_url_credentials(text: str) -> None:
    for credentials in _URL_CREDENTIALS.findall(text):
        password = credentials.partition(":")[2] or credentials
        if len(password) >= _SHORTEST_GUESSED and "${" not in password:
            declare_secret(password)
            declare_secret(unquote(password))


def without_url_credentials(text: str) -> str:
    """Drop `user:password@` from URLs. References such as `${TOKEN}` are not secret, and stay."""
    pattern = _URL_CREDENTIALS.pattern + "@"
    return re.sub(pattern, lambda found: found[0] if "${" in found[0] or found[0] == "git@" else "", text)


def _spellings() -> list[str]:
    return sorted({form for value in _declared for form in (value, quote(value, safe=""))}, key=len, reverse=True)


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
        self._secrets = [os.fsencode(secret).decode("latin-1") for secret in _spellings()]
        self._pattern = re.compile("|".join(map(re.escape, self._secrets)) or "(?!)")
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
        longest = max(map(len, self._secrets), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            ending = text[start:]
            if any(secret.startswith(ending) for secret in self._secrets):
                return start
        return len(text)


def mask_file(path: Path) -> None:
    """Overwrite the secrets in a file with as many stars, so that a binary file keeps its layout."""
    secrets = [os.fsencode(secret) for secret in _spellings()]
    if not secrets or not os.access(path, os.R_OK | os.W_OK) or not path.stat().st_size:
        return
    overlap = max(map(len, secrets))
    with path.open("r+b") as file:
        for start in range(0, path.stat().st_size, _FILE_CHUNK_BYTES):
            masked = chunk = os.pread(file.fileno(), _FILE_CHUNK_BYTES + overlap, start)
            for secret in secrets:
                masked = masked.replace(secret, b"*" * len(secret))
            if masked != chunk:
                os.pwrite(file.fileno(), masked, start)
