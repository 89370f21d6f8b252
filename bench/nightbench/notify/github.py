"""An incident as one issue, and a comparison as one comment on its pull request."""

import os
import re
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import httpx2

from nightbench.base import files
from nightbench.base.errors import BadInput, UploadFailure
from nightbench.base.masking import mask
from nightbench.base.retrying import LONGEST_WAIT_SECONDS, retried
from nightbench.history.ci_job import github_event
from nightbench.notify.message import Message

T = TypeVar("T")
_PAUSES = (1, 4)
_BETWEEN_WRITES_SECONDS, _UNSTATED_WAIT_SECONDS, _MOST_WAITS = 1.0, 60, 3
_ADVICE = {
    401: "GITHUB_TOKEN is not valid",
    403: "the token lacks a permission. Issues need `issues: write`, and comments `pull-requests: write`",
    404: "the repository does not exist, or the token cannot see it",
    410: "issues are turned off in the repository",
}
_LONGEST_TITLE, _LONGEST_TEXT = 200, 15_000  # so that a body fits 65,536 even in characters of four bytes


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
    def __init__(self) -> None:
        for name in ("GITHUB_TOKEN", "GITHUB_REPOSITORY"):
            if not os.environ.get(name):
                raise BadInput(f"--notify github needs the variable {name}")
        self.repository = os.environ["GITHUB_REPOSITORY"]
        self._url = (
            os.environ.get("NIGHTBENCH_GITHUB_API") or os.environ.get("GITHUB_API_URL") or "https://api.github.com"
        )
        self._last_write = -_BETWEEN_WRITES_SECONDS

    def attempt(self, work: Callable[[], T]) -> T:
        """All of `work` is repeated after a passing fault, so it must look before it creates."""
        try:
            return retried(work, _is_passing, _PAUSES)
        except httpx2.HTTPStatusError as error:
            status = error.response.status_code
            reason = "its rate limit is used up" if _wait_asked_by(error.response) else _ADVICE.get(status)
            raise UploadFailure(f"cannot notify GitHub ({status}): {reason or error.response.text[:200]}") from error
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise UploadFailure(f"cannot notify GitHub at {self._url}: {error!r}") from error

    def _send(self, method: str, url: str, body: object = None) -> httpx2.Response:
        headers = {
            "Authorization": f"Bearer {os.environ['GITHUB_TOKEN'].strip()}",
            "Accept": "application/vnd.github+json",
        }
        for waits in range(_MOST_WAITS + 1):
            response = httpx2.request(method, url, json=body, headers=headers, timeout=30, follow_redirects=True)
            wait = _wait_asked_by(response)
            if wait is None or wait > LONGEST_WAIT_SECONDS or waits == _MOST_WAITS:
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


def _marker(name: str) -> str:
    return f"<!-- nightbench {name} -->"


def _title(message: Message) -> str:
    """A title has no sure way to quote, so it loses the characters that make a mention or a reference."""
    plain = re.sub(r"[^\w .,:=/+%()-]|(?<=:)//|(?i:(?<=GH)-(?=\d))", " ", mask(message.title))
    return " ".join(plain.split())[:_LONGEST_TITLE]


def _body(message: Message) -> str:
    """Nothing acts inside a code block."""
    text = re.sub("```+", "``", mask(message.text)[:_LONGEST_TEXT])
    return "\n".join(["```text", text, "```", *message.links])


def pull_request_number() -> int:
    event = github_event()
    number = (event.get("pull_request") or event.get("issue") or event).get("number")
    if not number and (found := re.fullmatch(r"refs/pull/(\d+)/\w+", os.environ.get("GITHUB_REF", ""))):
        number = found[1]
    if not str(number).isdecimal():
        raise BadInput(
            "compare --notify github comments on a pull request, and the event at GITHUB_EVENT_PATH has none"
        )
    return int(str(number))


class GitHub:
    name = "GitHub"

    def __init__(self) -> None:
        self._api = Api()
        self.key = f"github:{self._api.repository}"

    def _find(self, path: str, marker: str) -> Any:
        listed = self._api.listed(path)
        return next((item for item in listed if "pull_request" not in item and self._api.is_ours(item, marker)), None)

    def open(self, message: Message, handle: int | None) -> int:
        marker = _marker(message.thread)
        content = {"title": _title(message), "body": f"{marker}\n{_body(message)}"}

        def work() -> int:
            number = handle or (self._find("issues", marker) or {}).get("number")
            if number:
                return int(self._api.write("PATCH", f"issues/{number}", **content, state="open")["number"])
            return int(self._api.write("POST", "issues", **content)["number"])

        return self._api.attempt(work)

    def update(self, message: Message, handle: int | None) -> None:
        """An edit tells nobody, so the news is also a comment."""
        body, marker = _body(message), _marker(files.short_digest([message.thread, message.title]))

        def work() -> None:
            self._api.write(
                "PATCH", f"issues/{handle}", title=_title(message), body=f"{_marker(message.thread)}\n{body}"
            )
            if not self._find(f"issues/{handle}/comments", marker):
                self._api.write("POST", f"issues/{handle}/comments", body=f"{marker}\n{body}")

        self._api.attempt(work)

    def close(self, message: Message, handle: int | None, is_mended: bool) -> None:
        """Closing tells the subscribers, so the reason goes into the issue's own text."""

        def work() -> None:
            if not (issue := next((i for i in self._api.listed("issues") if i["number"] == handle), None)):
                return  # someone has closed, moved or deleted it
            earlier, ending = issue["body"] or "", _body(message)
            body = earlier if earlier.endswith(ending) else f"{earlier}\n\n{ending}"
            reason = "completed" if is_mended else "not_planned"
            self._api.write("PATCH", f"issues/{handle}", body=body, state="closed", state_reason=reason)

        self._api.attempt(work)

    def comment(self, markdown: str, topic: str) -> None:
        """A new comment tells the subscribers, so the one for this `topic` is edited."""
        path, marker = f"issues/{pull_request_number()}/comments", _marker(topic)
        body = f"{marker}\n{mask(markdown)}"

        def work() -> None:
            if (found := self._find(path, marker)) is None:
                self._api.write("POST", path, body=body)
            elif found["body"] != body:
                self._api.write("PATCH", f"issues/comments/{found['id']}", body=body)

        self._api.attempt(work)
