"""Several tasks on one command line, ours and the user's own."""

import inspect
import json
import re
import shlex
import sys

import pytest
from invoke import Context, Program

import nightbench
from nightbench.cli.program import check_words
from nightbench.tasks.catalogue import TASKS
from support.histories import case, store_nights, store_run
from support.in_process import inside
from support.project import REPOSITORY

HERE = ["--python", sys.executable]
OWN_TASKS = f"""
    import pathlib, sys
    from invoke import task
    sys.path.insert(0, {str(REPOSITORY / "bench")!r})
    import nightbench

    namespace = ours = nightbench.task_namespace()

    def note(word):
        with open("notes", "a") as notes:
            print(word, file=notes)

    @task
    def peek(c, card):
        note(pathlib.Path(card).read_text().strip())

    @task
    def crash(c):
        c.run("exit 42")

    @task(pre=[ours["check"]], post=[ours["report"]])
    def deploy(c):
        note("deployed")

    @task(pre=[ours["tune-gpu"]])
    def prepare(c):
        note("prepared")

    @task
    def nested(c):
        python = sys.executable
        c.run(f"{{python}} -m invoke bench --python {{python}} --suite quick --gpu-wait 0", in_stream=False)

    for own in (nested, peek, crash, deploy, prepare):
        namespace.add_task(own)
"""


def notes(project):
    return (project.root / "notes").read_text().split() if (project.root / "notes").exists() else []


def test_tuning_lasts_for_the_chain_and_its_card_is_measured(project, gpus, hub):
    project.write("tasks.py", OWN_TASKS)
    before, model = gpus.settings(), ["--model", "acme/tiny"]
    words = ["tune-gpu", "--gpus", 1, "--clock", 1275, "download", *model, "convert", *model]
    words += ["bench", *HERE, *project.script_suite("quick", ""), "peek", gpus.path(1, "locked")]
    project.invoke(*words, "upload", "--to", "copy", "check", "report").expect(0, "until the chain ends")
    [run] = project.runs()
    assert ([gpu["index"] for gpu in run["machine"]["gpus"]], run["machine"]["clock_policy"]) == (
        [1],
        "locked clock 1275 MHz",
    )
    assert nightbench.load_runs(project.root / "copy") == [run]
    assert (project.root / "report.html").exists()
    assert (notes(project), gpus.settings(), project.leftovers()) == (["1275"], before, [])


def test_a_failure_of_the_users_task_keeps_its_code_and_is_cleaned_up_after(project, gpus):
    project.write("tasks.py", OWN_TASKS)
    before = gpus.settings()
    project.invoke("tune-gpu", "crash", "bench", *HERE, *project.script_suite("quick", "")).expect(42)
    assert (project.runs(), gpus.settings(), project.leftovers()) == ([], before, [])


def test_tuning_in_pre_lasts_until_reset_and_a_reset_in_the_line_ends_the_chains_own(project, gpus):
    project.write("tasks.py", OWN_TASKS)
    before, peek = gpus.settings(), ["peek", gpus.path(0, "locked")]
    project.invoke("prepare").expect(0)
    project.invoke("tune-gpu", "--clock", 1275, *peek).expect(0)
    assert gpus.get(0, "locked") == 1095
    project.invoke("tune-gpu", "--clock", 1290, "reset-gpu", *peek).expect(0)
    assert (notes(project), gpus.settings(), project.leftovers()) == (["prepared", "1275", "0"], before, [])


def test_a_nightbench_that_a_step_starts_does_not_wait_for_its_own_chain(project, gpus):
    project.write("tasks.py", OWN_TASKS)
    project.script_suite("quick", "")
    project.invoke("tune-gpu", "--clock", 1275, "nested").expect(0)
    assert (project.runs()[0]["machine"]["clock_policy"], gpus.get(0, "locked")) == ("locked clock 1275 MHz", 0)


def test_an_incomplete_cleanup_outranks_a_finding(project, gpus):
    gpus.fail(0, "ResetGpuLockedClocks", 999)
    suite = project.script_suite("broken", "raise SystemExit(1)")
    project.invoke("tune-gpu", "bench", *HERE, *suite).expect(8, "cases failed", "the cleanup is incomplete")


def test_a_finding_stops_the_users_task_and_its_post_but_not_ours(project):
    project.write("tasks.py", OWN_TASKS)
    suite = project.script_suite("broken", "raise SystemExit(1)")
    project.invoke("bench", *HERE, *suite, "deploy", "upload", "--to", "copy").expect(6, "deploy is not run")
    assert len(nightbench.load_runs(project.root / "copy")) == 1
    project.invoke("deploy").expect(9)
    project.invoke("cleanup", "--plan", "peek", "tasks.py").expect(0, "peek is not run")
    assert (notes(project), (project.root / "report.html").exists()) == ([], False)


def test_our_flags_are_checked_before_the_users_task_starts(project):
    project.write("tasks.py", OWN_TASKS)
    project.invoke("peek", "tasks.py", "bench", "--clock", "fast").expect(2, "--clock")
    project.invoke("peek", "tasks.py", "bench", "--suite").expect(2, "--suite needs a value")
    assert not notes(project)


@pytest.mark.in_process
def test_latest_is_the_chains_own_run_and_a_repeated_task_runs_again(project):
    project.write("future.json", '{"score": 1}')
    ahead = project.invoke("ingest", "--path", "future.json", "--json").expect(0).json
    record = project.results / ahead["id"] / "run.json"
    record.write_text(json.dumps(ahead | {"started": "2999-01-01T00:00:00.000+00:00"}))
    once = ["bench", *HERE, *project.script_suite("quick", ""), "upload", "--to", "copy"]
    project.invoke(*once, *once).expect(0)
    assert [run["cases"][0]["suite"] for run in nightbench.load_runs(project.root / "copy")] == ["quick", "quick"]
    assert len(list(project.cache.glob("envs/python-*"))) == 1, "the second task found the environment free"


@pytest.mark.in_process
def test_any_other_failure_stops_the_chain_and_the_first_code_wins(project):
    broken = ["bench", *HERE, *project.script_suite("broken", "raise SystemExit(1)")]
    project.invoke(*broken, "ingest", "--path", "gone.json", "report").expect(6, "cases failed", "cannot read gone")
    assert not (project.root / "report.html").exists()


@pytest.mark.in_process
def test_a_plan_anywhere_changes_nothing_and_stdout_holds_only_documents(project):
    words = ["bench", *HERE, *project.script_suite("quick", ""), "upload", "--to", "copy", "check", "--json"]
    assert list(project.invoke(*words, "--plan").expect(0, "the run that this chain would make").json) == ["plan"]
    assert not project.results.exists()
    assert len(project.invoke(*words).expect(0).json["verdicts"]) == 1


@pytest.mark.in_process
def test_as_a_function_a_task_checks_its_keywords_returns_its_document_and_exits_on_failure(project):
    tasks = nightbench.task_namespace()
    project.script_suite("quick", "")
    with inside(project):
        with pytest.raises(TypeError, match="pln"):
            tasks["cleanup"](Context(), pln=True)
        assert not project.state.exists()
        assert tasks["bench"](Context(), python=sys.executable, suite="quick") == project.runs()[0]
        with pytest.raises(SystemExit) as ending:
            tasks["bench"](Context(), suite=["nowhere"])
    assert ending.value.code == 2


@pytest.mark.in_process
def test_help_begins_with_the_tasks_own_flags(project):
    shown = project.invoke("submit", "--help").expect(0, "--slurm VALUE", "Repeats.").stdout
    flags = re.findall(r"(?m)^  (--\S+)", shown)
    assert (flags[:3], flags[-2:]) == (["--cell", "--resume", "--gpus-per-cell"], ["--plan", "--json"])


@pytest.mark.parametrize("name", TASKS)
def test_each_example_uses_only_flags_that_its_task_has(name):
    words = shlex.split(inspect.getdoc(TASKS[name].options).partition("Example: ")[2])
    assert words[0] == name
    core = Program().initial_context
    check_words(words, nightbench.task_namespace().to_contexts(), TASKS, core)


@pytest.mark.in_process
def test_results_is_passed_on_to_later_tasks_only(project):
    store_nights(project.results, [10] * 8)
    store_nights(project.root / "slow", [10] * 8 + [20])
    project.invoke("runs", "--results=slow", "check").expect(9)
    project.invoke("check", "runs", "--results=slow").expect(0)
    project.invoke("runs", "--results=slow", "check", "--results", project.results).expect(0)


@pytest.mark.in_process
def test_upload_after_a_comparison_sends_both_sides_and_a_misspelt_suite_stops_the_chain_early(project):
    compare = ["compare", "--base", sys.executable, *HERE, "--budget=0", "--fail-on=none"]
    suite = project.script_suite("quick", "")
    project.invoke("bench", *HERE, *suite, *compare, "--suite=quik").expect(2, "quik")
    project.invoke(*compare, *suite, "upload", "--to=copy", "--plan").expect(0, "this chain would make")
    assert not project.results.exists()
    project.invoke(*compare, *suite, "upload", "--to=copy").expect(0)
    assert len(project.runs()) == 2
    assert nightbench.load_runs(project.root / "copy") == project.runs()


@pytest.mark.in_process
@pytest.mark.parametrize("purpose", ["compare", "bisect"])
def test_upload_does_not_take_a_later_comparisons_side_for_the_night(project, purpose):
    store_run(project.results, 0, [case("a", 10)])
    side = store_run(project.results, 1, [case("a", 20)], purpose=purpose)
    for flags in ([], ["--run=latest"]):
        project.invoke("upload", "--to=copy", *flags).expect(2, side, f"one side of a `{purpose}`")
    assert not (project.root / "copy").exists()
    project.invoke("upload", "--to=copy", "--run", side).expect(0)
