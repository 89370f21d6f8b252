"""Recurring stalls count and stray pauses do not, on seeded samples."""

import random
import statistics

import pytest

from nightbench.worker.sampling import Stalls, drift
from nightbench.worker.timers import Reading


def noisy(costs, seed=0):
    chance = random.Random(seed)
    return [Reading(cost * chance.lognormvariate(0, 0.03)) for cost in costs]


@pytest.mark.parametrize(
    "costs",
    [
        [6 + 100 * (call % 8 == 7) for call in range(64)],
        [6 + 1000 * (call % 100 == 99) for call in range(300)],
        [8 + 4 * (call % 2) for call in range(100)],
        [6 + 16 * (call % 50 < 20) for call in range(160)],
        [6 + 60 * (random.Random(call).random() < 0.1) for call in range(100)],
    ],
    ids=["every eighth", "every hundredth", "slight and rhythmic", "in bursts", "at random"],
)
def test_the_median_is_the_mean_cost_where_stalls_recur(costs):
    stalls = Stalls(readings := noisy(costs))
    assert statistics.median(stalls.spread()) == pytest.approx(statistics.mean(costs), rel=0.03)
    found = stalls.details()["stalls"]
    again = [found["samples"].get(str(at), x - found["seconds_per_call"]) for at, x in enumerate(stalls.spread())]
    assert again == pytest.approx([reading.seconds for reading in readings])


@pytest.mark.parametrize("seed", range(20))
def test_stray_pauses_waits_for_a_core_and_a_change_of_pace_are_neither_stalls_nor_drift(seed):
    chance = random.Random(seed)
    step, pauses = chance.randrange(200), chance.sample(range(200), 2)
    readings = noisy((6 * (1.7 if call > step else 1) + 900 * (call in pauses) for call in range(200)), seed)
    for place in chance.sample(range(200), 30):
        readings[place] = Reading(readings[place].seconds + 40, waited=40)
    seconds = [reading.seconds for reading in readings]
    assert (Stalls(readings).spread(), drift(seconds)) == (seconds, None)


def test_one_large_stall_is_waited_for_until_it_is_overdue():
    assert Stalls(noisy([6] * 20 + [900] + [6] * 20)).may_recur(warm_up_samples=10)
    assert not Stalls(noisy([6] * 20 + [900] + [6] * 50)).may_recur(warm_up_samples=10)


@pytest.mark.parametrize(("order", "word"), [(1, "slower"), (-1, "quicker")])
@pytest.mark.parametrize("count", [8, 125])
def test_a_steady_change_is_drift(order, word, count):
    readings = noisy([0.015 + 0.05 * call / count for call in range(count)][::order])
    assert word in drift([reading.seconds for reading in readings])
