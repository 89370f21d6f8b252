"""Slack, Teams, mail and the like, through Apprise."""

import logging

import apprise

from nightbench.base import files
from nightbench.base.errors import BadInput, UploadFailure
from nightbench.base.masking import declare_secret, mask
from nightbench.notify.message import Item, Message

_LONGEST_TEXT = 2700  # with the title, within the 3,000 characters of a section in Slack
# Each service has its own markup, and Apprise passes Slack's <!channel> on by design. Look-alikes are inert.
_LOOK_ALIKES = str.maketrans("<>*`~[]@", "\u2039\u203a\u2217\u02cb\u223c\u2045\u2046\uff20")


def _inert(text: str) -> str:
    return mask(text).replace("->", "\u2192").translate(_LOOK_ALIKES).replace("://", ":\u200b//")


def _line(item: Item) -> str:
    """A command must work when it is copied, so its `s3://` stays whole. It holds no markup, unless a path does."""
    command = mask(item.command).translate(_LOOK_ALIKES)
    words = (_inert(word[:600]) for word in map(mask, item.words))
    return " ".join(filter(None, [f"{item.label}:", *words, item.link])) + (f"\n{command}" if command else "")


class AppriseTarget:
    def __init__(self, url: str) -> None:
        declare_secret(url if "://" in url else None)
        logging.getLogger("apprise").setLevel(logging.CRITICAL)  # its messages can quote the URL
        self.name, self.key = f"{url.partition('://')[0][:20]}://...", files.short_digest(url)
        self._apprise = apprise.Apprise()
        if not self._apprise.add(url):
            shown = self.name if "://" in url else url
            raise BadInput(f"cannot notify {shown}: give `github`, or a URL that Apprise takes, such as slack://...")

    def open(self, message: Message, handle: int | None) -> None:
        body = "\n".join(map(_line, message.items))
        body = body if len(body) <= _LONGEST_TEXT else body[:_LONGEST_TEXT].rpartition("\n")[0] + "\n..."
        if not self._apprise.notify(body, _inert(message.title)[:200], body_format=apprise.NotifyFormat.TEXT):
            raise UploadFailure(f"cannot notify {self.name}: the service refused the message, or cannot be reached")

    def update(self, message: Message, handle: int | None) -> None:
        self.open(message, handle)

    def close(self, message: Message, handle: int | None, is_mended: bool) -> None:
        self.open(message, handle)
