"""Tries a request again after a passing fault, and waits as long as the server asks."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

T = TypeVar("T")
# The Hub counts requests in windows of five minutes. A server that asks for more is given up at once.
LONGEST_WAIT_SECONDS = 300


def retried(
    request: Callable[[], T],
    is_passing: Callable[[BaseException], bool],
    pauses: Sequence[float],
    say: Callable[[str], object] = lambda text: None,
) -> T:
    """Call `request`, and after a passing error again, once for each of the `pauses`. The last error is raised."""
    for pause in pauses:
        try:
            return request()
        except Exception as error:
            if not is_passing(error) or (seconds := max(pause, _wait_asked_by(error))) > LONGEST_WAIT_SECONDS:
                raise
        say(f"the server had a passing error; trying again in {seconds:.3g} s")
        time.sleep(seconds)
    return request()


def is_passing_http_error(error: BaseException) -> bool:
    """A broken connection or a busy server, as httpx2 and huggingface_hub report them."""
    import httpx2

    status = getattr(getattr(error, "response", None), "status_code", 0)
    return isinstance(error, httpx2.TransportError) or status in (408, 429) or status >= 500


def _wait_asked_by(error: Exception) -> float:
    """The seconds that the server asks us to wait, from the response in an error of httpx2 or huggingface_hub."""
    headers: Mapping[str, str] = getattr(getattr(error, "response", None), "headers", {})
    text = headers.get("retry-after", "").strip()
    if text.isdecimal():
        return float(text)
    with suppress(ValueError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    used_up = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(used_up[1]) if used_up else 0.0
