"""Failures, environments that do not build, overdue series and muted ones."""

import pytest

from support.histories import case, checked, days_ago, store_nights, store_run, words

pytestmark = [pytest.mark.in_process, pytest.mark.slow]
ASKED = {"request": {"suites": ["s"], "cwd": "/w"}}


def test_a_failure_keeps_its_first_night_until_it_is_accepted_and_a_new_one_alerts_again(project):
    store_nights(project.results, [10] * 6)
    first, *_ = [store_run(project.results, night, [case("a", 0, status="failed")]) for night in (6, 7, 8)]
    [verdict] = checked(project, 9)["verdicts"]
    assert (verdict["verdict"], verdict["since"]) == ("failed", first)
    checked(project, 0, "--accept")
    store_run(project.results, 9, [case("a", 0, status="oom")])
    assert checked(project, 0)["verdicts"][0]["reason"].startswith("accepted: oom")
    store_nights(project.results, [10], 10)
    again = store_run(project.results, 11, [case("a", 0, status="failed")])
    assert checked(project, 9)["verdicts"][0]["since"] == again


def test_a_night_that_does_not_build_is_one_incident_in_its_series_and_mends_nothing(project):
    def built(night, slow):
        cases = [
            case("gpu", slow, device="cuda"),
            case("cpu", 5, device="cpu"),
            case("part", 5, device="cpu", part_of=1),
        ]
        keys = {"machine": {"clock_policy": "locked clock 1275 MHz"}, "environment": {"torch": {"threads": 8}}}
        store_run(project.results, night, cases, **ASKED, **keys)

    for night in range(9):
        built(night, 10 if night < 7 else 14)
    [slower] = checked(project, 9)["incidents"]
    planned = [
        case(name, 0, status="failed", error="the environment did not build: no wheel") for name in ("gpu", "cpu")
    ]
    failed = {"status": "failed", "error": "no wheel", "environment": {"packages": {}}}
    first, _ = [store_run(project.results, night, planned, **ASKED, **failed) for night in (9, 10)]
    document = checked(project, 9)
    unbuilt, still = document["incidents"]
    assert (words(document), unbuilt["kind"], unbuilt["since"], unbuilt["packages"]) == (
        ["failed"] * 3,
        "not built",
        first,
        {},
    )
    assert (still["id"], unbuilt["machine"] in slower["series"][0]) == (slower["id"], True)
    built(11, 14)
    assert [incident["id"] for incident in checked(project, 9)["incidents"]] == [slower["id"]]


def test_an_overdue_series_is_named_and_missing_with_max_age(project):
    store_nights(project.results, [10] * 8, days_ago(20))
    assert words(project.invoke("check", "--json").expect(0, "overdue: s/a", "13 days ago").json) == ["same"]
    assert "overdue" not in project.invoke("check", "--max-age", "15d").expect(0).output
    assert checked(project, 9, "--max-age", "2d")["incidents"][0]["kind"] == "overdue"
    checked(project, 0, "--max-age", "2d", "--accept")
    assert words(checked(project, 0, "--max-age", "2d")) == []


def test_a_case_that_was_skipped_as_finished_is_not_overdue(project):
    store_nights(project.results, [10] * 8, days_ago(20))
    store_run(project.results, days_ago(0.5), [case("a", 0, status="skipped", finished_in="earlier")])
    assert words(checked(project, 0, "--max-age", "2d")) == ["same"]


def test_an_environment_that_is_no_longer_run_keeps_its_incident_until_it_is_retired(project):
    store_nights(project.results, [10] * 8 + [15], days_ago(40), gpu="V100")
    store_nights(project.results, [5] * 8, days_ago(7.5))
    project.invoke("check").expect(9, "its series has ended", "overdue: s/a")
    project.invoke("check", "--accept").expect(0, "Retired until they run again: 1")
    result = project.invoke("check", "--json", "--max-age", "2d").expect(0)
    assert (words(result.json), "overdue" in result.output) == (["same"], False)


@pytest.mark.parametrize(
    ("glob", "code"), [("flaky", 0), ("s/fl*", 0), ("flaky/time", 0), ("*A100*flaky*", 0), ("steady", 9)]
)
def test_a_muted_series_is_shown_and_fails_nothing(project, glob, code):
    for night in range(9):
        store_run(project.results, night, [case("steady", 10), case("flaky", 10 if night < 8 else 14)])
    project.write("pyproject.toml", {"tool": {"nightbench": {"mute": [glob]}}})
    result = project.invoke("check", "--json").expect(code, "s/flaky")
    assert (sorted(words(result.json)), len(result.json["incidents"])) == (["regressed", "same"], int(code == 9))


@pytest.mark.parametrize("good_nights", [8, 0])
def test_a_case_that_every_night_is_cut_short_before_is_overdue(project, good_nights):
    for night in range(14):
        status = "ok" if night < good_nights else "pending"
        cases = [case("a", 10), case("b", 10, status=status)]
        store_run(project.results, days_ago(13.5 - night), cases, status="ok" if status == "ok" else "interrupted")
    verdicts = checked(project, 9, "--max-age", "2d")["verdicts"]
    assert [(verdict["case"], verdict["verdict"]) for verdict in verdicts] == [("a", "same"), ("b", "missing")]


@pytest.mark.parametrize(("last", "kind"), [(case("b", 0, status="failed"), "failed"), (case("b", 20), "slower")])
def test_a_case_that_goes_away_takes_no_open_incident_with_it(project, last, kind):
    for night in range(10):
        cases = [case("a", 10), *([case("b", 10)] if night < 7 else [last] if night == 7 else [])]
        store_run(project.results, days_ago(9.5 - night), cases, **ASKED)
    assert [incident["kind"] for incident in checked(project, 9)["incidents"]] == [kind, "missing"]
    checked(project, 0, "--accept")
    assert words(checked(project, 0)) == ["same"]


def test_two_ingested_files_do_not_make_each_others_cases_missing(project):
    ingested = {"environment": {"name": "ingest"}}
    for night in range(8):
        store_run(project.results, days_ago(8 - night), [case("layers", 10 if night < 7 else 20)], **ingested)
        store_run(project.results, days_ago(7.9 - night), [case("convs", 5)], **ingested)
    assert words(checked(project, 9)) == ["regressed", "same"]
    store_run(project.results, days_ago(0.5), [case("convs", 5)], **ingested)
    assert words(checked(project, 9)) == ["regressed", "same"]
