"""Slack, Teams, mail and the like, through Apprise."""

import logging

import apprise

from nightbench.base import files
from nightbench.base.errors import BadInput, UploadFailure
from nightbench.base.masking import declare_secret, mask
from nightbench.notify.message import Message

_LONGEST_TEXT = 2500  # with the title and links, within the 3,000 characters of a section in Slack
# Each service has its own markup, and Apprise passes Slack's <!channel> on by design. Look-alikes are inert.
_LOOK_ALIKES = str.maketrans("<>*`~[]@", "\u2039\u203a\u2217\u02cb\u223c\u2045\u2046\uff20")


def _inert(text: str) -> str:
    return mask(text).replace("->", "\u2192").translate(_LOOK_ALIKES).replace("://", ":\u200b//")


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
        text = _inert(message.text)
        text = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT].rpartition("\n")[0] + "\n..."
        body = "\n".join([text, *message.links])
        if not self._apprise.notify(body, _inert(message.title)[:200], body_format=apprise.NotifyFormat.TEXT):
            raise UploadFailure(f"cannot notify {self.name}: the service refused the message, or cannot be reached")

    def update(self, message: Message, handle: int | None) -> None:
        self.open(message, handle)

    def close(self, message: Message, handle: int | None, is_mended: bool) -> None:
        self.open(message, handle)
