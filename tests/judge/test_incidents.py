"""Incidents, their text, and how far back `check` reads for them."""

import shutil

import pytest

from nightbench.history.index import Index
from nightbench.stats.history import WINDOW
from support.histories import case, checked, store_nights, store_run

pytestmark = [pytest.mark.in_process, pytest.mark.slow]


def store_cases(project, nights, values, **keys):
    return [store_run(project.results, n, [case(f"c{i}", v) for i, v in enumerate(values)], **keys) for n in nights]


def test_what_began_on_one_run_is_one_incident_whose_id_lasts(project):
    *_, good = store_cases(project, range(8), [10, 20, 30, 40])
    store_cases(project, range(9), [1], gpu="T4")
    [bad] = store_cases(project, [8], [11, 26, 30, 40], source={"sha": "b" * 40})
    [incident] = checked(project, 9)["incidents"]
    assert (incident["since"], incident["last_good"], incident["commits"]) == (bad, good, ["a" * 40, "b" * 40])
    assert [series.split(" | ")[1] for series in incident["series"]] == ["s/c1", "s/c0"]
    output = project.invoke("check").expect(9, "slower: 2 cases, up to +30.0%", "20 ms  ->  26 ms", "3 same").stdout
    assert (output.startswith("1 incident"), "s/c2" in output) == (True, False)
    store_cases(project, range(9, 14), [11, 26, 30, 40])
    [later] = store_cases(project, [14], [20, 20, 30, 40])
    second, first = checked(project, 9)["incidents"]
    assert (first["id"], first["series"], second["since"]) == (incident["id"], second["series"], later)
    checked(project, 0, "--accept")
    assert checked(project, 0)["incidents"] == []


def test_a_step_in_memory_says_more_memory(project):
    for night in range(12):
        memory = {"peak memory": {"unit": "MiB", "better": "lower", "samples": [512 if night < 8 else 548]}}
        store_run(project.results, night, [case("a", 0, metrics=memory)])
    project.invoke("check").expect(9, "more memory: s/a, +7.0%", "512 MiB  ->  548 MiB")


@pytest.mark.parametrize(
    ("values", "keys", "expected"),
    [
        ([12] * 5, {}, True),
        ([12, 12, 12, 10, 10], {}, False),
        ([12] * 5, {"torch": "2.2"}, False),
        ([12] * 5, {"source": {"sha": "b" * 40}}, False),
    ],
)
def test_the_machine_is_the_likely_cause_where_all_moved_and_nothing_changed(project, values, keys, expected):
    store_cases(project, range(8), [10] * 5, torch="2.1")
    store_cases(project, [8], values, **{"torch": "2.1"} | keys)
    result = project.invoke("check", "--json").expect(9)
    assert result.json["incidents"][0]["likely_machine"] == ("machine is the likely cause" in result.output) == expected


@pytest.mark.parametrize(("second_from", "expected"), [(10, True), (8, False)])
def test_a_night_of_two_runs_counts_as_one_for_the_machine(project, second_from, expected):
    for night in range(11):
        for suite, hour, slow_from in (("x", 0, 10), ("y", 0.1, second_from)):
            cases = [case(name, 10 + 3 * (night >= slow_from), suite=suite) for name in "abc"]
            store_run(project.results, night + hour, cases, torch="2.1")
    assert [incident["likely_machine"] for incident in checked(project, 9)["incidents"]] == [expected] * 2


def test_a_drift_is_told_with_its_start_its_size_and_the_versions_of_that_time(project):
    runs = store_nights(project.results, [100] * 10 + [100 * 1.006**night for night in range(1, 41)])
    [verdict] = checked(project, 9)["verdicts"]
    start = runs.index(verdict["since"])
    assert (start, verdict["ratio"]) == (pytest.approx(10, abs=2), pytest.approx(1.006**40, rel=0.02))
    assert verdict["head"] / verdict["base"] == pytest.approx(verdict["ratio"])
    assert verdict["packages"]["torch"][1].endswith(runs[start][:8])


def test_check_reads_a_window_unless_something_older_is_still_wrong(project, monkeypatch):
    read, digests = [], Index.digests
    monkeypatch.setattr(Index, "digests", lambda index, ids: (read.append(len(ids)), digests(index, ids))[1])
    for night in range(-400, 0):
        store_run(
            project.results,
            night,
            [case("a", 10 if night < -250 else 13), case("b", 1, status="ok" if night < -150 else "oom")],
        )
    whole = checked(project, 9)
    assert (checked(project, 9), len(whole["incidents"])) == (whole, 2)
    checked(project, 0, "--accept")
    accepted = checked(project, 0)
    assert (checked(project, 0)["verdicts"], accepted["incidents"]) == (accepted["verdicts"], [])
    shutil.rmtree(project.results / "accepted")
    assert checked(project, 9) == whole
    assert read == [400, *[1 + 250 + WINDOW] * 3, 1 + 2 * WINDOW, 400]


def test_an_old_regression_that_comes_back_after_a_good_night_is_found_from_the_bookmark(project):
    store_nights(project.results, [10] * 20 + [13] * (WINDOW + 20), -200)
    checked(project, 9)
    store_nights(project.results, [10], 0)
    checked(project, 0)
    for night in range(1, 9):
        store_nights(project.results, [13], night)
        [incident] = checked(project, 9)["incidents"]
        assert incident["since"].startswith("20260102")


def test_the_text_fits_the_terminal_and_a_comment_with_the_worst_kept(project):
    names = [f"@team/#{n} {'long-name-' * (n % 14)}`|" for n in range(700)]
    for night in range(7):
        store_run(
            project.results, night, [case(name, 13 + n / 100 if night == 6 else 10) for n, name in enumerate(names)]
        )
    assert max(map(len, project.invoke("check").expect(9).stdout.splitlines())) <= 100
    markdown = project.invoke("check", "--format", "markdown").expect(9).stdout
    rows = [line for line in markdown.splitlines() if line.startswith("| regressed")]
    assert (len(markdown) < 65_536, f"And {700 - len(rows)} more rows" in markdown) == (True, True)
    assert rows[0].startswith("| regressed | `` s/@team/#699 long-name-")
    assert {row.replace("\\|", "").count("|") for row in rows} == {9}
