"""An incident as one issue, and a comparison as one comment on its pull request."""

import os
import re
from typing import Any

from nightbench.base import files
from nightbench.base.errors import BadInput
from nightbench.base.masking import mask
from nightbench.history.ci_job import github_event
from nightbench.notify.github_api import Api
from nightbench.notify.message import Message

_LONGEST_TITLE, _LONGEST_TEXT = 200, 15_000  # so that a body fits 65,536 even in characters of four bytes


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
