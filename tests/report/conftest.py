import pytest

from support.browser import DESKTOP, chromium, new_page


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser, request):
    with new_page(browser, getattr(request, "param", DESKTOP)) as opened:
        yield opened
