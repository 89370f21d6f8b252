"""A setting that bears on the numbers is added in two files, and is then carried wherever runs are matched."""

import json
import shutil
import sys

from nightbench.model.run import Run
from support.project import REPOSITORY, commit_all

EDITS = {
    "model/conditions.py": (
        "class Conditions(Clocks):\n",
        '    cpus: str = Field(default="all", description="A trial.")\n',
    ),
    "tasks/flags.py": ("class Device(Options):\n", '    cpus: Value = Value("A trial.")\n'),
}


def label_of(record):
    return (run := Run(**record)).conditions_label(run.cases[0])


def with_a_trial_flag(project):
    package = shutil.copytree(REPOSITORY / "bench/nightbench", project.folder / "copy/nightbench")
    for name, (anchor, line) in EDITS.items():
        text = (package / name).read_text()
        assert anchor in text
        (package / name).write_text(text.replace(anchor, anchor + line))
    for name in ("tasks.py", "noxfile.py"):
        project.write(name, (project.root / name).read_text().replace(str(REPOSITORY / "bench"), str(package.parent)))
    # Not forked from the server, which has imported the real package.
    return lambda *words: project.finish(project.start("invoke", *words))


def interrupt(project, run):
    run["status"] = run["cases"][0]["status"] = "interrupted"
    (project.results / run["id"] / "run.json").write_text(json.dumps(run))


def test_a_new_condition_is_stored_given_again_and_sets_runs_apart(project):
    invoke, suite = with_a_trial_flag(project), project.script_suite("quick", "pass")
    project.write("pyproject.toml", {"tool": {"nightbench": {"cpus": "0-3"}}})
    commit_all(project.root)

    def bench(*flags):
        return invoke("bench", "--python", sys.executable, *suite, *flags, "--json").expect(0).json

    first = bench()
    assert (first["request"]["conditions"], label_of(first)) == ({"cpus": "0-3"}, "cpus=0-3")
    assert bench("--skip-finished")["cases"][0]["status"] == "skipped"
    project.env["NIGHTBENCH_CPUS"] = "all"
    usual = bench("--skip-finished")
    assert (usual["cases"][0]["status"], label_of(usual)) == ("ok", "")

    project.env["NIGHTBENCH_CPUS"] = "7"
    invoke("compare", "--base", first["id"], "--head", usual["id"], *suite, "--fail-on", "none").expect(0)
    repeats = {run["request"]["repeats"]: run["request"]["conditions"] for run in project.runs() if "purpose" in run}
    assert repeats == {first["id"]: {"cpus": "0-3"}, usual["id"]: {}}

    interrupt(project, first)
    invoke("bench", "--resume", first["id"], "--cpus", "4").expect(3, "the setting cpus was 0-3 and is 4")
    assert invoke("bench", "--resume", first["id"], "--json").expect(0).json["status"] == "ok"


def test_what_the_hardware_shows_is_given_again_and_is_no_part_of_the_label(project, gpus):
    project.env["NIGHTBENCH_DEVICE"] = "cpu"
    run = project.bench(*project.script_suite("quick", "pass"), "--installer", "pip", "--json").expect(0).json
    assert (run["request"]["conditions"], run["request"]["flags"]) == (
        {"device": "cpu", "installer": "pip"},
        {"installer": "pip"},
    )
    assert label_of(run) == ""
    del project.env["NIGHTBENCH_DEVICE"]
    interrupt(project, run)
    assert project.invoke("bench", "--resume", "latest", "--json").expect(0).json["cases"][0]["device"] == "cpu"


def test_a_record_without_conditions_resumes_by_its_flags_also_after_a_refusal(project, gpus):
    suite = project.script_suite("two", "pass", matrix={"n": [1, 2]})
    project.env["NIGHTBENCH_CLOCK"] = "900"
    run = project.bench(*suite, "--gpus", "1", "--json").expect(0).json
    del run["request"]["conditions"], project.env["NIGHTBENCH_CLOCK"]
    interrupt(project, run)
    project.invoke("bench", "--resume", "latest", "--clock", "1200").expect(4, "its clocks were 'locked clock 900 MHz'")
    resumed = project.invoke("bench", "--resume", "latest", "--json").expect(0).json
    assert (resumed["machine"]["gpus"][0]["index"], resumed["machine"]["clock_policy"]) == (1, "locked clock 900 MHz")
