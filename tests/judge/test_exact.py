"""The nights of a metric that has no noise, as those of the `kernels` workload."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightbench.stats.exact import judge_exact_history
from support.histories import case, checked, store_run

pytestmark = pytest.mark.in_process


def store(project, values, start=0, **keys):
    """Each night on another CPU, as a pool of free runners has them."""
    for night, value in enumerate(values, start):
        spills = {"spills": {"unit": "B", "better": "lower", "samples": [value], "basis": "exact"}}
        entry = case("gemm", 0, workload="kernels", device="sm_90", metrics=spills)
        store_run(project.results, night, [entry], gpu="", machine={"cpu": f"CPU {night % 3}"}, **keys)


def verdict(project, code):
    [found] = checked(project, code)["verdicts"]
    return found["verdict"], found["base"], found["head"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([4096, 6144], ("regressed", 4096, 6144)),
        ([4096, 6144, 6144, 6144], ("regressed", 4096, 6144)),
        ([4096, 6144, 5000], ("regressed", 4096, 5000)),
        ([4096, 6144, 4096], ("improved", 6144, 4096)),
        ([4000, 4000, 4000, 0, 8], ("regressed", 0, 8)),
        ([1000, 1015, 1030], ("regressed", 1000, 1030)),
        ([1000, 1015], ("same", 1000, 1015)),
        ([0, 0], ("same", 0, 0)),
        ([7], ("inconclusive", None, 7)),
    ],
)
def test_one_earlier_run_is_enough_and_a_step_lasts(project, values, expected):
    store(project, values)
    assert verdict(project, 9 if expected[0] == "regressed" else 0) == expected


def test_an_accepted_level_is_the_new_one(project):
    store(project, [0, 16, 16])
    [incident] = checked(project, 9)["incidents"]
    project.invoke("check", f"--accept={incident['id']}").expect(0)
    assert verdict(project, 0) == ("same", 16, 16)
    store(project, [16, 24], start=3)
    assert verdict(project, 9) == ("regressed", 16, 24)


@given(st.lists(st.sampled_from([0, 8, 100, 101, 150]), min_size=2, max_size=12))
def test_a_regression_stands_exactly_while_some_earlier_run_was_better(values):
    found = judge_exact_history(values, 1, 0.02, True, 0)
    assert (found.finding.verdict == "regressed") == (values[-1] > 1.02 * min(values))
