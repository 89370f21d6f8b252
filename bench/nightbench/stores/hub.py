"""A dataset on the Hugging Face Hub as a store. Each upload is one commit."""

import dataclasses
import hashlib
import re
from collections.abc import Callable
from typing import Any, TypeVar

import httpx2
import huggingface_hub
from huggingface_hub import errors as hub_errors

from nightbench.base.errors import BadInput, UploadFailure, failing_as
from nightbench.base.masking import declare_secret
from nightbench.base.retrying import retried
from nightbench.guard.client import Guard
from nightbench.stores.base import Store
from nightbench.stores.items import Item

T = TypeVar("T")
_PAUSES = (1, 2, 4, 8)
# 409 and 412 are a commit by another cell at the same moment.
_TRANSIENT = (408, 409, 412, 429, 500, 502, 503, 504)
# The last three are how hf_xet, which sends large files, reports a network error.
_NETWORK_ERRORS = (httpx2.TransportError, ConnectionError, TimeoutError, RuntimeError)
_PATHS_PER_REQUEST, _TIMEOUT_SECONDS = 200, 120


class HubStore(Store):
    def __init__(self, url: str) -> None:
        if not (found := re.fullmatch(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(/.*)?", url)):
            raise BadInput(f"cannot upload to {url}: a dataset is written as hf://datasets/OWNER/NAME")
        self.repo, self.prefix = found[1], (found[2] or "").strip("/")
        self._api = huggingface_hub.HfApi()
        huggingface_hub.get_session().timeout = _TIMEOUT_SECONDS  # the client would wait for ever
        huggingface_hub.utils.disable_progress_bars()  # type: ignore[attr-defined]

    def __str__(self) -> str:
        return f"hf://datasets/{self.repo}/{self.prefix}".rstrip("/")

    def check(self, root: str, may_write: bool) -> None:
        if not (token := huggingface_hub.get_token()):
            raise UploadFailure(f"cannot upload to {self}: no token is set. Set HF_TOKEN to one that may write")
        declare_secret(token)
        self._retrying(lambda: self._api.auth_check(self.repo, repo_type="dataset", write=True))

    def send(self, items: list[Item], title: str, guard: Guard) -> int:
        # Each attempt looks again, so a commit that arrived without its answer is not made twice.
        with failing_as(UploadFailure, f"upload to {self}"):
            return self._retrying(lambda: self._commit(items, title))

    def _commit(self, items: list[Item], title: str) -> int:
        paths = [self._path(key) for item in items for key in (item.key, item.fallback) if key]
        present: dict[str, Any] = {}
        for start in range(0, len(paths), _PATHS_PER_REQUEST):
            found = self._api.get_paths_info(self.repo, paths[start : start + _PATHS_PER_REQUEST], repo_type="dataset")
            present |= {file.path: file for file in found}
        operations = []
        for item in items:
            if item.fallback and (file := present.get(self._path(item.key))) and not _is_same(item, file):
                item = dataclasses.replace(item, key=item.fallback)
            if not (file := present.get(self._path(item.key))) or not (item.keep or _is_same(item, file)):
                operations.append(huggingface_hub.CommitOperationAdd(self._path(item.key), item.content))
        if operations:
            self._api.create_commit(self.repo, operations, commit_message=f"Add {title}", repo_type="dataset")
        return len(operations)

    def _path(self, key: str) -> str:
        return f"{self.prefix}/{key}".lstrip("/")

    def _retrying(self, request: Callable[[], T]) -> T:
        try:
            return retried(request, _is_passing, _PAUSES, huggingface_hub.logging.get_logger().warning)
        except hub_errors.RepositoryNotFoundError as error:
            reason = "the dataset does not exist, or the token cannot see it. Create it, or check HF_TOKEN"
            raise UploadFailure(f"cannot upload to {self}: {reason}") from error
        except (httpx2.HTTPError, ValueError, *_NETWORK_ERRORS) as error:
            reason = "the token may not write to it" if _status(error) in (401, 403) else " ".join(str(error).split())
            raise UploadFailure(f"cannot upload to {self}: {reason or type(error).__name__}") from error


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, hub_errors.HfHubHTTPError) else None


def _is_passing(error: BaseException) -> bool:
    return _status(error) in _TRANSIENT or isinstance(error, _NETWORK_ERRORS)


def _is_same(item: Item, file: Any) -> bool:
    if getattr(file, "size", None) != item.size:
        return False
    if file.lfs:
        return bool(file.lfs.sha256 == item.sha256)
    content = item.content if isinstance(item.content, bytes) else item.content.read_bytes()
    return bool(file.blob_id == hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest())
