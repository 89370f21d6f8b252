"""The report, in real Chromium and as Markdown."""

import pytest

from support.browser import opened
from support.histories import case, store_run

HOSTILE = "</script><img src=x onerror=\"document.title='run'\">|*a* @b"


@pytest.fixture
def store(project):
    clocks = {"gpus": [{"seconds": [0, 1, 2], "sm_mhz": [1275, 1275, None]}]}
    for night in range(20):
        slow = case("slow", [(12 if night >= 15 else 10) + night % 3 / 100] * 4, telemetry=clocks)
        broken = case(HOSTILE, 1, status="failed" if night == 19 else "ok", log="log.txt")
        name = store_run(project.results, night, [case("steady", 5), slow, broken], torch=f"2.{night}<b>")
    (project.results / name / "log.txt").write_text(f"Traceback {HOSTILE}")


@pytest.mark.slow
def test_the_page_works_offline_and_keeps_names_as_text(project, store):
    project.invoke("report").expect(0, "report.html")
    with opened(project.root / "report.html") as page:
        changes = page.locator("#changes li").all_inner_texts()
        assert [text.split("s/")[0] for text in changes] == ["regressed", "failed"]
        assert all(part in changes[0] for part in ("+20.0%", "Since 2026-01-16", "torch 2.14<b> -> 2.15<b>"))
        assert HOSTILE in changes[1]
        slow, broken = page.locator("article").nth(0), page.locator("article").nth(1)
        slow.scroll_into_view_if_needed()
        slow.locator(".history .point").nth(19).wait_for()
        assert slow.locator(".shapelayer path").count() == 4  # two bands, the shift, and its verdict
        slow.locator(".history .point").nth(15).hover(force=True)
        assert "torch 2.15<b>" in page.locator(".hovertext").text_content()
        for card in (slow, broken):
            card.locator("summary").click()
        slow.locator(".clocks .point").nth(1).wait_for()
        assert slow.locator(".samples .point").count() == 4
        assert broken.locator("pre").inner_text() == f"Traceback {HOSTILE}"
        page.fill("#filter", "STEADY a100")
        assert page.locator("article h3").all_inner_texts() == ["sames/steady: time"]
        assert (page.title(), page.locator("img").count()) == ("nightbench report", 0)
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    with opened(project.root / "report.html", color_scheme="dark", viewport={"width": 360, "height": 700}) as page:
        page.locator("article").first.scroll_into_view_if_needed()
        page.locator(".history .point").first.wait_for()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_markdown_puts_changes_first_and_keeps_names_as_text(project, store):
    project.invoke("report", "--out", "summary.md").expect(0)
    lines = (project.root / "summary.md").read_text().splitlines()
    assert lines[0] == "### nightbench: 1 regressed, 1 failed, 1 same"
    rows = [line for line in lines if line.startswith("| ")]
    assert [row.split()[1] for row in rows] == ["verdict", "regressed", "failed", "same"]
    assert len({row.count("|") for row in rows}) == 1
    assert "<" not in "".join(lines)
    assert r"&#124;\*a\* @&#8203;b" in rows[2]
