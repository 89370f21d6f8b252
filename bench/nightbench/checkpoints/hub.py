"""Talks to the Hugging Face Hub. The only code that sees the token."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import httpx2
import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub import get_hf_file_metadata
from huggingface_hub.utils import build_hf_headers, http_backoff, http_stream_backoff  # type: ignore[attr-defined]

from nightbench.base import files
from nightbench.base.console import Console
from nightbench.base.errors import CheckpointFailure
from nightbench.base.masking import declare_secret
from nightbench.base.retrying import is_passing_http_error, retried
from nightbench.checkpoints.download import RemoteFile

T = TypeVar("T")
_TIMEOUT_SECONDS = 30
_PAUSES = (0.5, 1, 2)
_RESUME_PAUSES = (1, 1, 2, 4, 8)


def _with_retries(request: Callable[[], T]) -> T:
    """Retry a call that huggingface_hub does not repeat by itself."""

    def is_passing(error: BaseException) -> bool:
        return is_passing_http_error(error) and not isinstance(error, httpx2.TimeoutException)  # that took long enough

    return retried(request, is_passing, _PAUSES, huggingface_hub.logging.get_logger().warning)


class HubRepository:
    """One model at one commit."""

    def __init__(self, repo: str, revision: str | None) -> None:
        self.repo, self._asked_revision, self._token = repo, revision, huggingface_hub.get_token()
        declare_secret(self._token)
        with self._explained():
            info = _with_retries(lambda: huggingface_hub.model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS))
        self.commit = info.sha or revision or "main"
        self.names = {sibling.rfilename for sibling in info.siblings or []}

    def read(self, name: str) -> bytes:
        with self._explained():
            response = http_backoff("GET", self._url(name), headers=build_hf_headers(), timeout=_TIMEOUT_SECONDS)
            huggingface_hub.hf_raise_for_status(response)
            return response.content

    def describe(self, name: str) -> RemoteFile:
        with self._explained():
            found = get_hf_file_metadata(self._url(name), timeout=_TIMEOUT_SECONDS, retry_on_errors=True)
        return RemoteFile(name, found.size, found.etag or self.commit)

    def download(self, remote: RemoteFile, folder: Path, console: Console) -> None:
        """Download a file, resuming an earlier process's partial one. hf_hub_download would start afresh."""
        if (remote.size or 0) > (limit := huggingface_hub.constants.MAX_HTTP_DOWNLOAD_SIZE):
            raise CheckpointFailure(
                f"{remote.name} of {self.repo} is over {files.human_size(limit)}, which the Hub does not serve by "
                "HTTP. Fetch the model with `hf download`, and give its folder"
            )
        unfinished = remote.partial_in(folder)
        with unfinished.open("ab") as file, console.transfer(remote.name, remote.size) as progress, self._explained():
            if done := file.tell():
                console.say(f"resuming {remote.name} at {files.human_size(done)}")
            while remote.size is None or file.tell() < remote.size:
                before = file.tell()
                retried(
                    lambda: self._receive_rest(remote, file, progress),
                    lambda error: isinstance(error, httpx2.TransportError),
                    _RESUME_PAUSES,
                )
                if remote.size is None or file.tell() <= before:
                    break
            file.flush()
            os.fsync(file.fileno())
        if not remote.matches(unfinished):
            unfinished.unlink()
            raise CheckpointFailure(f"{remote.name} of {self.repo} arrived damaged (wrong checksum). Run again")
        unfinished.replace(folder / remote.name)

    def _receive_rest(self, remote: RemoteFile, file: BinaryIO, progress: Callable[[int], None]) -> None:
        """Append the file's rest. A break after some bytes is no error, so that only fruitless tries are counted."""
        start = file.tell() if remote.size else 0
        headers = build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        with http_stream_backoff(
            "GET", self._url(remote.name), headers=headers, timeout=_TIMEOUT_SECONDS, retry_on_exceptions=()
        ) as response:
            huggingface_hub.hf_raise_for_status(response)
            if response.status_code != 206:  # a server may ignore the range, and send all
                file.seek(0)
                file.truncate()
            try:
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    progress(file.tell())
            except httpx2.TransportError:
                if not remote.size or file.tell() <= start:
                    raise

    def _url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self.repo, name, revision=self.commit)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except hub_errors.HFValidationError as error:
            raise CheckpointFailure(f"'{self.repo}' is neither a folder nor a model's id (owner/name)") from error
        except hub_errors.HfHubHTTPError as error:
            if error.response.status_code == 429 or error.response.status_code >= 500:
                raise self._unreachable(f"HTTP {error.response.status_code}") from error
            raise CheckpointFailure(self._refusal(error)) from error
        except httpx2.HTTPError as error:
            raise self._unreachable(str(error) or type(error).__name__) from error

    def _unreachable(self, reason: str) -> CheckpointFailure:
        return CheckpointFailure(
            f"cannot reach the Hub at {huggingface_hub.constants.ENDPOINT} for {self.repo} ({reason}). "
            "Check the network and HF_ENDPOINT, and run again: a download resumes where it stopped"
        )

    def _refusal(self, error: hub_errors.HfHubHTTPError) -> str:
        page = f"https://huggingface.co/{self.repo}"
        if isinstance(error, hub_errors.GatedRepoError):
            if self._token:
                return f"{self.repo} is gated, and your token has not been granted access. Request it at {page}"
            return f"{self.repo} is gated, and no token is set. Request access at {page}, then set HF_TOKEN"
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return f"{self.repo} has no revision '{self._asked_revision}'. Use a branch, tag or commit from {page}"
        if isinstance(error, hub_errors.RepositoryNotFoundError):
            private = "use a token that may read it" if self._token else "set HF_TOKEN"
            return f"the model {self.repo} was not found on the Hub. Check the name; if it is private, {private}"
        if error.response.status_code == 401 and self._token:
            return f"the Hub rejected the token for {self.repo}. Set HF_TOKEN to a valid one"
        return (
            f"the Hub refused {self.repo} (HTTP {error.response.status_code}). Check the name, that HF_TOKEN "
            "may read it, and that your mirror (HF_ENDPOINT) carries it"
        )


def _limit_waiting(request: httpx2.Request) -> None:
    """Give a request our timeout: list_models takes none, and overrides the session's."""
    request.extensions["timeout"] = httpx2.Timeout(_TIMEOUT_SECONDS).as_dict()


def most_downloaded(count: int) -> list[str]:
    declare_secret(huggingface_hub.get_token())
    advice = "Give the models outright, as in `--set 'model=[\"owner/name\"]'`"
    hooks = huggingface_hub.get_session().event_hooks["request"]
    hooks.append(_limit_waiting)
    try:
        ask = partial(huggingface_hub.list_models, pipeline_tag="text-generation", filter="transformers", limit=count)
        models = _with_retries(lambda: [model.id for model in ask(sort="downloads")])
    except (httpx2.HTTPError, OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise CheckpointFailure(f"BENCHMARK_TOP_N: the Hub did not list its models ({reason}). {advice}") from error
    finally:
        hooks.remove(_limit_waiting)
    if not models:
        raise CheckpointFailure(f"BENCHMARK_TOP_N: the Hub listed no models. {advice}")
    return models
