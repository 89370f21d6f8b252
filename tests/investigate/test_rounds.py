"""Which cases get pairs, and what happens when the time is up. The cases report a cost, so no clock is read."""

import re
from types import SimpleNamespace

import pytest

from nightbench.machine.host import LoadWatch
from nightbench.measure import rounds
from support.quick_sides import bare_python

pytestmark = [pytest.mark.slow, pytest.mark.in_process]
COSTS = """
    import os, sys
    case, side = sys.argv[2], os.environ["SIDE"]
    with open(f"{case}.{side}", "a") as calls:
        calls.write("x")
        call = calls.tell()
    cost = 1 if side == "base" else {head}
    open(sys.argv[1] + "/out.json", "w").write('{"time_ms": %s}' % (cost * (1 + os.urandom(1)[0] / 1e5)))
"""


def compare(project, head, *flags, cases=("a",)):
    keys = {"results": "*.json", "matrix": {"case": list(cases)}, "metrics": {"wall time": {"better": "none"}}}
    suite = project.script_suite("cost", COSTS.replace("{head}", head), ["{out}", "{case}"], **keys)
    sides = [f"--{side}={bare_python(project, side)}" for side in ("base", "head")]
    return project.invoke("compare", *sides, *suite, "--json", *flags)


def test_all_get_a_look_and_then_the_suspects_get_the_pairs_the_worst_first(project, few_pairs, monkeypatch):
    monkeypatch.setattr(rounds, "_PROGRESS_SECONDS", 0)
    result = compare(project, "{'b': 1.05, 'c': 1.1}.get(case, 1)", "--budget=5m", cases="abc").expect(9)
    order = "".join(case["params"]["case"] for case in project.runs()[1]["cases"])
    assert re.fullmatch("abc(cba?)+a*", order), order
    assert [verdict["verdict"] for verdict in result.json["verdicts"]] == ["same", "regressed", "regressed"]
    assert re.search(r"after \d+ s, \d of 3 cases are clear.*; about \d+ s to go", result.output)


@pytest.mark.parametrize(
    ("head", "flags", "code", "verdict", "pairs"),
    [
        ("2", [], 9, "regressed", 3),
        ("1.1", [], 0, "inconclusive", 1),
        ("2", ["--fail-on=none"], 0, "inconclusive", 1),
        ("[1.3, 1, 1][min(call, 3) - 1]", [], 0, "inconclusive", 3),
    ],
    ids=["large", "small", "not asked to fail", "one unlucky pair"],
)
def test_a_case_that_looks_much_worse_is_finished_after_the_budget(project, head, flags, code, verdict, pairs):
    [found] = compare(project, head, "--budget=0", *flags).expect(code).json["verdicts"]
    assert (found["verdict"], len(project.runs()[1]["cases"])) == (verdict, pytest.approx(pairs, abs=pairs > 1))


def test_one_that_stays_undecided_and_much_worse_fails(project, monkeypatch):
    monkeypatch.setattr(rounds, "_MOST_IN_OVERTIME", 3)
    result = compare(project, "[0.9, 9][call % 2]", "--budget=0").expect(9, "undecided, and looks much worse")
    assert [(v["verdict"], v["doubt"]) for v in result.json["verdicts"]] == [("inconclusive", "looks much worse")]
    project.invoke("compare", "--base", result.json["base"], "--head", result.json["head"]).expect(9)


@pytest.mark.parametrize(("seconds_left", "chosen"), [(1000, "cbaed"), (45, "cbe"), (20, "ce"), (1, "")])
def test_a_short_budget_goes_to_as_many_suspects_as_it_can_decide(seconds_left, chosen):
    looks = {"a": (0.03, 1), "b": (0.05, 1), "c": (0.1, 1), "d": (0, 2), "e": (0, 1), "f": (0, 3), "g": (0.2, 30)}
    cases = [
        SimpleNamespace(name=name, suspicion=size, pairs=pairs, seconds=1 if size else 0.5)
        for name, (size, pairs) in looks.items()
    ]
    assert "".join(case.name for case in rounds.next_round(cases, seconds_left, 1.0)) == chosen


@pytest.mark.parametrize(
    ("is_busy", "own", "policy"), [(True, None, "passive"), (True, "active", "active"), (False, None, "")]
)
def test_threads_do_not_spin_on_a_busy_machine_unless_the_user_says_so(project, monkeypatch, is_busy, own, policy):
    monkeypatch.setattr(LoadWatch, "has_seen_others", lambda _: is_busy)
    del project.env["OMP_WAIT_POLICY"]
    project.env |= {"OMP_WAIT_POLICY": own} if own else {}
    compare(project, "print('policy', os.environ.get('OMP_WAIT_POLICY', '')) or 1", "--budget=0").expect(0)
    assert f"policy {policy}\n" in project.log_of(project.runs()[1])
