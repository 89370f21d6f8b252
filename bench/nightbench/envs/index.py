"""Lists a package's wheels on a simple index (PEP 503), for what no installer will say: their dates."""

import base64
import http.client
import netrc
import re
import ssl
import time
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from nightbench.envs.pipconfig import PipConfig
from nightbench.errors import IndexUnreachable
from nightbench.masking import without_url_credentials

# Four tries at this timeout, and the pauses between, stay under 30 s.
_TIMEOUT_SECONDS = 5
_RETRY_PAUSES = (0.5, 1, 2)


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
        self._pauses = _RETRY_PAUSES if retry else ()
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
            response = self._open(wheel.url, "HEAD")
            return parsedate_to_datetime(response[2]).astimezone(UTC) if response else None
        return None

    def _page(self, url: str) -> tuple[str, str]:
        response = self._open(url + "index.html" * url.startswith("file:"), "GET")
        return (response[0].decode(errors="replace"), response[1]) if response else ("", url)

    def _open(self, url: str, method: str) -> tuple[bytes, str, str] | None:
        """The body, the final URL and Last-Modified. None where there is no such page."""
        problem = ""
        for pause in (0, *self._pauses):
            time.sleep(pause)
            try:
                with self._opener(url).open(self._request(url, method), timeout=_TIMEOUT_SECONDS) as response:
                    return response.read() if method == "GET" else b"", response.url, response.headers["Last-Modified"]
            except urllib.error.HTTPError as error:
                # S3, which serves PyTorch's index, answers 403 for what it does not have.
                if error.code == 404 or (
                    error.code == 403 and (method == "HEAD" or b"AccessDenied" in error.read(1000))
                ):
                    return None
                problem = f"HTTP {error.code}" + ": check its credentials" * (error.code in (401, 403))
                if error.code < 500 and error.code != 429:
                    break
            except (OSError, ValueError, http.client.HTTPException) as error:
                if url.startswith("file:"):
                    return None
                problem = str(getattr(error, "reason", error))
        raise IndexUnreachable(
            f"the index {self.url} is unreachable ({problem}). "
            "Check the network, or set NIGHTBENCH_TORCH_INDEX to a mirror"
        )

    def _request(self, url: str, method: str) -> urllib.request.Request:
        request = urllib.request.Request(
            url, method=method, headers={"Accept": "text/html", "User-Agent": "nightbench"}
        )
        if urlsplit(url).netloc == urlsplit(self.url).netloc and (login := self._login()):
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
        return request

    def _login(self) -> str | None:
        parts = urlsplit(self._given_url)
        if parts.username:
            return f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        with suppress(OSError, netrc.NetrcParseError):
            if entry := netrc.netrc().authenticators(parts.hostname or ""):
                return f"{entry[0]}:{entry[2]}"
        return None

    def _opener(self, url: str) -> urllib.request.OpenerDirector:
        options, parts = self._config.options, urlsplit(url)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if {parts.hostname, parts.netloc} & set(self._config.values("trusted-host")):
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif parts.scheme == "https":
            context = ssl.create_default_context(cafile=options.get("cert"))
        else:
            context.set_default_verify_paths()
        if "client-cert" in options:
            context.load_cert_chain(options["client-cert"])
        proxies = dict.fromkeys(("http", "https"), options["proxy"]) if "proxy" in options else None
        return urllib.request.build_opener(
            urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=context)
        )
