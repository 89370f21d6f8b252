"""Lists a package's wheels on a simple index (PEP 503), for what no installer will say: their dates."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from html.parser import HTMLParser
from typing import TYPE_CHECKING
from urllib.parse import unquote, urljoin, urlsplit

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from nightbench.base.masking import without_url_credentials
from nightbench.envs.pipconfig import PipConfig

if TYPE_CHECKING:
    from nightbench.envs.pages import Page


def nightly_date(version: Version) -> date | None:
    if found := re.search(r"(?:dev|post|git)(20\d\d)(\d\d)(\d\d)", str(version)):
        with suppress(ValueError):
            return date(*map(int, found.groups()))
    return None


@cache
def _supported_tags(python: str) -> frozenset[tags.Tag]:
    version = tuple(map(int, python.removesuffix("t").split(".")[:2]))
    interpreter = "cp{}{}".format(*version)
    abi = interpreter + "t" * python.endswith("t")
    return frozenset([*tags.cpython_tags(version, [abi]), *tags.compatible_tags(version, interpreter)])


@dataclass(frozen=True)
class Wheel:
    version: Version
    tags: frozenset[tags.Tag]
    url: str
    uploaded: str | None

    @property
    def day(self) -> date | None:
        return nightly_date(self.version)

    def fits(self, python: str) -> bool:
        return not self.tags.isdisjoint(_supported_tags(python))


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.links: list[dict[str, str | None]] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and dict(attrs).get("href"):
            self.links.append(dict(attrs))


def parse_wheels(page: str, url: str) -> list[Wheel]:
    wheels = []
    for link in _Links(page).links:
        with suppress(InvalidWheelFilename, ValueError):
            address = urljoin(url, link["href"])
            _, version, _, wheel_tags = parse_wheel_filename(unquote(urlsplit(address).path.rpartition("/")[2]))
            if "data-yanked" not in link:
                wheels.append(Wheel(version, wheel_tags, address, link.get("data-upload-time")))
    return wheels


class Index:
    def __init__(self, url: str, config: PipConfig, retry: bool = True) -> None:
        self._given_url, self._config = url.rstrip("/"), config
        self.url = without_url_credentials(self._given_url)
        self._retry = retry
        self._wheels: dict[str, list[Wheel]] = {}

    def sibling(self, name: str) -> "Index":
        return Index(f"{self._given_url.rpartition('/')[0]}/{name}", self._config, retry=False)

    def folders(self) -> list[str]:
        page, _ = self._page(f"{self.url}/")
        return [unquote(str(link["href"])).strip("/").rpartition("/")[2] for link in _Links(page).links]

    def wheels(self, package: str) -> list[Wheel]:
        if package not in self._wheels:
            self._wheels[package] = parse_wheels(*self._page(f"{self.url}/{package}/"))
        return self._wheels[package]

    def built_at(self, wheel: Wheel) -> datetime | None:
        """The date in its version, else when it was uploaded: a `+git<hash>` says nothing of its age."""
        if wheel.day:
            return datetime.combine(wheel.day, datetime.min.time(), UTC)
        with suppress(ValueError, TypeError):
            if wheel.uploaded:
                return datetime.fromisoformat(wheel.uploaded).astimezone(UTC)
            page = self._open(wheel.url, "HEAD")
            return parsedate_to_datetime(page.modified).astimezone(UTC) if page else None
        return None

    def _page(self, url: str) -> tuple[str, str]:
        page = self._open(url + "index.html" * url.startswith("file:"), "GET")
        return (page.text, page.url) if page else ("", url)

    def _open(self, url: str, method: str) -> "Page | None":
        from nightbench.envs.pages import open_page  # only a spec with an index pays for the HTTP client

        return open_page(method, url, self._given_url, self._config, self._retry)
