"""Histories with random events that are no slowdowns."""

import random

import pytest

from support.histories import case, checked, days_ago, store_run
from support.judged import judged

pytestmark = pytest.mark.in_process
UNITS = {"ms": 1, "s": 1e-3, "us": 1e3}


class Life:
    """A project's nights. Each event method stores one night, and leaves the healthy series as fast as it was."""

    def __init__(self, results, chance):
        self.results, self.chance, self.night, self.unit = results, chance, days_ago(60), "ms"
        self.source = {"repo": "folder", "repo_id": "0" * 40, "branch": "master"}

    def store(self, factor=1.0, ahead=0, source=(), python="/a/bin/python", threads=4, failure=None, **keys):
        self.night += 1
        value = 20 * factor * self.chance.gauss(1, 0.003) * UNITS[self.unit]
        entry = case("a", value, unit=self.unit, **keys) | ({} if failure else {"device": "cpu"})
        environment = {"packages": {}} if failure else {"torch": {"threads": threads}}
        about = {
            "source": self.source | dict(source),
            "request": {"python": python, "cwd": "/w"},
            "environment": environment,
        }
        return store_run(self.results, self.night + ahead, [entry], None, **about, **failure or {})

    def other_factor(self):
        return self.chance.choice([0.4, 2.5])

    def new_unit(self):
        self.unit = self.chance.choice(list(UNITS))
        self.store()

    def new_remote(self):
        self.source["repo"] = f"acme/{self.chance.random()}"
        self.store()

    def renamed_branch(self):
        self.source["branch"] = "main"
        self.store()

    def detached_commit(self):
        self.store(self.other_factor(), source={"branch": None, "sha": "b" * 40, "on_default_branch": False})
        self.store()

    def other_interpreter(self):
        self.store(3, python="/b/bin/python")

    def other_threads(self):
        self.store(0.3, threads=16)

    def stray_value(self):
        self.store(self.chance.choice([0, -1, 1e300]))

    def future_date(self):
        self.store(self.chance.choice([0.5, 1]), ahead=400)

    def failed_case(self):
        self.store(status="failed")

    def failed_build(self):
        self.store(status="failed", failure={"status": "failed", "error": "no wheel"})

    def flagged_run(self):
        self.store(self.other_factor(), flags={"shared": "another process"})


EVENTS = [name for name in vars(Life) if name not in ("store", "other_factor") and not name.startswith("_")]


def changes(project):
    return [verdict for verdict in judged(project)["verdicts"] if verdict["verdict"] in ("regressed", "improved")]


@pytest.mark.parametrize("seed", range(40))
def test_no_event_reads_as_a_change_or_hides_a_slowdown(project, seed):
    life = Life(project.results, chance := random.Random(seed))
    for _ in range(chance.randint(6, 15)):
        life.store()
    for event in chance.choices(EVENTS, k=6):
        getattr(life, event)()
        assert not changes(project), event
        for _ in range(chance.randint(0, 2)):
            life.store()
    slow = life.store(1.3)
    [found] = changes(project)
    assert (found["verdict"], found["since"], found["ratio"]) == ("regressed", slow, pytest.approx(1.3, rel=0.02))
    if seed < 2:
        assert slow in [incident["since"] for incident in checked(project, 9, "--fail-on", "regressed")["incidents"]]
