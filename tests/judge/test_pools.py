"""What `check` makes of CPU models that take turns, and what it says that a history can see."""

import random

import pytest

from support.histories import case, checked, days_ago, store_run

pytestmark = pytest.mark.in_process


def store(project, night, cpu, value=10, status="ok", commit=0, host="runner", **keys):
    machine, source = {"cpu": cpu, "host": host}, {"sha": f"{commit:040}"}
    cases = [case("a", value, status=status, device="cpu")]
    name = f"{night:06.2f}-{cpu}"
    store_run(
        project.results, days_ago(25) + night, cases, None, torch="2.9", id=name, machine=machine, source=source, **keys
    )


def take_turns(project, nights, cpus="ABC"):
    for night in range(nights):
        store(project, night, cpus[night % len(cpus)])


def test_a_failure_is_one_incident_and_any_model_mends_it(project):
    take_turns(project, 21)
    for night, cpu in ((21, "A"), (22, "B")):
        store(project, night, cpu, status="failed", commit=1)
        [incident] = checked(project, 9)["incidents"]
    assert (incident["kind"], len(incident["series"])) == ("failed", 2)
    store(project, 23, "C", commit=2)
    assert checked(project, 0)["incidents"] == []


def test_a_failure_that_keeps_to_one_model_is_not_mended_by_the_others(project):
    take_turns(project, 20, "AB")
    for night in range(20, 24):
        store(project, night, "AB"[night % 2], status=["failed", "ok"][night % 2], commit=night)
    assert len(checked(project, 9)["incidents"]) == 1


def test_a_much_larger_slowdown_on_the_next_model_is_another_incident(project):
    take_turns(project, 21)
    store(project, 21, "A", 11, commit=1)
    store(project, 22, "B", 30, commit=2)
    assert len(checked(project, 9)["incidents"]) == 2


def test_a_model_that_has_left_the_pool_is_not_overdue_but_a_dedicated_host_is(project):
    take_turns(project, 12, "AB")
    for night in range(12, 25):
        store(project, night, "A")
    assert "overdue" not in project.invoke("check", "--max-age=2d").expect(0).output
    for night in range(12):
        store(project, night + 0.01, "X", host="bench-7")
    assert [incident["machine"] for incident in checked(project, 9, "--max-age=2d")["incidents"]] == ["X"]


def test_one_cpu_name_with_and_without_avx512_makes_two_series(project):
    for night in range(20, 25):
        capability, value = ("AVX512", 10) if night % 2 else ("AVX2", 17)
        store(project, night, "A", value, environment={"torch": {"cpu_capability": capability}})
    assert sorted(verdict["head"] for verdict in checked(project, 0)["verdicts"]) == [10, 17]


def test_check_gives_the_smallest_visible_change_and_names_the_blind_series(project):
    chance = random.Random(1)
    for night in range(20):
        cases = [case("quiet", chance.gauss(10, 0.01)), case("noisy", 10 * chance.lognormvariate(0, 0.3))]
        store_run(project.results, days_ago(20) + night, [*cases, *([case("new", 1)] if night > 17 else [])])
    document = checked(project, 0)
    visible = {verdict["case"]: verdict["visible"] for verdict in document["verdicts"]}
    assert (visible["quiet"], visible["new"], 0.5 < visible["noisy"] < 3) == (0.02, None, True)
    assert [series.split(" | ")[1] for series in document["blind"]] == ["s/new", "s/noisy"]
    said = f"s/noisy: time: sees a slowdown from {visible['noisy']:.1%}"
    project.invoke("check").expect(0, "Blind: in 2 series", said, "s/new: time: too few runs")
    project.invoke("report", "--format=markdown").expect(0, "Blind: in 2 series", said)
