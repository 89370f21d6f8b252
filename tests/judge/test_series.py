"""A series is what was measured: its unit, interpreter, accelerator, threads, repository and branch."""

import pytest

from support.histories import case, checked, days_ago, store_nights, store_run, words
from support.judged import judged
from support.project import commit_all

pytestmark = pytest.mark.in_process


@pytest.mark.parametrize(("value", "unit", "code", "ratio"), [(0.12, "s", 9, 3), (40_000, "us", 0, 1)])
def test_units_are_converted(project, value, unit, code, ratio):
    store_nights(project.results, [40] * 8)
    store_run(project.results, 8, [case("a", value, unit=unit)])
    [verdict] = checked(project, code)["verdicts"]
    assert (verdict["unit"], verdict["ratio"]) == (unit, pytest.approx(ratio, rel=0.02))
    assert verdict["base"] == pytest.approx(value / ratio, rel=0.02)


@pytest.mark.parametrize(
    ("old", "value", "word"), [("MB", 40, "inconclusive"), ("", 0.04, "inconclusive"), ("", 40, "same")]
)
def test_a_unit_that_does_not_convert_starts_anew_and_says_why(project, old, value, word):
    for night in range(8):
        store_run(project.results, night, [case("a", 40, unit=old)])
    store_run(project.results, 8, [case("a", value, unit="s")])
    [verdict] = judged(project)["verdicts"]
    assert (verdict["verdict"], "its unit changed from" in verdict["reason"]) == (word, word != "same")


def on_cpu(project, night, value, python="/envs/a/bin/python", version="3.12.1", threads=4, cwd="/w/p"):
    environment = {"name": "python", "python": version, "torch": {"threads": threads}}
    keys = {"request": {"python": python, "cwd": cwd}, "environment": environment}
    store_run(project.results, night, [case("a", value, device="cpu")], gpu=None, **keys)


@pytest.mark.parametrize(
    ("change", "label"),
    [
        ({"python": "/envs/b/bin/python"}, "/envs/b"),
        ({"version": "3.13.0"}, "Python 3.13"),
        ({"threads": 1}, "1 thread"),
    ],
)
def test_another_interpreter_or_thread_count_is_another_series(project, change, label):
    for night in range(6):
        on_cpu(project, night, 10)
    [before] = judged(project)["verdicts"]
    on_cpu(project, 6, 20, **change)
    by_word = {verdict["verdict"]: verdict for verdict in judged(project)["verdicts"]}
    assert by_word["same"]["series"] == before["series"]
    assert f"a series of its own for {label}" in by_word["inconclusive"]["reason"]


@pytest.mark.parametrize(
    "change",
    [
        {"python": ".venv"},
        {"python": "/w/q/.venv/bin/python3", "cwd": "/w/q"},
        {"version": "3.12.2"},
        {"threads": None},
    ],
)
def test_the_same_interpreter_by_another_name_is_the_same_series(project, change):
    for night in range(6):
        on_cpu(project, night, 10, python="/w/p/.venv/bin/python")
    on_cpu(project, 6, 20, **{"python": "/w/p/.venv/bin/python"} | change)
    assert words(judged(project)) == ["regressed"]


def test_a_card_that_only_torch_sees_has_its_own_series(project):
    for night in range(12):
        device, name, value = ("cuda", "AMD Instinct MI300X", 1) if night % 2 else ("cpu", None, 50)
        store_run(
            project.results,
            night,
            [case("a", value, device=device)],
            None,
            environment={"torch": {"device_name": name}},
        )
    assert {(v["verdict"], "MI300X" in v["series"]) for v in judged(project)["verdicts"]} == {
        ("same", True),
        ("same", False),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"repo": "folder", "sha": None, "branch": None}, {"repo": "renamed", "sha": None, "branch": None}),
        ({"repo": "folder", "sha": "1" * 40}, {"repo": "acme/lib", "repo_id": "0" * 40}),
        ({"repo": "acme/old", "repo_id": "0" * 40, "sha": "1" * 40}, {"repo": "other/new", "repo_id": "0" * 40}),
    ],
)
def test_a_renamed_project_keeps_its_history_and_its_acceptances(project, old, new):
    store_nights(project.results, [10] * 6 + [12], source=old)
    checked(project, 0, "--accept")
    store_nights(project.results, [12], 7, source=new)
    assert words(checked(project, 0)) == ["same"]
    store_nights(project.results, [18], 8, source=new)
    assert words(checked(project, 9)) == ["regressed"]


def test_two_projects_in_one_store_stay_apart(project):
    store_nights(project.results, [10] * 6, source={"repo": "acme/one", "sha": "1" * 40})
    store_nights(project.results, [20] * 6, 6, source={"repo": "acme/two", "sha": "2" * 40})
    assert words(judged(project)) == ["same", "same"]


@pytest.mark.parametrize(
    ("old", "new", "said"), [("master", "main", None), ("master", "main", "master"), ("master", "trunk", "trunk")]
)
def test_a_renamed_default_branch_is_one_history(project, old, new, said):
    store_nights(project.results, [10] * 30, branch=old)
    store_nights(project.results, [7] * 6 + [9], 30, branch=new, source={"default_branch": said})
    [verdict] = judged(project)["verdicts"]
    assert (verdict["ratio"], "@" in verdict["series"]) == (pytest.approx(9 / 7, rel=0.02), False)


@pytest.mark.parametrize(
    ("said", "word"), [({}, "same"), ({"on_default_branch": False}, "same"), ({"on_default_branch": True}, "improved")]
)
def test_a_detached_commit_is_on_the_default_branch_only_if_git_says_so(project, said, word):
    store_nights(project.results, [10] * 6)
    store_nights(project.results, [15] * 7, 6, branch=None, source={"sha": "b" * 40} | said)
    store_nights(project.results, [10], 13)
    assert words(judged(project)) == [word]


@pytest.mark.slow
def test_git_is_asked_about_a_detached_run_that_recorded_nothing(project):
    store_nights(project.results, [10] * 2)
    store_nights(project.results, [10] * 5, 2, branch=None, source={"sha": commit_all(project.root)})
    store_nights(project.results, [15], 7)
    assert words(checked(project, 9)) == ["regressed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ahead", "tonight", "blamed"),
    [(10, 15, {"last"}), (5, 10, set()), (15, 10, {"misdated"}), (15, 15, {"last"}), (30, 15, {"last", "misdated"})],
)
def test_a_date_in_the_future_hides_or_repeats_no_regression_and_makes_no_gain(project, ahead, tonight, blamed):
    *_, last = store_nights(project.results, [10] * 8 + [tonight], days_ago(8.1))
    [misdated] = store_nights(project.results, [ahead], days_ago(-200))
    result = project.invoke("check", "--json").expect(9 if blamed else 0, f"the run {misdated} is dated")
    runs = {"last": last, "misdated": misdated}
    assert sorted(incident["since"] for incident in result.json["incidents"]) == sorted(map(runs.get, blamed))
    assert "improved" not in words(result.json)


@pytest.mark.parametrize(("cases", "code"), [([case("a", 1, status="failed")], 9), ([case("b", 1)], 0)])
def test_a_date_in_the_future_hides_no_failure_and_makes_nothing_missing(project, cases, code):
    store_nights(project.results, [10] * 8, days_ago(7.1))
    store_run(project.results, days_ago(-200), cases)
    found = checked(project, code)["incidents"]
    assert [incident["kind"] for incident in found] == (["failed"] if code else [])


def test_a_rise_from_zero_is_an_example_and_no_upper_bound(project):
    def holding(name, size):
        return case(name, 1) | {"metrics": {"peak memory": {"unit": "GB", "better": "lower", "samples": [size]}}}

    for night, (small, large) in enumerate([(0, 20)] * 8 + [(0.5, 70)]):
        store_run(project.results, night, [holding("a", small), holding("b", large)])
    project.invoke("check").expect(9, "2 cases, such as peak memory from 0 MB to 500 MB")


@pytest.mark.parametrize("stray", [-1, 0, 1e308])
@pytest.mark.parametrize(
    ("unit", "better", "ratio"), [("s", "lower", 1.4), ("", "lower", 1.4), ("img/s", "higher", 0.6)]
)
def test_an_old_stray_value_loses_no_ratio(project, stray, unit, better, ratio):
    for night, value in enumerate([0.02] * 5 + [stray] + [0.02] * 3 + [0.02 * ratio]):
        store_run(project.results, night, [case("a", [value] * 2, better, unit=unit)])
    assert judged(project)["verdicts"][0]["ratio"] == pytest.approx(ratio)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "better", "value", "word"),
    [
        ("ms", "lower", 0, "missing"),
        ("ms", "lower", 1e308, "missing"),
        ("op/s", "higher", 0, "regressed"),
        ("breaks", "lower", 0, "improved"),
    ],
)
def test_tonights_zero_is_an_improvement_only_for_a_count(project, unit, better, value, word):
    for night, own in enumerate([3] * 8 + [value]):
        store_run(project.results, night, [case("a", own, better, unit=unit)])
    result = project.invoke("check", "--json", "--fail-on", "none").expect(0)
    assert (words(result.json), "Infinity" in result.stdout) == ([word], False)


@pytest.mark.parametrize("flag", ["busy", "throttled"])
def test_a_series_that_is_always_flagged_gets_a_baseline(project, flag):
    for night, value in enumerate([10] * 8 + [13]):
        store_run(project.results, night, [case("a", value, flags={flag: "as ever"})])
    assert words(judged(project)) == ["regressed"]


@pytest.mark.parametrize(
    ("clock", "flags", "word"), [(700, {}, "inconclusive"), (1190, {"throttled": "cap"}, "regressed")]
)
def test_an_unlocked_card_is_judged_by_its_usual_clock(project, clock, flags, word):
    for night in range(8):
        store_run(project.results, night, [case("a", 10, clock_mhz=1200)])
    store_run(project.results, 8, [case("a", 15, clock_mhz=clock, flags=flags)])
    assert words(judged(project)) == [word]


@pytest.mark.parametrize(
    ("flag", "value", "word"), [("no-cuda-graphs", 30, "regressed"), ("incomplete", 3, "inconclusive")]
)
def test_a_flag_of_the_build_holds_nothing_back_and_a_failed_process_improves_nothing(project, flag, value, word):
    store_nights(project.results, [10] * 8)
    store_run(project.results, 8, [case("a", value, flags={flag: "why"})])
    [verdict] = judged(project)["verdicts"]
    assert (verdict["verdict"], verdict["flags"]) == (word, {flag: "why"})
