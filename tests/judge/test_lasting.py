"""An incident stays open until it is mended or accepted, and `check` passes only a night that it has judged."""

import gc
import json
import random
import shutil
import sys

import pytest

import nightbench
from nightbench.history import notes
from support.histories import case, checked, days_ago, store_nights, store_run, words
from support.in_process import inside

pytestmark = pytest.mark.in_process
ASKED = {"request": {"suites": ["s"], "cwd": "/w"}}


@pytest.fixture(params=["each night", "only at the end"])
def morning(request, project):
    """The answer must not depend on whether `check` ran in between."""
    return lambda: request.param == "each night" and project.invoke("check")


def kinds(project, code, *flags):
    return [incident["kind"] for incident in checked(project, code, *flags)["incidents"]]


def exclude(project, run):
    project.invoke("exclude", "--run", run, "--why", "a test").expect(0)


@pytest.mark.parametrize(("broken", "word"), [(15, "regressed"), (100, "regressed"), (30, "same")])
def test_an_acceptance_is_of_a_level_and_does_not_pass_to_the_next_run(project, broken, word):
    *_, night = store_nights(project.results, [10] * 10 + [broken])
    checked(project, 0, "--accept")
    exclude(project, night)
    for start in (11, 12, 16):
        store_nights(project.results, [30] * (1 if start == 11 else 4), start)
        assert words(checked(project, 9 if word == "regressed" else 0)) == [word]


@pytest.mark.parametrize("how", ["excluded", "deleted"])
def test_an_acceptance_holds_whatever_becomes_of_the_oldest_run(project, how):
    [oldest] = store_nights(project.results, [10], environment={"python": "3.11.4"})
    store_nights(project.results, [10] * 10 + [13], 1, environment={"python": "3.12.1"})
    [accepted] = (v["series"] for v in checked(project, 0, "--accept")["verdicts"] if v["verdict"] == "regressed")
    exclude(project, oldest) if how == "excluded" else shutil.rmtree(project.results / oldest)
    [verdict] = checked(project, 0)["verdicts"]
    assert (verdict["verdict"], verdict["series"] == accepted) == ("same", how == "excluded")


@pytest.mark.parametrize(
    "change",
    [
        {"case": {"params": {"size": 2}}},
        {"case": {"workload_version": 2}},
        {"environment": {"python": "3.13.0"}},
        {"machine": {"clock_policy": "locked clock 1095 MHz"}},
        {"gpu": "H100"},
    ],
)
def test_a_regression_outlasts_its_series_until_it_is_accepted(project, morning, change):
    store_nights(project.results, [10] * 10 + [30], days_ago(41), environment={"python": "3.12.0"})
    [incident] = checked(project, 9)["incidents"]
    keys = {"environment": {"python": "3.12.0"}} | {key: value for key, value in change.items() if key != "case"}
    for night in range(30):
        store_run(project.results, days_ago(30 - night), [case("a", 30, **change.get("case", {}))], **keys)
        if night % 10 == 0:
            morning()
    [still] = checked(project, 9)["incidents"]
    assert (still["id"], "its series has ended" in still["worst"]["reason"]) == (incident["id"], True)
    checked(project, 0, "--accept")
    assert kinds(project, 0) == []


@pytest.mark.parametrize("deleted", ["the good runs", "all its runs"])
def test_a_stored_incident_outlasts_its_runs(project, deleted):
    runs = store_nights(project.results, [10] * 10 + [30] * 8)
    store_nights(project.results, [5] * 8, gpu="T4")
    [incident] = checked(project, 9)["incidents"]
    for run in runs[:12] if deleted == "the good runs" else runs:
        shutil.rmtree(project.results / run)
    document = checked(project, 9)
    assert ([found["id"] for found in document["incidents"]], "regressed" in words(document)) == (
        [incident["id"]],
        True,
    )
    project.invoke("report", "--out", "report.html").expect(0)
    store_nights(project.results, [18], 18)
    assert kinds(project, 9) == ["slower"]
    checked(project, 0, "--accept")
    assert kinds(project, 0) == []
    shutil.rmtree(project.results / "accepted")
    store_nights(project.results, [10], 19)
    assert kinds(project, 0) == []


def test_a_slowdown_that_was_mended_while_nobody_looked_is_not_the_one_that_came_after(project):
    store_nights(project.results, [10] * 10 + [16])
    checked(project, 9)
    *_, again = store_nights(project.results, [10, 14], 11)
    assert [incident["since"] for incident in checked(project, 9)["incidents"]] == [again]


def test_a_night_that_only_repeats_an_incident_stores_nothing(project):
    store_nights(project.results, [10] * 10 + [30])
    for night in range(11, 15):
        checked(project, 9)
        store_nights(project.results, [30 if night < 14 else 10], night)
    checked(project, 0)
    stored = [json.loads(path.read_text()) for path in project.results.glob("incidents/*.json")]
    assert sorted((note["number"], note["content"]["state"]) for note in stored) == [(1, "open"), (2, "mended")]


def test_check_shows_the_same_incidents_where_it_cannot_store_them(project):
    store_nights(project.results, [10] * 10 + [30] * 90)
    (project.results / notes.INCIDENTS).write_text("in the way, even of root")
    unstored = [project.invoke("check", "--json").expect(9, "not stored").json for _ in range(2)]
    (project.results / notes.INCIDENTS).unlink()
    assert unstored == [checked(project, 9), checked(project, 9)]


def test_flags_hide_a_stored_incident_and_do_not_end_it(project):
    store_nights(project.results, [10] * 10 + [11])
    [incident] = checked(project, 9)["incidents"]
    assert kinds(project, 0, "--last=3") == kinds(project, 0, "--min-change=20%") == []
    assert [found["id"] for found in checked(project, 9)["incidents"]] == [incident["id"]]


@pytest.mark.parametrize("nights", [1, 2, 21])
def test_a_case_that_was_interrupted_is_an_incident_and_so_are_those_that_never_ran(project, morning, nights):
    for night in range(10):
        store_run(project.results, night, [case(name, 10) for name in "abc"], **ASKED)
    cut_short = [case("a", 10), case("b", 0, status="interrupted"), case("c", 0, status="pending")]
    first, *_ = [store_run(project.results, 10 + n, cut_short, status="interrupted", **ASKED) for n in range(nights)]
    document = checked(project, 9)
    assert (words(document), [found["since"] for found in document["incidents"]]) == (
        ["same", "failed", "missing"],
        [first],
    )
    morning()
    store_run(project.results, 40, [case(name, 10) for name in "abc"], **ASKED)
    assert kinds(project, 0) == []


@pytest.mark.parametrize("damage", [lambda text: text[:200], lambda text: text.replace('"format": 1', '"format": 99')])
@pytest.mark.parametrize("way_out", ["a later night", "exclude"])
def test_a_newest_run_that_cannot_be_read_is_no_pass(project, damage, way_out):
    *_, newest = store_nights(project.results, [10] * 11)
    store_nights(project.results, [5] * 11, 0.1, gpu="T4")  # a later run of the same night does not excuse it
    record = project.results / newest / "run.json"
    record.write_text(damage(record.read_text()))
    for task in ("check", "triage"):
        project.invoke(task).expect(6, "last night was not judged", newest, "Last night was not judged: ")
    markdown = project.invoke("report", "--format=markdown").expect(0).stdout
    assert (markdown.startswith("### nightbench: Last night was not judged"), newest in markdown) == (True, True)
    exclude(project, newest) if way_out == "exclude" else store_nights(project.results, [10], 11)
    project.invoke("check").expect(0, newest)


@pytest.mark.parametrize("days", [0.02, 2, 5, 400])
def test_the_run_that_the_chain_made_is_judged_although_the_clock_was_set_back(project, days):
    suite, keys = ["--suite", "s"], {"results": "*.json", "metrics": {"wall time": {"better": "none"}}}
    project.write("suites/s.toml", {"workload": "command", "run": ["cp", "out.json", "{out}"], **keys})
    project.write("suites/out.json", '{"time_ms": 10}')
    run = project.bench(*suite, "--json").expect(0).json
    shutil.rmtree(project.results / run["id"])
    keys = {key: run[key] for key in ("request", "environment", "machine", "source")}
    for night in range(10):
        store_run(project.results, days_ago(night - days), run["cases"], **keys)
    project.write("suites/out.json", '{"time_ms": 30}')
    project.invoke("bench", "--python", sys.executable, *suite, "check").expect(9, "10 ms  ->  30 ms")


@pytest.mark.parametrize("flags", [["busy"], ["busy", "shared"]])
@pytest.mark.parametrize(("nights", "code"), [(3, 0), (7, 9), (12, 9), (30, 9)])
def test_a_slowdown_that_is_flagged_night_after_night_is_an_incident(project, flags, nights, code):
    store_nights(project.results, [10] * 20)
    for night in range(nights):
        store_run(project.results, 20 + night, [case("a", 30, flags={flags[night % len(flags)]: "by others"})])
    assert words(checked(project, code)) == ["regressed" if code else "inconclusive"]


@pytest.mark.parametrize("nights", range(1, 8))
@pytest.mark.parametrize("last", [1, 3])
def test_a_speed_up_is_never_inconclusive(project, nights, last):
    chance = random.Random(nights)
    store_nights(project.results, [value * chance.gauss(1, 0.01) for value in [10] * 12 + [7] * nights])
    [verdict] = checked(project, 0, f"--last={last}")["verdicts"]
    assert verdict["verdict"] in ("improved", "same") or verdict["ratio"] > 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (ASKED, ASKED),
        (ASKED, {"request": {"suites": ["renamed"], "cwd": "/w"}}),
        ({"environment": {"name": "ingest", "file": "a.csv"}},) * 2,
    ],
)
def test_a_night_on_which_all_cases_have_new_names_is_a_finding(project, morning, old, new):
    for night in range(10):
        store_run(project.results, days_ago(12 - night), [case(name, 10) for name in "ab"], **old)
    for night in (2, 1):
        suite = new.get("request", {}).get("suites", ["s"])[0]
        store_run(project.results, days_ago(night), [case(name, 18, suite=suite) for name in "xy"], **new)
        morning()
    assert kinds(project, 9) == ["missing"]
    checked(project, 0, "--accept")
    assert kinds(project, 0) == []


def test_a_new_suite_beside_the_old_one_is_no_finding(project):
    for night in range(10):
        store_run(project.results, night, [case("a", 10)], **ASKED)
    store_run(project.results, 9.1, [case("x", 10, suite="t")], request={"suites": ["t"], "cwd": "/w"})
    assert kinds(project, 0) == []


def test_check_says_when_nothing_of_a_run_is_judged(project):
    store_nights(project.results, [10] * 8)
    unjudged = store_run(project.results, 8, [case("b", 1, better=None)], gpu="T4")
    project.invoke("check").expect(0, f"nothing of the run {unjudged} is judged")


def test_a_case_that_dies_before_it_reports_its_threads_stays_in_its_series(project):
    keys = {"gpu": None, "environment": {"torch": {"threads": 16}}}
    for night in range(9):
        entry = case("a", 0, status="timeout") if night == 7 else case("a", 10, threads=1)
        store_run(project.results, night, [entry | {"device": "cpu"}], **keys)
    assert words(checked(project, 0)) == ["same"]


def test_an_environment_that_builds_again_ends_the_incident_of_the_cases_that_were_only_planned(project, morning):
    store_run(project.results, 0, [case("a", 10, params={"dtype": "float16"})], **ASKED)
    planned = [case("a", 0, status="failed", params={"dtype": "auto"})]
    store_run(project.results, 1, planned, status="failed", error="no wheel", environment={"packages": {}}, **ASKED)
    assert kinds(project, 9) == ["not built"]
    store_run(project.results, 2, [case("a", 10, params={"dtype": "float16"})], **ASKED)
    assert words(checked(project, 0)) == ["inconclusive"]


def test_stored_documents_may_have_more_keys_and_ages_may_be_weeks(project):
    store_nights(project.results, [10] * 8 + [20], days_ago(9))
    checked(project, 9, "--max-age=1w")
    [path] = project.results.glob("incidents/*.json")
    note = json.loads(path.read_text())
    [change] = note["content"]["changes"]
    change["later"] = change["verdict"]["later"] = 1
    path.write_text(json.dumps(note))
    store_run(project.results, days_ago(0.5), [], gpu="T4", verdicts=[change["verdict"]])
    assert kinds(project, 9) == ["slower"]
    project.invoke("report").expect(0)
    path.write_text(json.dumps(note | {"format": 3}))
    project.invoke("check").expect(2, path.name, "from a newer nightbench")


def test_a_chain_leaves_the_collector_of_the_users_process_as_it_was(project):
    store_nights(project.results, [10] * 8)
    users_object = []
    with inside(project), nightbench.chain() as night:
        night.check()
    assert gc.isenabled()
    assert any(each is users_object for each in gc.get_objects())  # a frozen object is not listed
