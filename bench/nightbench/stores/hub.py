"""A dataset on the Hugging Face Hub as a store. Each upload is one commit."""

import re
from collections.abc import Callable
from typing import TypeVar

import httpx2
import huggingface_hub
from huggingface_hub import errors as hub_errors

from nightbench.base.errors import BadInput, UploadFailure, failing_as
from nightbench.base.masking import declare_secret
from nightbench.base.retrying import retried
from nightbench.guard.client import Guard
from nightbench.stores.base import Item, State, Store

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
        self.url = f"hf://datasets/{self.repo}/{self.prefix}".rstrip("/")
        self._api = huggingface_hub.HfApi()
        huggingface_hub.get_session().timeout = _TIMEOUT_SECONDS  # the client would wait for ever
        huggingface_hub.utils.disable_progress_bars()  # type: ignore[attr-defined]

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
        self._present: dict[str, huggingface_hub.RepoFile] = {}
        for start in range(0, len(paths), _PATHS_PER_REQUEST):
            found = self._api.get_paths_info(self.repo, paths[start : start + _PATHS_PER_REQUEST], repo_type="dataset")
            self._present |= {file.path: file for file in found if isinstance(file, huggingface_hub.RepoFile)}
        self._staged: list[huggingface_hub.CommitOperationAdd] = []
        if sent := sum(map(self.send_one, items)):
            self._api.create_commit(self.repo, self._staged, commit_message=f"Add {title}", repo_type="dataset")
        return sent

    def state(self, item: Item) -> State:
        if not (file := self._present.get(self._path(item.key))):
            return State.MISSING
        is_same = file.lfs.sha256 == item.sha256 if file.lfs else file.blob_id == item.git_blob_id
        return State.SAME if is_same else State.DIFFERENT

    def put(self, item: Item, replace: bool) -> bool:
        self._staged.append(huggingface_hub.CommitOperationAdd(self._path(item.key), item.content))
        return True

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
