"""Verdicts on compiling from made-up pairs: which of them count, how few suffice, and the causes."""

import pytest

from nightbench.judge.causes.cases import Witness, explain_case
from nightbench.judge.judging import Judge
from nightbench.judge.pairs import Need
from nightbench.model.evidence import Evidence
from support.histories import as_run, case


def entry(pair, seconds, name="compile time", cold=False, **phases):
    metrics = {"time": ("ms", 1), name: ("s", seconds)}
    metrics = {key: {"unit": unit, "better": "lower", "samples": [value]} for key, (unit, value) in metrics.items()}
    details = {"compile_phases": phases or {"inductor": 1}} | ({"cold": True} if cold else {})
    return case("a", 1, pair=pair, metrics=metrics, details=details)


def judged(base, head):
    runs = [as_run(cases=cases, group="both") for cases in (base, head)]
    [metrics] = Judge(*runs, 0.02).entries(runs[0].cases, runs[1].cases)
    [found] = [each for each in metrics if each.verdict.metric == "compile time"]
    return found, runs


WARM = [entry(0, 1, "compile time (cached)")]


@pytest.mark.parametrize("head", [WARM, [entry(0, 15)]], ids=["both cached", "only the base"])
def test_without_a_cold_pair_the_row_stays_and_asks_for_one(head):
    found, _ = judged(WARM, head)
    assert (found.verdict.verdict, found.verdict.ratio, found.need) == ("inconclusive", None, Need.COLD_PAIR)


@pytest.mark.parametrize(
    ("ratios", "word", "need"),
    [
        ([1.1], "inconclusive", None),
        ([1.7], "inconclusive", Need.COLD_PAIR),
        ([1.7, 0.9, 1.0], "inconclusive", None),
        ([1.7, 2.6, 2.0], "regressed", None),
        ([1.3, 1.25, 1.4, 1.3, 1.22], "regressed", None),
        ([1.3, 1.25, 1.4, 1.3, 1.0, 1.5], "inconclusive", None),
    ],
)
def test_only_cold_pairs_count_and_more_are_made_only_while_they_look_much_worse(ratios, word, need):
    base = [*WARM, *(entry(pair, 10, cold=True) for pair, _ in enumerate(ratios, 1))]
    head = [entry(0, 99), *(entry(pair, 10 * ratio, cold=True) for pair, ratio in enumerate(ratios, 1))]
    found, _ = judged(base, head)
    assert (found.verdict.verdict, found.need, found.verdict.head < 99) == (word, need, True)


def test_the_causes_are_more_graphs_and_then_the_phases():
    base = [entry(pair, 4, cold=True, tracing=1, inductor=1, native=2) for pair in range(3)]
    head = [entry(pair, 8, cold=True, tracing=2, inductor=1.1, native=4.9) for pair in range(3)]
    found, runs = judged(base, head)
    again = {"name": "step", "file": "lib.py", "line": 3, "reason": "size mismatch", "failed_guards": 2}
    compilers = [{"graphs": 1}, {"graphs": 3, "recompiles": [again]}]
    sides = [Witness(run, [Evidence(compiler=facts)], run.cases) for run, facts in zip(runs, compilers, strict=True)]
    causes = explain_case(found.verdict, *sides).causes
    assert [(cause.kind, cause.name) for cause in causes] == [
        ("compile", name) for name in ("recompiles", "native compiler", "tracing")
    ]
    assert "3 graphs are compiled instead of 1: step at lib.py:3" in causes[0].text
