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
    """One more try after each of the `pauses`. The last error is raised as it is."""
    import tenacity

    def pause(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        return max([_wait_asked_by(error), *pauses[state.attempt_number - 1 : state.attempt_number]])

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: is_passing(e) and _wait_asked_by(e) <= LONGEST_WAIT_SECONDS),
        stop=tenacity.stop_after_attempt(len(pauses) + 1),
        wait=pause,
        before_sleep=lambda state: _announce(state.upcoming_sleep, say),
        reraise=True,
    )(request)


def _announce(seconds: float, say: Callable[[str], object]) -> None:
    say(f"the server had a passing error; trying again in {seconds:.3g} s")


def _wait_asked_by(error: BaseException | None) -> float:
    """Reads the response that an error of httpx2 or huggingface_hub carries."""
    headers: Mapping[str, str] = getattr(getattr(error, "response", None), "headers", {})
    text = headers.get("retry-after", "").strip()
    if text.isdecimal():
        return float(text)
    with suppress(ValueError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    used_up = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(used_up[1]) if used_up else 0.0
