"""The `report` task: what it reads, and what it writes."""

import base64
import json
import re
import struct

import pytest

from support.eventful import HOSTILE, store_comparison
from support.histories import case, store_nights, store_run

pytestmark = pytest.mark.in_process


def data_of(project):
    text = (project.root / "report.html").read_text()
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])


def test_markdown_puts_changes_first_and_keeps_names_as_text(project):
    for night in range(20):
        slow = case("slow", (12 if night >= 15 else 10) + night % 3 / 100)
        store_run(
            project.results,
            night,
            [case("steady", 5), slow, case(HOSTILE, 1, status="failed" if night == 19 else "ok")],
        )
    project.invoke("report", "--out", "summary.md").expect(0)
    lines = (project.root / "summary.md").read_text().splitlines()
    assert lines[0] == "### nightbench: 2 incidents: 1 regressed, 1 failed, 1 same"
    rows = [line for line in lines if line.startswith("| ")]
    assert [row.split()[1] for row in rows] == ["verdict", "regressed", "failed"]
    assert len({row.replace("\\|", "").count("|") for row in rows}) == 1
    assert "`s/" + HOSTILE.replace("|", "\\|") + "`" in rows[2]


def test_secrets_are_masked_and_a_log_outside_its_run_is_not_read(project):
    project.env["MY_TOKEN"] = "hunter2hunter2"
    name = store_run(project.results, 0, [case(n, 1, status="failed", log=f"{n}.txt") for n in ("inside", "outside")])
    (project.results / name / "inside.txt").write_text("the token is hunter2hunter2")
    (project.results / name / "outside.txt").symlink_to(project.write("private.txt", "private"))
    project.invoke("report").expect(0)
    logs = [one["lines"][0]["details"][0]["log"] for one in data_of(project)["cases"]]
    assert [log and log["text"] for log in logs] == ["the token is ***", None]


def test_a_weekly_environment_is_missing_only_once_its_day_has_passed(project):
    for night in (0, 7, 14):
        store_run(project.results, night, [case("a", 1)], id=f"weekly-{night}", environment={"name": "weekly"})
    for night, is_missing in ((20, False), (21, True)):
        store_run(project.results, night, [case("a", 1)])
        project.invoke("report").expect(0)
        assert [each["state"] == "missing" for each in data_of(project)["environments"]] == [False, is_missing]


@pytest.mark.slow
@pytest.mark.xdist_group("s3")
def test_a_fresh_runner_fetches_the_records_that_the_page_needs(project, bucket):
    store_nights(project.results, [1] * 6)
    store_comparison(project.results)
    for folder in project.results.iterdir():
        project.invoke("upload", "--run", folder, "--to", bucket.url, "--results", bucket.url).expect(0)
    project.env["NIGHTBENCH_CACHE_DIR"] = str(project.folder / "another cache")
    project.invoke("report", "--results", bucket.url).expect(0)
    data = data_of(project)
    assert data["cases"][0]["lines"][0]["details"][0]["samples"]
    assert data["comparisons"][0]["tally"] == "1 regressed"


def test_a_comparison_that_stored_no_verdicts_is_judged_from_its_pairs(project):
    for side, value in (("base", 10), ("head", 13)):
        cases = [case("a", value + pair * value % 7 / 100, pair=pair) for pair in range(12)]
        store_run(project.results, 0, cases, id=side, group="base", variant=side, purpose="compare")
    project.invoke("report").expect(0)
    assert [each["tally"] for each in data_of(project)["comparisons"]] == ["1 regressed"]


def test_an_old_comparison_keeps_its_address_when_its_results_no_longer_fit(project):
    for night in range(31):
        store_comparison(project.results, night)
    project.invoke("report").expect(0)
    *newer, oldest = data_of(project)["comparisons"]
    assert all("verdicts" in each for each in newer)
    assert (oldest["id"], "verdicts" in oldest) == ("head-0", False)


def test_a_pair_is_shown_without_the_time_that_it_waited_for_a_core(project):
    for side, share in (("base", 0.5), ("head", 0.25)):
        cases = [case("a", 8, pair=0, details={"running_share": [share]})]
        store_run(project.results, 0, cases, id=side, group="base", variant=side, purpose="compare")
    project.invoke("report").expect(0)
    [verdict] = data_of(project)["comparisons"][0]["verdicts"]
    assert [struct.unpack("f", base64.b64decode(side)) for side in verdict["pairs"]] == [(4,), (2,)]
