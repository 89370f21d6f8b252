import time
from contextlib import suppress
from email.utils import formatdate

import httpx2
import pytest

from nightbench.base.retrying import retried


@pytest.mark.parametrize(
    ("headers", "waits"),
    [
        ({}, [1, 2]),
        ({"Retry-After": "7"}, [7, 7]),
        ({"Retry-After": formatdate(1e9 + 30, usegmt=True)}, [30, 30]),
        ({"Retry-After": "soon"}, [1, 2]),
        ({"RateLimit": '"api";r=0;t=55'}, [55, 55]),
        ({"RateLimit": '"api";r=10;t=55'}, [1, 2]),
        ({"Retry-After": "86400"}, []),
    ],
)
def test_a_busy_server_is_given_the_time_that_it_asks_for_within_a_limit(monkeypatch, headers, waits):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "time", lambda: 1e9)
    response = httpx2.Response(429, headers=headers, request=httpx2.Request("GET", "http://127.0.0.1"))
    with suppress(httpx2.HTTPStatusError):
        retried(response.raise_for_status, lambda error: True, (1, 2))
    assert slept == waits
