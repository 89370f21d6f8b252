"""Lists a package's wheels on a simple index (PEP 503), for what no installer will say: their dates."""

import netrc
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from email.utils import formatdate, parsedate_to_datetime
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from packaging import tags
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from nightbench.base.errors import IndexUnreachable
from nightbench.base.masking import without_url_credentials
from nightbench.base.retrying import is_passing_http_error, retried
from nightbench.envs.pipconfig import PipConfig

# Four tries at this timeout, and the pauses between, stay under 30 s.
_TIMEOUT_SECONDS = 5
_RETRY_PAUSES = (0.5, 1, 2)


def nightly_date(version: Version | str) -> date | None:
    if found := re.search(r"(?:dev|post|git)(20\d{6})", str(version)):
        with suppress(ValueError):
            return date.fromisoformat(found[1])
    return None


@cache
def _supported_tags(python: str) -> frozenset[tags.Tag]:
    version = tuple(map(int, python.removesuffix("t").split(".")[:2]))
    interpreter = "cp{}{}".format(*version)
    abi = f"{interpreter}t" if python.endswith("t") else interpreter
    return frozenset([*tags.cpython_tags(version, [abi]), *tags.compatible_tags(version, interpreter)])


@dataclass(frozen=True)
class Wheel:
    version: Version
    day: date | None  # the one in its version
    tags: frozenset[tags.Tag]
    url: str
    uploaded: str | None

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
        with suppress(ValueError):
            address = urljoin(url, link["href"])
            _, version, _, wheel_tags = parse_wheel_filename(unquote(urlsplit(address).path.rpartition("/")[2]))
            if "data-yanked" not in link:
                wheels.append(Wheel(version, nightly_date(version), wheel_tags, address, link.get("data-upload-time")))
    return wheels


class _Page(NamedTuple):
    """A page of an index. All fields are empty where there is no such page."""

    text: str = ""
    url: str = ""  # after redirects
    modified: str = ""


class Index:
    """Reads pages with the login, proxy and certificates that pip would use. `url` may hold the login."""

    def __init__(self, url: str, config: PipConfig, retry: bool = True) -> None:
        self._given_url, self._config, self._pauses = url.rstrip("/"), config, _RETRY_PAUSES if retry else ()
        self.url = without_url_credentials(self._given_url)
        self._wheels: dict[str, list[Wheel]] = {}

    def sibling(self, name: str) -> "Index":
        return Index(f"{self._given_url.rpartition('/')[0]}/{name}", self._config, retry=False)

    def folders(self) -> list[str]:
        links = _Links(self._open("GET", f"{self.url}/").text).links
        return [unquote(str(link["href"])).strip("/").rpartition("/")[2] for link in links]

    def wheels(self, package: str) -> list[Wheel]:
        if package not in self._wheels:
            page = self._open("GET", f"{self.url}/{package}/")
            self._wheels[package] = parse_wheels(page.text, page.url)
        return self._wheels[package]

    def built_at(self, wheel: Wheel) -> datetime | None:
        """The date in its version, else when it was uploaded: a `+git<hash>` says nothing of its age."""
        if wheel.day:
            return datetime.combine(wheel.day, datetime.min.time(), UTC)
        with suppress(ValueError):
            if wheel.uploaded:
                return datetime.fromisoformat(wheel.uploaded).astimezone(UTC)
            return parsedate_to_datetime(self._open("HEAD", wheel.url).modified).astimezone(UTC)
        return None

    def _open(self, method: str, url: str) -> _Page:
        if url.startswith("file:"):
            path = Path(unquote(urlsplit(url).path))
            with suppress(OSError):
                text = (path / "index.html").read_text("utf-8", "replace") if method == "GET" else ""
                return _Page(text, url, formatdate(path.stat().st_mtime, usegmt=True))
            return _Page()
        import httpx2  # only a spec with an index pays for the HTTP client

        try:
            return retried(lambda: self._request(method, url), is_passing_http_error, self._pauses)
        except httpx2.HTTPStatusError as error:
            status = error.response.status_code
            problem = f"HTTP {status}: check its credentials" if status in (401, 403) else f"HTTP {status}"
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, ImportError) as error:
            problem = str(error) or type(error).__name__
        advice = "Check the network, or set NIGHTBENCH_TORCH_INDEX to a mirror"
        raise IndexUnreachable(f"the index {self.url} is unreachable ({problem}). {advice}")

    def _request(self, method: str, url: str) -> _Page:
        import httpx2

        given, asked, options, login = urlsplit(self._given_url), urlsplit(url), self._config.options, None
        if asked.netloc == urlsplit(self.url).netloc:  # the login goes to that host alone
            with suppress(OSError, netrc.NetrcParseError):
                user, password = unquote(given.username or ""), unquote(given.password or "")
                login = httpx2.BasicAuth(user, password) if user else httpx2.NetRCAuth()
        if (proxy := options.get("proxy")) and "://" not in proxy:
            proxy = f"http://{proxy}"
        is_trusted = any(host in (asked.hostname, asked.netloc) for host in self._config.values("trusted-host"))
        tls = _tls(options.get("cert"), options.get("client-cert"), is_trusted)
        headers = {"Accept": "text/html", "User-Agent": "nightbench"}
        with httpx2.Client(auth=login, verify=tls, proxy=proxy, timeout=_TIMEOUT_SECONDS) as client:
            response = client.request(method, url, headers=headers, follow_redirects=True)
        # S3, which serves PyTorch's index, answers 403 for what it does not have.
        is_hidden = response.status_code == 403 and (method == "HEAD" or "AccessDenied" in response.text)
        if response.status_code == 404 or is_hidden:
            return _Page()
        response.raise_for_status()
        return _Page(response.text, str(response.url), response.headers.get("Last-Modified", ""))


@cache  # loading the certificates takes longer than a request
def _tls(authorities: str | None, client_certificate: str | None, is_trusted: bool) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=authorities)
    if is_trusted:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if client_certificate:
        context.load_cert_chain(client_certificate)
    return context
