"""From a kernel author's real `bench` and `compare` to the page, in real Chromium."""

import json
import re
import shutil
import sys
from types import SimpleNamespace

import pytest

from support.browser import follow, has_all, load, on_both, texts, written
from support.in_process import InProcess
from support.project import commit_all
from support.quick_sides import import_torch_once

pytestmark = [pytest.mark.slow, pytest.mark.in_process, pytest.mark.xdist_group("browser")]
KERNEL = """
import torch

def mine(a):
    return a @ a

def setup(params, device):
    a = torch.randn(256, 256)
    a @ a
    return lambda: a @ a if params["impl"] == "eager" else mine(a)
"""
IN_FLOAT64 = KERNEL.replace("return a @ a", "return [a.double() @ a.double() for _ in range(3)][0].float()")


@pytest.fixture(scope="module")
def loop(tmp_path_factory, simulator):
    """A run, an edit, a comparison, and another run."""
    project = InProcess(tmp_path_factory.mktemp("loop"), simulator)
    project.env["OMP_NUM_THREADS"] = "1"
    keys = {"baseline": {"impl": "eager"}, "matrix": {"impl": ["eager", "mine"]}}
    suite = [*project.function_suite(KERNEL, 0.2, **keys)[:2], "--python", sys.executable]
    commit_all(project.root)
    project.invoke("bench", *suite).expect(0)
    project.write("suites/own.py", IN_FLOAT64)
    with pytest.MonkeyPatch.context() as patches:
        import_torch_once(patches)
        compared = project.invoke("compare", "--base=git:HEAD", *suite, "--only=*mine", "--budget=0").expect(9)
    edited = project.invoke("bench", *suite, "--only=*mine").expect(0)
    yield SimpleNamespace(results=project.results, report=written(project), compared=compared, edited=edited)
    project.end_processes()


@on_both
def test_the_first_screen_has_the_terminals_finding_and_its_cause(page, loop):
    said = re.search(
        r"The worst is (\S+), .*?: (.+?) from (.+) to (.+) \((.+)\)",
        " ".join(loop.compared.stdout.split("\nown/")[0].split()),
    )
    title, metric, base, head, change = said.groups()
    assert has_all(load(page, loop.report).inner_text("h1").lower(), f"{title}, {change}", "slower: ", "more memory: ")
    card = page.locator("#findings li")
    assert has_all(card.inner_text(), "git:HEAD → the working tree", f"{metric} {base} → {head}", "Cause: aten::")
    assert card.bounding_box()["y"] + card.bounding_box()["height"] < page.viewport_size["height"]


def test_each_rows_figures_agree_and_each_pair_is_one_dot(page, loop):
    follow(load(page, loop.report), "git:HEAD")
    assert has_all(page.inner_text("#causes"), "(float64 [256,256]", "peak memory", "at the peak")
    rows = page.locator("#compared > tbody > tr", has=page.locator(".interval")).all()
    assert len(rows) >= 3
    for row in rows:
        change, levels = row.locator("> td:nth-child(2) > *").all_inner_texts()
        base, head = (float(text.split()[0]) for text in levels.split(" → "))
        ratio = 1 + float(change.partition("%")[0].replace(",", "")) / 100
        assert head / base == pytest.approx(ratio, rel=0.002, abs=0.001)
        assert row.locator("summary").inner_text().startswith(f"{row.locator('.dot').count()} pair")
        assert "0%" in row.locator(".interval text").all_text_contents()
    assert "(slower)" in page.locator("#compared > tbody > tr", has_text="speedup, higher is better").inner_text()


def test_the_sweep_shows_the_edited_kernel_as_the_terminal_does(page, loop):
    follow(load(page, loop.report), "2 cases over impl")
    eager, mine = texts(page, "#values td:nth-child(2)")
    assert mine.partition("x")[0] in loop.edited.stdout
    assert "older" in eager and "(dirty)" in page.inner_text(".eyebrow")


def cut_short(loop, project, **keys):
    """The same runs, as if the comparison had ended after two pairs on a busy machine."""
    shutil.copytree(loop.results, project.results)
    for path in project.results.glob("*/run.json"):
        if (run := json.loads(path.read_text())).get("purpose"):
            cases = [case | {"flags": {"busy": "others used both cores"}} for case in run["cases"] if case["pair"] < 2]
            path.write_text(json.dumps(run | {"cases": cases, "verdicts": []} | keys))
    return written(project)


def test_a_large_slowdown_that_is_undecided_does_not_look_like_noise(page, loop, project):
    assert load(page, cut_short(loop, project)).inner_text("h1").startswith("Undecided, and looks much worse: own/")
    assert has_all(
        page.inner_text("#findings .is-bad"), "others used both cores", "compare --resume", "would settle it"
    )
    follow(page, "git:HEAD")
    assert "(float64 [256,256]" in page.inner_text("#causes")
    row = page.locator("#compared > tbody > tr", has_text="impl=mine: time,")
    assert row.locator(".badge.bad").inner_text() == "inconclusive: looks much worse"
    assert "no interval from 2 pairs" in row.inner_text()


def test_an_interrupted_comparison_says_so(page, loop, project):
    load(page, cut_short(loop, project, status="interrupted", error="stopped by SIGINT"))
    assert has_all(page.inner_text("#findings"), "interrupted", "stopped by SIGINT", "compare --resume")
