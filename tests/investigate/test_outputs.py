"""Comparisons of what real torch code computes, holds and compiles, with their causes."""

import sys

import pytest

from support.browser import follow, has_all, open_case, report_in_browser, texts
from support.project import commit_all

pytestmark = [pytest.mark.in_process, pytest.mark.slow, pytest.mark.usefixtures("probe_in_process", "one_import")]

BENCHMARK = """
    import torch, lib
    def setup(params, device):
        torch.set_num_threads(1)
        return getattr(lib, params["kind"])()
"""
LIBRARY = """\
import os, time, torch
from torch.nn import functional
IS_HEAD = {is_head}

def mask():
    layer, x = torch.nn.Linear(16, 48), torch.randn(2, 4, 32, 16)
    def step():
        time.sleep(0.001 if IS_HEAD else 0.004)
        normal = (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt()
        q, k, v = layer(normal if IS_HEAD else functional.layer_norm(x, [16])).chunk(3, -1)
        loss = functional.scaled_dot_product_attention(q, k, v, is_causal=not IS_HEAD).square().mean()
        loss.backward()
        return loss.item()
    return step

def cancels():
    x = functional.layer_norm(torch.randn(512, 512), [512])
    return lambda: (x * 2, (x.t().contiguous() if IS_HEAD else x).sum())

def dropout():
    x = torch.rand(64, 64)
    return lambda: (x * (torch.rand(64, 64) > 0.1) / 0.9 if IS_HEAD else functional.dropout(x, 0.1)).square().mean()

def unseeded():
    x = torch.ones(9) + os.urandom(1)[0] / 1e4 + os.urandom(1)[0] / 1e6
    return lambda: x * 2

def leak():
    weight, losses = torch.rand(500, 500, requires_grad=True), []
    def step():
        time.sleep(0.002)
        loss = (weight * 2).sin().sum()
        losses.append(loss if IS_HEAD else loss.item())
    return step

def total():
    weight, sums = torch.rand(50, 50, requires_grad=True), [0]
    def step():
        loss = sum(weight.cos() * n for n in range(30)).sum()
        loss.backward()
        sums[0] += loss if IS_HEAD else loss.item()
    return step

def trains(clears=True, steps=True):
    weight = torch.rand(50, requires_grad=True)
    def step():
        weight.grad = None if clears else weight.grad
        (loss := weight.square().sum()).backward()
        if steps:
            weight.data.sub_(weight.grad, alpha=0.1)
        return loss
    return step

never_clears, never_steps = lambda: trains(clears=not IS_HEAD), lambda: trains(steps=not IS_HEAD)

def reuses():
    buffer = torch.zeros(4)
    return lambda: (buffer.fill_(n or IS_HEAD) for n in range(3))

def larger():
    x = torch.rand(1_000_000)
    def run():
        kept = x * 2
        wide = x.repeat(6 if IS_HEAD else 4)
        return kept[0] + wide[0]
    return run
"""


def change(project, kinds, library=LIBRARY, **keys):
    flags = project.function_suite(BENCHMARK, 0.05, matrix={"kind": kinds}, **keys)
    project.write("lib.py", library.format(is_head=False))
    commit_all(project.root)
    project.write("lib.py", library.format(is_head=True))
    return ["--python", sys.executable, "--base=git:HEAD", *flags]


def by_series(result):
    return {(v["case"].removeprefix("kind="), v["metric"]): v for v in result.json["verdicts"]}


def line_of(text):
    return f"lib.py:{next(number for number, line in enumerate(LIBRARY.splitlines(), 1) if text in line)}"


def test_a_dropped_mask_is_changed_and_no_gain_and_rounding_or_chance_is_not_blamed(project):
    flags = change(project, ["mask", "cancels", "dropout", "unseeded"])
    result = project.invoke("compare", *flags, "--metric=output").expect(9, "kind=mask (output): changed")
    found = {kind: verdict for (kind, _), verdict in by_series(result).items()}
    assert [verdict["verdict"] for verdict in found.values()] == ["changed", "same", "same", "same"]
    assert ("rounding" in found["cancels"]["reason"], "random numbers" in found["dropout"]["reason"]) == (True, True)
    sides = [f"--{side}={result.json[side]}" for side in ("base", "head")]
    worst = project.invoke("explain", *sides, "--metric=output", "--json").expect(0).json["cases"][0]
    assert worst["causes"][0] == found["mask"]["cause"]
    kind, text = worst["causes"][0]["kind"], worst["causes"][0]["text"]
    assert (kind, line_of("is_causal") in text, "is_causal is False instead of True" in text) == ("output", True, True)
    assert not project.leftovers()


def test_what_a_step_leaves_out_and_what_an_iterator_overwrites(project):
    flags = change(project, ["never_clears", "never_steps", "reuses"])
    found = project.invoke("compare", *flags, "--metric=output").expect(9).json["verdicts"]
    assert [verdict["verdict"] for verdict in found] == ["changed"] * 3
    assert "of the third call" in found[0]["reason"]
    assert found[1]["cause"]["text"] == f"the head lacks the base's aten::sub_ at {line_of('sub_(')}"


def test_a_changed_case_is_never_improved_even_where_only_its_time_is_asked_for(project, few_pairs):
    result = project.invoke("compare", *change(project, ["mask"]), "--metric=time", "--budget=1m").expect(0)
    [verdict] = result.json["verdicts"]
    assert (verdict["verdict"], verdict["doubt"], verdict["ratio"] < 0.8) == ("inconclusive", "other output", True)


def test_a_leak_and_a_larger_tensor_are_settled_in_three_pairs_with_their_lines(project):
    flags = change(project, ["leak", "larger", "total"])
    result = project.invoke("explain", *flags, "--metric=peak memory", "--budget=1m", "--fail-on=regressed").expect(9)
    leak, total, larger = result.json["cases"]
    assert total["causes"][0]["name"] == line_of("sums[0] +=")
    assert (leak["metric"], leak["head"], larger["ratio"]) == (
        "memory growth",
        pytest.approx(1, rel=0.05),
        pytest.approx(1.4, rel=0.01),
    )
    assert [cause["name"] for cause in leak["causes"][:2]] == [line_of("losses.append"), line_of(".sin()")]
    assert [(cause["kind"], cause["name"]) for cause in larger["causes"]] == [("memory", line_of("x.repeat"))]
    assert "24 MB instead of 16 MB" in larger["causes"][0]["text"]
    assert [len(run["cases"]) for run in project.runs()] == [9, 9]


def test_a_night_that_changed_an_output_is_seen_bisected_explained_and_told(project, github):
    flags = ["--python", sys.executable, *project.function_suite(BENCHMARK, 0.05, params={"kind": "scaled"})]

    def commit(factor, comment=""):
        project.write(
            "lib.py", f"import torch  # {comment}\ndef scaled():\n    return lambda: torch.ones(4) * {factor}"
        )
        return commit_all(project.root)

    commit(2)
    good = [project.invoke("bench", *flags).expect(0).json["id"] for _ in range(2)][-1]
    _, guilty, _ = commit(2, "harmless"), commit(3), commit(3, "harmless")
    bad = project.invoke("bench", *flags).expect(0).json["id"]
    project.invoke("check", "--metric=output").expect(9, "the output differs by 50%")
    project.invoke("explain", f"--base={good}", f"--head={bad}", "--metric=output").expect(0, "aten::mul at lib.py:3")
    triage = project.invoke("triage", "--where=metric=output", "--budget=5m", "--notify=github", "--json").expect(9)
    [incident], [issue] = triage.json["incidents"], github.ours()
    assert (incident["status"], incident["bisect"]["first_bad"]["commit"]) == ("explained", guilty)
    assert (guilty[:10] in issue["title"], "aten::mul" in issue["body"]) == (True, True)
    assert max(len(run["cases"]) for run in project.runs() if run.get("purpose") == "bisect") == 3
    with report_in_browser(project) as page:
        assert has_all(page.inner_text("#incidents"), "Changed: own", "differs by 50%", guilty[:10], "aten::mul at lib")
        open_case(page, project.root / "report.html", "own")
        assert texts(page, "#history .shift")[0].startswith("output changed on")


COMPILED = """\
import time, torch
from torch._dynamo import symbolic_convert, utils

def traced():
    usual = symbolic_convert.InstructionTranslator.run
    symbolic_convert.InstructionTranslator.run = lambda self: time.sleep(2 * {is_head}) or usual(self)
    x, compiled = torch.rand(8), torch.compile(lambda x: x.sin() + 1, backend="eager")
    compiled(x)  # in the set-up, which counts too
    return lambda: compiled(x)

def changes_its_graph():
    x, compiled = torch.rand(8, 8), torch.compile(lambda x: x @ x @ x if {is_head} else x @ x)
    return lambda: compiled(x).shape
"""


def test_slower_tracing_fails_a_comparison_in_a_few_pairs(project):
    found = by_series(project.invoke("compare", *change(project, ["traced"], COMPILED)).expect(9))
    verdict = found["traced", "compile time"]
    assert (verdict["verdict"], verdict["cause"]["kind"], verdict["cause"]["name"]) == (
        "regressed",
        "compile",
        "tracing",
    )
    with report_in_browser(project) as page:
        row = follow(page, "git:HEAD").locator("#causes .phases tr", has_text="tracing, by dynamo").first
        base, head = (float(text.split()[0]) for text in row.locator("td + td").all_inner_texts())
        assert head > base + 1


@pytest.mark.thorough
def test_a_base_from_the_cache_is_compiled_cold_after_all(project, shared_headers):
    flags = change(project, ["changes_its_graph"], COMPILED)
    project.write("lib.py", COMPILED.format(is_head=False))
    project.invoke("bench", *(flag for flag in flags if "--base" not in flag)).expect(0)
    project.write("lib.py", COMPILED.format(is_head=True))
    found = by_series(project.invoke("compare", *flags, "--fail-on=none").expect(0, "with empty caches"))
    assert found["changes_its_graph", "compile time"]["ratio"]
    assert found["changes_its_graph", "peak memory"]["ratio"] == 1
    for run in project.runs()[1:]:
        assert ["cold" in case["details"] for case in run["cases"]][:2] == [False, True]
