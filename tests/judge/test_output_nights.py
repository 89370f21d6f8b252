"""`check` on outputs from night to night."""

import random

import pytest

from support.fingerprinting import output_of
from support.histories import case, checked, days_ago, store_run

pytestmark = pytest.mark.in_process


class Nights:
    def __init__(self, project):
        self.project, self.runs = project, []

    def add(self, *values, time=10, draws="", flags=(), **keys):
        """`...` is a run without a fingerprint."""
        for value in values:
            output = {} if value is ... else {"output": output_of(value, draws=draws).as_json()}
            night = days_ago(2) + len(self.runs) / 50
            self.runs.append(
                store_run(self.project.results, night, [case("a", time, flags=dict(flags), **output)], **keys)
            )

    def check(self, code, *flags):
        found = checked(self.project, code, *flags)
        return next((verdict for verdict in found["verdicts"] if verdict["metric"] == "output"), {}), found


@pytest.fixture
def nights(project):
    return Nights(project)


@pytest.mark.parametrize(
    ("values", "word", "since"),
    [
        ([..., ..., ...], None, None),
        ([None, None], None, None),
        ([..., ..., 1.0], "inconclusive", None),
        ([..., 1.0, 1.0000001, 1.0], "same", None),
        ([None, None, 1.0, 1.0], "same", None),
        ([1.0, 1.0, 2.0], "changed", 2),
        ([1.0, 1.0, None], "changed", 2),
        ([1.0, 1.0, *[2.0] * 40], "changed", 2),
        ([1.0, 1.0, 2.0, 1.0], "same", None),
        ([1.0, 2.0], "inconclusive", None),
        ([1.0, 2.0, 2.0], "changed", 1),
        ([1.0, 1.01, 0.99, 1.02, 0.98, 1.015], "same", None),
        ([1.0, 1.01, 0.99, 1.02, 0.98, 2.0], "changed", 5),
    ],
)
def test_the_night_on_which_an_output_changed(nights, values, word, since):
    nights.add(*values)
    verdict, _ = nights.check(9 if word == "changed" else 0)
    assert (verdict.get("verdict"), verdict.get("since")) == (word, since and nights.runs[since])


def test_an_output_that_varies_is_blamed_on_no_night(nights):
    chance = random.Random(1)
    for _ in range(25):
        nights.add(chance.gauss(1, 0.1))
        nights.check(0)


def test_a_change_lasts_until_it_is_accepted_and_then_the_next_one_counts(nights, project):
    nights.add(1.0, 1.0, 2.0)
    [incident] = nights.check(9, "--metric=output")[1]["incidents"]
    assert (incident["kind"], incident["last_good"]) == ("changed", nights.runs[1])
    nights.check(0, "--metric=time")
    nights.check(0, "--fail-on=regressed,failed,missing")
    project.invoke("check", "--accept", incident["id"]).expect(0, "is 2 instead of 1", "Accepted: 1")
    assert nights.check(0)[0]["verdict"] == "same"
    nights.add(1.0)
    assert nights.check(9)[0]["since"] == nights.runs[-1]


def test_a_stored_change_outlasts_the_runs_that_are_read_and_ends_with_its_mend(nights):
    nights.add(1.0, 1.0, 2.0)
    nights.check(9)
    nights.add(*(2 + night * 1e-6 for night in range(20)))
    assert nights.check(9)[0]["since"] == nights.runs[2]
    nights.add(1.0000001)
    assert nights.check(0)[1]["incidents"] == []
    nights.add(1.0)
    nights.check(0)
    nights.add(2.0)
    assert nights.check(9)[0]["since"] == nights.runs[-1]


def test_a_change_ends_when_the_suite_no_longer_judges_the_output(nights):
    nights.add(1.0, 1.0, 2.0)
    nights.check(9)
    nights.add(...)
    nights.check(0)


@pytest.mark.parametrize("flag", ["busy", "drifting"])
def test_no_flag_hides_a_changed_output(nights, flag):
    nights.add(*[1.0] * 8, 2.0, flags={flag: "always"})
    nights.check(9)


def test_a_branch_is_held_to_the_default_branch(nights):
    nights.add(1.0, 1.0)
    nights.add(2.0, branch="work")
    nights.check(9)
    nights.add(1.0, branch="work")
    nights.check(0)


def test_other_random_numbers_are_no_proof_of_a_change(nights):
    nights.add(1.0, 1.0, draws="eager")
    nights.add(1.1, draws="compiled")
    assert "other random numbers" in nights.check(0)[0]["reason"]
    nights.add(1.2, draws="compiled")
    nights.check(9)


def test_a_quicker_night_with_another_output_has_not_improved(nights):
    nights.add(*[1.0] * 8)
    nights.add(2.0, time=5)
    assert [verdict["verdict"] for verdict in nights.check(9)[1]["verdicts"]] == ["inconclusive", "changed"]


def memory(peak, growth=0, **keys):
    metrics = {"peak memory": ("GB", peak, keys), "memory growth": ("MB/call", growth, {})}
    found = {name: {"unit": u, "better": "lower", "samples": [v], **more} for name, (u, v, more) in metrics.items()}
    return [case("a", 1, metrics=found)]


def test_a_peak_that_is_measured_in_another_way_starts_afresh_and_a_leak_is_found_and_mended(project):
    def add(start, *nights):
        return [store_run(project.results, days_ago(2) + (start + n) / 50, cases) for n, cases in enumerate(nights)]

    old, *_, new = add(0, *[memory(0.25)] * 8, memory(0.02, basis="call"))
    assert "measured in another way" in checked(project, 0)["verdicts"][0]["reason"]
    project.invoke("compare", f"--base={old}", f"--head={new}").expect(0, "measured in another way")
    add(9, *[memory(0.02, basis="call")] * 7, *[memory(0.028, 2, basis="call")] * 2)
    assert [verdict["verdict"] for verdict in checked(project, 9)["verdicts"]] == ["regressed"] * 2
    add(18, *[memory(0.028, 2, basis="call")] * 20, memory(0.02, basis="call"))
    checked(project, 0)
