"""Real Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

import pytest

from support.needs import missing

DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}
on_both = pytest.mark.parametrize("page", [DESKTOP, PHONE], ids=["desktop", "phone"], indirect=True)
on_a_phone = pytest.mark.parametrize("page", [PHONE], ids=["phone"], indirect=True)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    found = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found or missing("chromium"))
        yield browser
        browser.close()


@contextmanager
def new_page(browser, device):
    """A script error or any request to the network fails the test."""
    context, problems = browser.new_context(offline=True, **device), []
    page = context.new_page()
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
    try:
        yield page
    finally:
        context.close()
        assert not problems, problems


def load(page, path, address=""):
    """As a link from elsewhere would: also where only the address differs from the open page's."""
    page.goto("about:blank")
    page.goto(path.as_uri() + address)
    return page


def address_of(page):
    """From the page itself: `page.url` is Playwright's copy, which learns of a change a moment later."""
    return page.evaluate("location.hash")


def written(project, *flags):
    project.invoke("report", *flags).expect(0, "report.html")
    return project.root / "report.html"


@contextmanager
def report_in_browser(project):
    """For a test that has made real runs for another purpose."""
    with chromium() as browser, new_page(browser, DESKTOP) as page:
        yield load(page, written(project))


def follow(page, name):
    page.get_by_role("link", name=name).first.click()
    return page


def open_case(page, report, title):
    load(page, report).locator("#cases th").get_by_role("link", name=title, exact=True).click()
    page.locator("#history .line").first.wait_for(state="attached")


def texts(page, selector):
    page.locator(selector).first.wait_for(state="attached")
    return page.locator(selector).all_text_contents()


def has_all(text, *parts):
    return all(part in text for part in parts)


def middle(page, selector):
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def follow_keys(page, selector, *keys):
    page.focus(selector)
    for key in keys:
        page.keyboard.press(key)


def swipe(page, start, end, steps=8):
    """A finger's real path through the browser, which decides whether it scrolls."""
    session = page.context.new_cdp_session(page)
    for step in range(steps + 1):
        x, y = (a + (b - a) * step / steps for a, b in zip(start, end, strict=True))
        touch = {"type": "touchMove" if step else "touchStart", "touchPoints": [{"x": x, "y": y}]}
        session.send("Input.dispatchTouchEvent", touch)
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    session.detach()
