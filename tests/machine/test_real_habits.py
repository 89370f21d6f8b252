"""Whole runs on a simulated card that sinks, lags and caps as real ones do."""

import json
import sys

from support.gpus import A100, HABITS, NOT_SUPPORTED, ON_THE_CARD, T4

WORK = (
    ON_THE_CARD
    + """
    (card / "processes").write_text("1 0 1 -1")
    (card / "memory").write_text("2000000000")
    (card / "utilisation").write_text("99")
    wait_for_samples(4)
    for name in ("utilisation", "memory", "processes"):
        (card / name).write_text("0")
    pathlib.Path(sys.argv[1], "result.json").write_text(json.dumps({"latency_ms": float(os.environ.get("COST", 10))}))
"""
)


def night(project, *flags):
    suite = project.script_suite("work", WORK, ["{out}"], results="result.json")
    return project.bench(*suite, *flags, "--json").expect(0).json


def test_a_healthy_card_in_a_sandbox_has_no_flag_and_a_silent_fall_has_one(project):
    project.gpus.add(A100 | HABITS)
    [case] = night(project, "--clock", "1275")["cases"]
    assert (case["flags"], case["clock_mhz"]) == ({}, 1275)
    project.gpus.set(0, capped_clock=705, cap_is_silent=1)
    assert "at 705 MHz instead of the 1275" in night(project, "--clock", "1275")["cases"][0]["flags"]["throttled"]


def test_a_card_that_lives_at_its_cap_is_judged_against_its_usual_clock(project):
    project.gpus.add(T4 | HABITS | {"capped_clock": 960})
    first = night(project, "--tune", "off")
    for day in range(1, 5):
        dated = {"id": f"2020010{day}-copy", "started": f"2020-01-0{day}T00:00:00.000+00:00"}
        project.write(f"benchmark-results/{dated['id']}/run.json", json.dumps(first | dated))
    project.env["COST"] = "13"
    assert [run["cases"][0]["flags"] for run in (first, night(project, "--tune", "off"))] == [{}, {}]
    project.invoke("check", "--where", "metric=latency*").expect(9, "regressed")
    project.gpus.set(0, capped_clock=780)
    assert "the 960 that is usual" in night(project, "--tune", "off")["cases"][0]["flags"]["throttled"]


def test_a_lock_that_went_with_the_driver_is_flagged(project):
    project.gpus.add(A100 | HABITS)
    project.gpus.fail(0, "SetPersistenceMode", NOT_SUPPORTED)
    project.invoke("tune-gpu", "--clock", "900").expect(0)
    assert "1410 MHz, above its lock of 900" in night(project)["cases"][0]["flags"]["unlocked"]


def test_a_driver_without_application_clocks_changes_no_series_and_still_tunes(project):
    project.gpus.add(A100 | {"name": "NVIDIA A30", "default_clock": 930})
    bench = ["bench", "--python", sys.executable, *project.script_suite("quick", "pass"), "--tune", "require"]
    project.invoke(*bench).expect(0)
    project.gpus.fail(0, "SetApplicationsClocks", NOT_SUPPORTED)
    project.invoke(*bench, "--app-clocks", "1215,1200").expect(0, "locked at 1200 MHz instead")
    project.gpus.set(None, no_app_clocks=1)
    project.invoke(*bench, "--app-clocks", "1215,1200").expect(0, "locked at 1200 MHz instead")
    project.invoke(*bench).expect(0, "so that its series go on")
    policies = sorted(run["machine"]["clock_policy"] for run in project.runs())
    assert policies == ["locked clock 1200 MHz"] * 2 + ["locked clock 930 MHz"] * 2
    assert not project.leftovers() and not project.gpus.get(0, "locked")
