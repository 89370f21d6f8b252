"""`check`, on stores of made-up runs."""

import shutil

import pytest

from support.histories import case, store_nights, store_run

pytestmark = pytest.mark.in_process


def check(project, code, *flags):
    return project.invoke("check", "--json", *flags).expect(code).json["verdicts"]


def words(verdicts):
    return [verdict["verdict"] for verdict in verdicts]


@pytest.mark.slow
def test_a_shift_is_dated_stays_until_accepted_and_a_second_one_alerts_again(project):
    store_nights(project.results, [100] * 20)
    assert words(check(project, 0)) == ["same"]
    [first] = store_nights(project.results, [110], 20)
    for night in (21, 30):
        [verdict] = check(project, 9)
        assert (verdict["since"], verdict["ratio"]) == (first, pytest.approx(1.1, abs=0.02))
        assert verdict["interval"][0] < verdict["ratio"] < verdict["interval"][1]
        assert verdict["packages"] == {"torch": ["2.15.0.dev20260120", "2.15.0.dev20260121"]}
        store_nights(project.results, [110] * 5, night)
    project.invoke("check", "--accept", "--plan").expect(0, "s/a")
    project.invoke("check", "--accept").expect(0, "Accepted: 1")
    assert words(check(project, 0)) == ["same"]
    [second] = store_nights(project.results, [121], 40)
    assert check(project, 9)[0]["since"] == second


def test_one_acceptance_covers_steps_that_came_close_together(project):
    store_nights(project.results, [100] * 12 + [104, 114] + [122] * 9)
    check(project, 0, "--accept")
    assert words(check(project, 0)) == ["same"]


def test_series_of_one_name_are_told_apart_by_their_parameters(project):
    for night, size in enumerate((1, 2)):
        store_run(
            project.results, night, [case("a", 1, params={"size": size, "n": 0})], request={"assignments": [size]}
        )
    project.invoke("check").expect(0, "s/a (size=1)", "s/a (size=2)")


def test_the_runs_of_a_comparison_are_said_to_be_left_out(project):
    store_run(project.results, 0, [case("a", 1)], purpose="compare")
    project.invoke("check").expect(2, "those of `compare` and `bisect` stay out")
    store_nights(project.results, [1, 1], 1)
    project.invoke("report").expect(0, "It shows 2 of 3 runs")


def test_a_record_that_only_pythons_json_takes_is_judged_too(project):
    store_nights(project.results, [100] * 20)
    newest = store_run(project.results, 20, [case("a", 150, details={"file": "caf\udce9"})])
    assert check(project, 9)[0]["since"] == newest


@pytest.mark.slow
def test_a_shift_that_was_mended_or_a_drift_that_was_accepted_is_quiet(project):
    store_nights(project.results, [100] * 20 + [115] * 6 + [100] * 6)
    assert words(check(project, 0)) == ["same"]
    store_nights(project.results, [100 * 1.005**night for night in range(30)], 32)
    assert "drift" in check(project, 9)[0]["reason"]
    check(project, 0, "--accept")
    assert words(check(project, 0)) == ["same"]


@pytest.mark.slow
def test_gpus_branches_and_flagged_runs_keep_out_of_each_others_baselines(project):
    store_nights(project.results, [100] * 10)
    store_nights(project.results, [300] * 12, gpu="T4")
    store_nights(project.results, [130] * 6, 10, branch="feature")
    for night in range(16, 22):
        store_run(project.results, night, [case("a", 130)], dirty=True)
        store_run(project.results, night + 0.5, [case("a", 130, flags={"throttled": "power cap"})])
    [flagged] = check(project, 0, "--where", "gpu=A100*", "--where", "branch=main", "--fail-on", "none")[:1]
    assert (flagged["verdict"], "flagged (throttled)" in flagged["reason"]) == ("inconclusive", True)
    store_nights(project.results, [130], 30)
    assert sorted((v["verdict"], "T4" in v["series"]) for v in check(project, 9)) == [
        ("regressed", False),
        ("same", True),
    ]
    assert words(check(project, 0, "--where", "gpu=T4*")) == ["same"]
    assert words(check(project, 9, "--where", "branch=feature")) == ["regressed"]
    project.invoke("check", "--where", "gpus=T4").expect(2, "Did you mean 'gpu'?")
    project.invoke("check", "--where", "gpu=H100").expect(2, "no series matches")


@pytest.mark.slow
def test_a_case_that_newly_fails_or_has_vanished_is_news_until_accepted(project):
    for night in range(8):
        store_run(project.results, night, [case(name, 10) for name in "abcd"] + [case("rate", 10, "higher")])
    changed = [case("a", 0, status="oom"), case("c", 0, status="skipped"), case("d", 20, workload_version=2)]
    store_run(project.results, 8, [*changed, case("rate", 12, "higher")])
    verdicts = {verdict["case"]: verdict["verdict"] for verdict in check(project, 9)}
    assert verdicts == {"a": "failed", "b": "missing", "c": "missing", "d": "inconclusive", "rate": "improved"}
    check(project, 0, "--accept")
    check(project, 0)
    shutil.rmtree(project.results / "accepted")
    store_run(project.results, 9, [*changed, case("rate", 12, "higher")])
    project.write("benchmark-results/cut/run.json", "{")
    project.invoke("check").expect(9, "1 failed, 2 missing", "cut/run.json is damaged")


def test_a_csv_is_judged_in_the_order_of_its_runs(project):
    rows = [f"a;{run};{'9,0' if run > 9 else '10,0'};Higher\n" for run in range(13)]
    path = project.write("h.csv", "Series;Run;Value;Better\n" + "".join(reversed(rows)))
    [verdict] = check(project, 9, "--csv", path, "--last", "3")
    assert (verdict["case"], verdict["since"], verdict["ratio"]) == ("a", "10", pytest.approx(0.9))
    for text, message in (
        ("a,1,2,up", "line 2: 'better' cannot be"),
        ("a,1,2,lower\na,1,3,lower", "line 3: a has the run 1 twice"),
    ):
        project.invoke("check", "--csv", project.write("h.csv", f"series,run,value,better\n{text}")).expect(2, message)


def test_a_csv_without_dates_tells_of_a_value_that_is_no_number(project):
    rows = "".join(f"a,{run},{10 if run < 8 else 'OOM'},lower\n" for run in range(10))
    [verdict] = check(project, 9, "--csv", project.write("h.csv", f"series,run,value,better\n{rows}"))
    assert (verdict["verdict"], verdict["since"]) == ("failed", "8")


def test_a_csv_whose_unit_changes_is_converted_or_refused(project):
    def table(unit, last):
        rows = [f"a,{run},250,lower,{unit if run else 'ms'}\n" for run in range(9)]
        return project.write("h.csv", "".join(["series,run,value,better,unit\n", *rows, f"a,9,{last}\n"]))

    [verdict] = check(project, 9, "--csv", table("ms", "0.5,lower,s"))
    assert (verdict["base"], verdict["head"], verdict["unit"]) == (0.25, 0.5, "s")
    assert check(project, 0, "--csv", table("", "250,lower,"))[0]["unit"] == "ms"
    project.invoke("check", "--csv", table("ms", "9,lower,MB")).expect(2, "line 2: the unit 'ms' does not convert")
    project.invoke("check", "--csv", table("", "0.5,lower,s")).expect(2, "line 3: the unit '' does not convert")


def test_every_series_of_a_dated_csv_is_judged_wherever_it_ends(project):
    rows = [
        f"{name},2025-03-{day:02},{5 + (day == end)},lower\n"
        for name, end in (("a", 8), ("b", 28))
        for day in range(1, end + 1)
    ]
    path = project.write("h.csv", "series,run,value,better\n" + "".join(rows))
    assert words(check(project, 9, "--csv", path)) == ["regressed", "regressed"]


@pytest.mark.slow
@pytest.mark.xdist_group("s3")
def test_history_and_acceptance_live_in_a_bucket(project, bucket):
    store_nights(project.results, [100] * 8 + [120])
    for path in project.results.glob("*/run.json"):
        bucket.server.client.put_object(
            Bucket=bucket.name, Key=f"h/{path.parent.name}/run.json", Body=path.read_bytes()
        )
    project.env["NIGHTBENCH_RESULTS"] = f"{bucket.url}/h"
    check(project, 9)
    check(project, 0, "--accept")
    shutil.rmtree(project.cache)
    assert words(check(project, 0)) == ["same"]
