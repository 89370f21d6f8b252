"""Real Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

from support.needs import missing


@contextmanager
def opened(path, **options):
    """Yields the page. A script error or any request to the network fails the test."""
    from playwright.sync_api import sync_playwright

    found = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found or missing("chromium"))
        page, problems = browser.new_page(**options), []
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
        page.goto(path.as_uri())
        yield page
        browser.close()
    assert not problems, problems
