"""`compare` on two stored runs: what converts, what is no measurement, and what cannot be compared."""

import json
import math

import pytest

from nightbench.base.console import Console
from support.histories import case, store_nights, store_run

pytestmark = pytest.mark.in_process
CPU = {"cpu": "Xeon", "gpus": [], "clock_policy": "untuned"}


def timed(value, unit="ms", **keys):
    return case("a", 1, metrics={"time": {"unit": unit, "better": "lower", "samples": [value]}}, **keys)


def compare(project, base, head, *flags, keys=({}, {})):
    names = [store_run(project.results, night, cases, **keys[night]) for night, cases in enumerate((base, head))]
    return project.invoke("compare", "--base", names[0], "--head", names[1], *flags)


def environment(name="nightly", python="3.11.9", **torch):
    torch = {"version": "2.13.0", "cuda": None, "threads": 8} | torch
    return {"environment": {"name": name, "python": python, "packages": {}, "torch": torch}, "machine": CPU}


def test_units_are_converted(project):
    [verdict] = compare(project, [timed(800, "us")], [timed(0.0024, "s")], "--json").expect(9).json["verdicts"]
    assert (verdict["unit"], verdict["base"], verdict["ratio"]) == ("s", pytest.approx(0.0008), pytest.approx(3))


def test_a_base_is_never_given_in_a_unit_that_it_does_not_convert_to(project):
    [verdict] = compare(project, [timed(9, "cycles")], [timed(1)], "--json").expect(6).json["verdicts"]
    assert (verdict["base"], verdict["head"], verdict["unit"]) == (None, 1, "ms")


@pytest.mark.parametrize(
    ("base", "head", "code", "word", "reason"),
    [
        (timed(9, "cycles"), timed(1), 6, "inconclusive", "cycles against ms, which do not convert"),
        (timed(9), timed(0), 9, "missing", "no measurement"),
        (timed(9), timed(-1), 9, "missing", "no measurement"),
        (timed(9, ""), timed(0, ""), 9, "missing", "no measurement"),
        (timed(9, "cycles"), timed(-1, "cycles"), 9, "missing", "no measurement"),
        (timed(9, "nats"), timed(-1.5, "nats"), 0, "improved", "better"),
        (timed(0), timed(9), 6, "inconclusive", "no measurement"),
        (timed(3, "breaks"), timed(0, "breaks"), 0, "improved", "better"),
    ],
)
def test_values_that_say_nothing_make_no_verdict(project, base, head, code, word, reason):
    [verdict] = compare(project, [base], [head], "--json").expect(code).json["verdicts"]
    assert (verdict["verdict"], reason in verdict["reason"]) == (word, True)


@pytest.mark.parametrize(
    ("base", "head", "word"),
    [
        (timed(1e-308), timed(1e308), "missing"),
        (timed(1e308), timed(1e-308), "inconclusive"),
        (timed(1e-308), timed(1e99), "regressed"),
        (timed(1e99), timed(1e-308), "improved"),
        (timed(1e-308, "cycles"), timed(1e99), "inconclusive"),
        (timed(1e307, "h"), timed(1, "ns"), "inconclusive"),
        (timed(-1e308, "nats"), timed(1e308, "nats"), "inconclusive"),
        (timed(0, "breaks"), timed(3, "breaks"), "regressed"),
        (timed(1), case("a", [1.7e308] * 2), "missing"),
        (timed(1), timed(math.nan), "missing"),
    ],
)
def test_extreme_values_give_no_infinite_figure(project, monkeypatch, base, head, word):
    documents = []  # as the tasks return them, before the console would hide an infinity
    monkeypatch.setattr(Console, "document", lambda _, document, *indent: documents.append(document))
    names = [store_run(project.results, night, [entry, case("b", 1)]) for night, entry in enumerate((base, head))]
    for task in ("compare", "explain"):
        project.invoke(task, "--base", names[0], "--head", names[1], "--json", "--fail-on=none").expect(0)
    compared, explained = json.loads(json.dumps(documents, allow_nan=False))
    for found in (compared["verdicts"], explained["cases"]):
        assert [entry["verdict"] for entry in found if entry["case"] == "a"] == [word]


def test_what_a_failed_process_wrote_is_no_improvement(project):
    base, head = [case("all", 5), timed(9, part_of=0)], [case("all", 5, status="failed"), timed(1, part_of=0)]
    assert [v["verdict"] for v in compare(project, base, head, "--json").expect(9).json["verdicts"]] == ["failed"] * 2


@pytest.mark.parametrize(
    ("head", "code", "said"),
    [
        (environment(threads=3), 6, "not comparable: the number of threads is 8 against 3"),
        (environment(python="3.13.1"), 6, "not comparable: Python is 3.11 against 3.13"),
        (environment("other", python="3.13.1"), 9, "; Python is 3.11 against 3.13"),
        (environment(python="3.11.10"), 9, "worse"),
        (environment(cuda="13.0"), 9, "; torch's build is CPU against CUDA 13.0"),
    ],
)
def test_other_circumstances_are_named(project, head, code, said):
    result = compare(project, [timed(1, device="cpu")], [timed(2, device="cpu")], "--json", keys=(environment(), head))
    assert said in result.expect(code).json["verdicts"][0]["reason"]


def test_another_device_is_named_in_a_warning(project):
    on_gpu = {"environment": environment(cuda="13.0")["environment"]}
    result = compare(project, [timed(1, device="cuda")], [timed(50, device="cpu")], keys=(on_gpu, environment()))
    assert "not comparable: the device is CUDA against CPU; torch's build is CUDA 13.0 against CPU" in result.stderr


@pytest.mark.parametrize(("flag", "code"), [("throttled", 0), ("no-cuda-graphs", 9)])
def test_a_flag_excuses_the_head_only_if_it_is_the_machines(project, flag, code):
    compare(project, [timed(1)], [timed(3, flags={flag: "why"})]).expect(code, flag)


def test_an_undecided_slowdown_is_a_warning(project):
    result = compare(project, [timed(10)], [timed(11.2)]).expect(0)
    assert "warning: undecided: s/a (time) looks 12.0% worse, and measuring both in pairs" in result.stderr


def test_a_quiet_history_lets_a_small_change_be_seen(project):
    names = store_nights(project.results, [10] * 20 + [11])
    result = project.invoke("compare", "--base", names[-2], "--head", names[-1], "--json").expect(9)
    assert "given the noise of 20 earlier runs" in result.json["verdicts"][0]["reason"]


def two_metrics(time, memory, better="lower"):
    entry = timed(time)
    return [entry | {"metrics": entry["metrics"] | {"memory": {"unit": "GB", "better": better, "samples": [memory]}}}]


@pytest.mark.parametrize(("flags", "better"), [(["--metric=t*"], "lower"), ([], None)])
def test_a_metric_can_be_left_unjudged(project, flags, better):
    result = compare(project, two_metrics(1, 1), two_metrics(1, 3, better), "--json", *flags)
    assert [verdict["metric"] for verdict in result.expect(0).json["verdicts"]] == ["time"]


def test_a_glob_that_matches_no_metric_is_refused(project):
    result = compare(project, two_metrics(1, 1), two_metrics(1, 3), "--metric=time", "--metric=memroy")
    result.expect(2, "--metric memroy matches none", "memory, time")


def test_markdown_is_all_that_stdout_holds(project):
    result = compare(project, [timed(1)], [timed(2)], "--format=markdown").expect(9)
    assert (result.stdout.startswith("#"), result.stdout.count("| regressed")) == (True, 1)
