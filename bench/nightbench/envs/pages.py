"""Reads a page of a package index, with the login, proxy and certificates that pip would use."""

import netrc
import ssl
from contextlib import suppress
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx2

from nightbench.base.errors import IndexUnreachable
from nightbench.base.masking import without_url_credentials
from nightbench.base.retrying import retried
from nightbench.envs.pipconfig import PipConfig

# Four tries at this timeout, and the pauses between, stay under 30 s.
_TIMEOUT_SECONDS = 5
_RETRY_PAUSES = (0.5, 1, 2)
_HEADERS = {"Accept": "text/html", "User-Agent": "nightbench"}


@dataclass(frozen=True)
class Page:
    text: str
    url: str  # after redirects
    modified: str


def open_page(method: str, url: str, index_url: str, config: PipConfig, retry: bool) -> Page | None:
    """None where there is no such page. `index_url` may hold the login, which goes to that host alone."""
    if url.startswith("file:"):
        return _from_disk(method, url)
    plain = without_url_credentials(index_url)
    try:
        login = _login(index_url) if urlsplit(url).netloc == urlsplit(plain).netloc else None
        with httpx2.Client(
            auth=login,
            verify=_certificates(url, config),
            proxy=_proxy(config),
            headers=_HEADERS,
            timeout=_TIMEOUT_SECONDS,
            follow_redirects=True,
        ) as client:
            return retried(lambda: _ask(client, method, url), _is_passing, _RETRY_PAUSES if retry else ())
    except httpx2.HTTPStatusError as error:
        status = error.response.status_code
        problem = f"HTTP {status}" + ": check its credentials" * (status in (401, 403))
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, ImportError) as error:
        problem = str(error) or type(error).__name__
    raise IndexUnreachable(
        f"the index {plain} is unreachable ({problem}). Check the network, or set NIGHTBENCH_TORCH_INDEX to a mirror"
    )


def _ask(client: httpx2.Client, method: str, url: str) -> Page | None:
    response = client.request(method, url)
    # S3, which serves PyTorch's index, answers 403 for what it does not have.
    is_hidden = response.status_code == 403 and (method == "HEAD" or "AccessDenied" in response.text)
    if response.status_code == 404 or is_hidden:
        return None
    response.raise_for_status()
    return Page(response.text, str(response.url), response.headers.get("Last-Modified", ""))


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, httpx2.HTTPStatusError):
        return error.response.status_code == 429 or error.response.is_server_error
    return isinstance(error, httpx2.TransportError)


def _from_disk(method: str, url: str) -> Page | None:
    path = Path(unquote(urlsplit(url).path))
    with suppress(OSError):
        text = path.read_text("utf-8", "replace") if method == "GET" else ""
        return Page(text, url, formatdate(path.stat().st_mtime, usegmt=True))
    return None


def _login(index_url: str) -> httpx2.Auth | None:
    parts = urlsplit(index_url)
    if parts.username:
        return httpx2.BasicAuth(unquote(parts.username), unquote(parts.password or ""))
    with suppress(OSError, netrc.NetrcParseError):
        return httpx2.NetRCAuth()
    return None


def _proxy(config: PipConfig) -> str | None:
    proxy = config.options.get("proxy")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _certificates(url: str, config: PipConfig) -> ssl.SSLContext:
    parts = urlsplit(url)
    if {parts.hostname, parts.netloc} & set(config.values("trusted-host")):
        context = httpx2.create_ssl_context(verify=False)
    else:
        context = ssl.create_default_context(cafile=config.options.get("cert"))
    if "client-cert" in config.options:
        context.load_cert_chain(config.options["client-cert"])
    return context
