"""The one client of GitHub's REST API, with its rate limits and pages."""

import os
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Self, TypeVar

import httpx2

from nightbench.base.errors import BadInput, UploadFailure
from nightbench.base.retrying import LONGEST_WAIT_SECONDS, retried

T = TypeVar("T")
_PAUSES = (1, 4)
_BETWEEN_WRITES_SECONDS, _UNSTATED_WAIT_SECONDS, _MOST_WAITS = 1.0, 60, 3
_ADVICE = {
    401: "GITHUB_TOKEN is not valid",
    403: "the token lacks a permission. Issues need `issues: write`, and comments `pull-requests: write`",
    404: "the repository does not exist, or the token cannot see it",
    410: "issues are turned off in the repository",
}
_PUBLIC = "https://api.github.com"


def _wait_asked_by(response: httpx2.Response) -> float | None:
    """None unless a rate limit has refused the request."""
    headers = response.headers
    if response.status_code not in (403, 429):
        return None
    if headers.get("retry-after", "").isdecimal():
        return float(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdecimal():
        return max(1.0, int(headers["x-ratelimit-reset"]) - time.time() + 1)
    return _UNSTATED_WAIT_SECONDS if response.status_code == 429 or "rate limit" in response.text.lower() else None


def _is_passing(error: BaseException) -> bool:
    is_servers = isinstance(error, httpx2.HTTPStatusError) and error.response.status_code >= 500
    return is_servers or isinstance(error, httpx2.TransportError)


class Api:
    def __init__(self, repository: str, url: str, token: str, is_patient: bool = True) -> None:
        self.repository, self._url, self._token, self._is_patient = repository, url, token.strip(), is_patient
        self._last_write = -_BETWEEN_WRITES_SECONDS

    @classmethod
    def of_the_job(cls) -> Self:
        for name in ("GITHUB_TOKEN", "GITHUB_REPOSITORY"):
            if not os.environ.get(name):
                raise BadInput(f"--notify github needs the variable {name}")
        url = os.environ.get("NIGHTBENCH_GITHUB_API") or os.environ.get("GITHUB_API_URL") or _PUBLIC
        return cls(os.environ["GITHUB_REPOSITORY"], url, os.environ["GITHUB_TOKEN"])

    @classmethod
    def of_public(cls, repository: str) -> Self:
        """For reading what can be done without. Shared runners use up the anonymous limit, so it takes the job's token,
        unless that is another server's.
        """
        moved = os.environ.get("NIGHTBENCH_GITHUB_API")
        has_token = moved or (os.environ.get("GITHUB_API_URL") or _PUBLIC).rstrip("/") == _PUBLIC
        return cls(repository, moved or _PUBLIC, os.environ.get("GITHUB_TOKEN", "") if has_token else "", False)

    def attempt(self, work: Callable[[], T]) -> T:
        """All of `work` is repeated after a passing fault, so it must look before it creates."""
        try:
            return retried(work, _is_passing, _PAUSES if self._is_patient else ())
        except httpx2.HTTPStatusError as error:
            status = error.response.status_code
            reason = "its rate limit is used up" if _wait_asked_by(error.response) else _ADVICE.get(status)
            raise UploadFailure(f"cannot notify GitHub ({status}): {reason or error.response.text[:200]}") from error
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise UploadFailure(f"cannot notify GitHub at {self._url}: {error!r}") from error

    def _send(self, method: str, url: str, body: object = None) -> httpx2.Response:
        headers = {"Accept": "application/vnd.github+json"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        for waits in range(_MOST_WAITS + 1):
            response = httpx2.request(method, url, json=body, headers=headers, timeout=30, follow_redirects=True)
            wait = _wait_asked_by(response)
            if wait is None or wait > LONGEST_WAIT_SECONDS or waits == _MOST_WAITS or not self._is_patient:
                break
            time.sleep(wait * (waits + 1))
        return response.raise_for_status()

    def _at(self, path: str) -> str:
        return f"{self._url.rstrip('/')}/repos/{self.repository}/{path}"

    def write(self, method: str, path: str, **body: object) -> Any:
        time.sleep(max(0.0, self._last_write + _BETWEEN_WRITES_SECONDS - time.monotonic()))
        try:
            return self._send(method, self._at(path), body).json()
        finally:
            self._last_write = time.monotonic()

    def edit_issue(self, number: int, **body: object) -> bool:
        """False if it is gone. A deleted issue answers 410, as a repository without issues does."""
        try:
            return bool(self.write("PATCH", f"issues/{number}", **body))
        except httpx2.HTTPStatusError as error:
            if error.response.status_code in (404, 410):
                return False
            raise

    def read(self, path: str) -> Any:
        return self._send("GET", self._at(path)).json()

    def listed(self, path: str) -> Iterator[Any]:
        url = self._at(f"{path}?per_page=100")
        while url:
            page = self._send("GET", url)
            yield from page.json()
            url = page.links.get("next", {}).get("url", "")
            if url and httpx2.URL(url).netloc != httpx2.URL(self._url).netloc:
                raise ValueError("the next page lies on another host, which must not get the token")

    @cached_property
    def _login(self) -> str | None:
        """None for the token of a workflow or an app, which may not ask."""
        try:
            return str(self._send("GET", f"{self._url.rstrip('/')}/user").json()["login"])
        except httpx2.HTTPStatusError as error:
            if error.response.status_code in (403, 404) and not _wait_asked_by(error.response):
                return None
            raise

    def is_ours(self, item: dict[str, Any], marker: str) -> bool:
        """Anyone can paste a marker, so the author counts too."""
        if marker not in (item.get("body") or "").splitlines()[:1]:
            return False
        author = str((item.get("user") or {}).get("login"))
        return author == self._login if self._login else author.endswith("[bot]")
