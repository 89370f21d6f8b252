"""Secrets stay out of cases, logs and records, and ordinary variables reach the case."""

import gzip
import json

import pytest

from support.histories import case, store_run

pytestmark = pytest.mark.in_process

DUMP = """
    import gzip, json, os, sys
    print(os.environ, sys.argv, json.dumps(dict(os.environ)), os.environb, sep="\\n")
    json.dump(dict(os.environ), open(sys.argv[1] + "/variables.txt", "w"))
    json.dump(dict(os.environ), open(sys.argv[1] + "/not-packed.gz", "w"))
    with gzip.open(sys.argv[1] + "/trace.json.gz", "wt") as file:
        json.dump(dict(os.environ), file)
"""


def variables_seen(project, run):
    return json.loads(next((project.results / run["id"]).glob("cases/*/out/variables.txt")).read_text())


def test_usual_secrets_are_withheld_and_named_and_ordinary_variables_are_passed_on(project):
    secrets = dict.fromkeys(("PGPASSWORD", "MYSQL_PWD", "DEPLOY_KEY"), "leak-of-a-word")
    secrets |= dict.fromkeys(("SLACK_WEBHOOK_URL", "SLACK_URL", "ALERTS"), "json://127.0.0.1/leak-of-a-hook")
    secrets["AZURE_STORAGE_CONNECTION_STRING"] = "AccountName=a;AccountKey=leak-of-a-key=="
    ordinary = {"TOKEN_BUDGET": "1000000", "MAX_TOKEN_LEN": "10000000"}
    project.env |= secrets | ordinary
    project.env["ALERTS"] += "-too"
    project.write("pyproject.toml", {"tool": {"nightbench": {"notify": ["${ALERTS}"]}}})
    result = project.bench(*project.script_suite("dump", DUMP, ["{out}"]), "--json").expect(0, "withheld", *secrets)
    seen = variables_seen(project, result.json)
    assert {name: seen[name] for name in seen.keys() & (secrets | ordinary)} == ordinary
    assert (project.files_containing("leak-of"), "leak-of" in result.output) == ([], False)


@pytest.mark.parametrize("middle", ["\n", "'\"", "\\", "é"])
def test_a_listed_secret_reaches_the_case_and_is_stored_in_no_escaped_form(project, middle):
    project.env["LISTED"] = f"lEak{middle}kaEl"
    flags = project.script_suite("dump", DUMP, ["{out}"], secrets=["LISTED"])
    run = project.bench(*flags, "--json").expect(0).json
    assert set(variables_seen(project, run)["LISTED"]) == {"*"}
    assert json.loads(gzip.decompress(next(project.results.rglob("trace.json.gz")).read_bytes()))["LISTED"] == "***"
    assert project.files_containing("lEak") + project.files_containing("kaEl") == []


def test_a_suites_secret_reaches_its_own_cases_only(project):
    project.env["HF_TOKEN"] = "hf_for_one_suite"
    check = "import os, sys; assert ('HF_TOKEN' in os.environ) == (sys.argv[1] == 'yes')"
    flags = project.script_suite("one", check, ["yes"], secrets=["HF_TOKEN"]) + project.script_suite(
        "two", check, ["no"]
    )
    project.bench(*flags).expect(0)


def test_secrets_in_parameters_variables_and_flags_are_not_stored(project):
    arguments = ["{out}", "{api_key}", "--password", "leak-in-a-word", "--hf-token=leak-in-a-flag"]
    keys = {"env": {"X_TOKEN": "leak-in-env"}, "params": {"api_key": "", "client": {"secret": "leak-nested"}}}
    flags = project.script_suite("dump", DUMP + "    assert sys.argv[2][:3] == 'lea'", arguments, **keys)
    result = project.bench(*flags, "--set=api_key=leak-in-set", "--set=db_password=leak-x", "--json").expect(0)
    assert (project.files_containing("leak-"), "leak-" in result.output) == ([], False)
    project.invoke("matrix", *flags, "--set=api_key=leak-in-set").expect(2, "api_key is a secret", "`secrets`")
    flags = project.script_suite("axis", "", matrix={"api_key": ["leak-one-key", "leak-two-key"]})
    project.bench(*flags).expect(2, "holds secrets")


@pytest.mark.parametrize("form", ["--format=markdown", "--json"])
def test_a_cases_name_steers_neither_the_actions_log_nor_the_terminal(project, form):
    name = "a ##[error]b \x1b[31m \x9b1m\n::stop-commands::c"
    runs = [store_run(project.results, night, [case(name, 20 if night == 8 else 10)]) for night in range(9)]
    for task in (["compare", "--base", runs[0], "--head", runs[-1]], ["check"]):
        result = project.invoke(*task, form).expect(9, "error]b")
        assert [sign for sign in ("##[", "\x1b", "\x9b", "\n::") if sign in result.output] == []
        assert form != "--json" or result.json["verdicts"][0]["case"] == name
