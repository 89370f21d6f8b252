"""The timing core, on a clock of our own."""

import random
import subprocess
import sys
import types

import pytest

from nightbench.worker import sampling, timing
from nightbench.worker.timers import wall_timer
from support.gpus import NOT_SUPPORTED, uuid
from support.project import REPOSITORY


@pytest.fixture
def spend(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    for module in (sampling, timing):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: clock.now, time=lambda: 0))
    monkeypatch.setattr(sampling.gc, "freeze", lambda: None)
    return lambda seconds: setattr(clock, "now", clock.now + seconds)


def test_steady_work_stops_when_tight_and_its_warm_up_and_reset_do_not_count(spend):
    costs = iter([0.02] * 3 + [1e-4] * 100_000)
    timer = wall_timer(lambda: spend(next(costs)), "cpu", reset=lambda: spend(1e-3))
    [seconds], details = sampling.sample([timer], max_seconds=5)
    assert (details["stopped"], seconds) == ("tight", pytest.approx([1e-4] * len(seconds)))


def test_noisy_work_stops_when_the_time_is_spent(spend):
    chance = random.Random(1)
    [seconds], details = sampling.sample([wall_timer(lambda: spend(chance.uniform(0.05, 0.15)), "cpu")], max_seconds=5)
    assert (details["stopped"], details["interval"] > 0.01) == ("time", True)
    assert 5 <= sum(seconds) < 5.15


def test_the_interval_holds_the_true_median_95_times_in_100():
    chance = random.Random(2)
    for count in (10, 30, 200):
        trials = [sorted(chance.lognormvariate(0, 0.01) for _ in range(count)) for _ in range(500)]
        covered = sum(abs(values[count // 2] - 1) <= sampling.relative_interval(values) for values in trials)
        assert 450 <= covered <= 495, "too narrow, or so wide that it says nothing"


def test_energy_is_read_from_the_named_card_and_is_none_where_unsupported(project, gpus):
    gpus.set(1, energy=2500)
    gpus.fail(0, "GetTotalEnergyConsumption", NOT_SUPPORTED)
    script = """if True:
        import os, sys
        from nightbench.worker.timing import joules_counter
        for card in sys.argv[1:]:
            os.environ["CUDA_VISIBLE_DEVICES"] = card
            read = joules_counter()
            print(read and read())
    """
    env = project.env | {"PYTHONPATH": str(REPOSITORY / "bench")}
    printed = subprocess.check_output([sys.executable, "-c", script, uuid(1), uuid(0)], env=env, text=True)
    assert printed.split() == ["2.5", "None"]
