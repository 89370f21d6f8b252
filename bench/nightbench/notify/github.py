"""An incident as one issue, and a comparison as one comment on its pull request."""

import os
import re
from typing import Any

from nightbench.base import files
from nightbench.base.errors import BadInput
from nightbench.base.masking import mask
from nightbench.history.ci_job import github_event
from nightbench.notify.github_api import Api
from nightbench.notify.message import Item, Message
from nightbench.report.markdown import escape, shortened

_LONGEST_TITLE, _LONGEST_TEXT = 200, 15_000  # so that a body fits 65,536 even in characters of four bytes


def _marker(name: str) -> str:
    return f"<!-- nightbench {name} -->"


def _title(message: Message) -> str:
    """A title has no sure way to quote, so it loses the characters that make a mention or a reference."""
    plain = re.sub(r"[^\w .,:=/+%()-]|(?<=:)//|(?i:(?<=GH)-(?=\d))", " ", mask(message.title))
    return " ".join(plain.split())[:_LONGEST_TITLE]


def _paragraph(item: Item) -> str:
    """Nothing acts inside a code span or block."""
    text = " ".join([f"**{item.label}:**", *(escape(shortened(mask(word), 600)) for word in item.words), item.link])
    command = re.sub("```+", "``", mask(item.command))
    return f"{text.strip()}\n```sh\n{command}\n```" if command else text.strip()


def _body(message: Message, marker: str) -> str:
    body = marker
    for paragraph in map(_paragraph, message.items):
        body += f"\n{paragraph}\n" if len(body) + len(paragraph) < _LONGEST_TEXT else ""
    return body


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
        self._api = Api.of_the_job()
        self.key = f"github:{self._api.repository}"

    def _find(self, path: str, marker: str) -> Any:
        listed = self._api.listed(path)
        return next((item for item in listed if "pull_request" not in item and self._api.is_ours(item, marker)), None)

    def open(self, message: Message, handle: int | None) -> int:
        return self._api.attempt(lambda: self._write_issue(message, handle, state="open"))

    def _write_issue(self, message: Message, handle: int | None, **state: str) -> int:
        """A deleted issue is written anew."""
        marker = _marker(message.thread)
        content = {"title": _title(message), "body": _body(message, marker)}
        if handle and self._api.edit_issue(handle, **content, **state):
            return handle
        if (found := self._find("issues", marker)) and self._api.edit_issue(found["number"], **content):
            return int(found["number"])
        return int(self._api.write("POST", "issues", **content)["number"])

    def _add_comment(self, message: Message, number: int) -> None:
        """An edit tells nobody, and a comment does."""
        marker = _marker(files.short_digest([message.thread, message.title, repr(message.items)]))
        if not self._find(f"issues/{number}/comments", marker):
            self._api.write("POST", f"issues/{number}/comments", body=_body(message, marker))

    def update(self, message: Message, handle: int | None) -> int:
        def work() -> int:
            if (number := self._write_issue(message, handle)) == handle:
                self._add_comment(message, number)
            return number

        return self._api.attempt(work)

    def close(self, message: Message, handle: int | None, is_mended: bool) -> None:
        def work() -> None:
            # Someone may have closed, moved or deleted it.
            if handle and any(issue["number"] == handle for issue in self._api.listed("issues")):
                self._add_comment(message, handle)
                self._api.edit_issue(handle, state="closed", state_reason="completed" if is_mended else "not_planned")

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
