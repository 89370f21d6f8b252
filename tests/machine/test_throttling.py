"""The rule for `throttled`, on made-up samples a quarter of a second apart."""

import random

import pytest

from nightbench.machine.watch import Moment, judge_speed
from nightbench.model.driver import POWER_CAP, Sensors

CAP, HOT = (POWER_CAP,), ("software thermal slowdown",)


def samples(*stretches):
    """Each stretch is its seconds, its clock and its slowdowns. The lowest clock means idle."""
    sensors = [
        Sensors(sm_mhz=mhz, slowdowns=slowdowns, idle=mhz == 210)
        for seconds, mhz, slowdowns in stretches
        for _ in range(round(seconds * 4))
    ]
    return [Moment(count / 4, each, 0 if each.idle else 99) for count, each in enumerate(sensors)]


@pytest.mark.parametrize(
    ("stretches", "timed", "words"),
    [
        (
            [(2, 1275, ()), (3, 700, ())],
            [[2, 5]],
            "no reason given in 12 of 12 samples, at 700 MHz instead of the 1275",
        ),
        ([(60, 1275, ()), (2, 1005, CAP)], [[60, 62]], "power cap in 8 of 8"),
        ([(5, 1275, CAP)], [[1, 5]], None),
        ([(1, 1275, ()), (0.25, 600, HOT), (4, 1275, ())], [[2, 5]], None),
        ([(30, 900, CAP), (4, 1275, ())], [[30, 34]], None),
        ([(9, 210, ()), (3, 1275, ()), (9, 210, ())], [], None),
        ([(1, 1275, ()), (0.25, 600, HOT), (1, 1275, ())], [], None),
        ([(60, 210, ()), (2, 1275, ()), (2, 900, CAP)], [], "power cap in 8 of 16"),
        ([(4, 900, ())], [[1.01, 1.02], [2.01, 2.02]], "at 900 MHz"),
    ],
    ids="silent-fall after-autotuning cap-at-full-clock hot-set-up capped-set-up idle blip command turns".split(),  # noqa: SIM905
)
def test_a_locked_card_is_judged_by_its_clock_while_the_case_is_timed(stretches, timed, words):
    throttled = judge_speed(samples(*stretches), timed, 1275, None)[1]
    assert words in throttled if words else throttled is None


@pytest.mark.parametrize(
    ("stretches", "usual", "words"),
    [
        ([(0.5, 1590, ()), (5, 900, CAP)], None, None),
        ([(30, 1590, ()), (5, 900, CAP)], 910, None),
        ([(5, 820, CAP)], 900, "instead of the 900 that is usual"),
        ([(5, 1410, ()), (5, 700, ())], None, "instead of the 1410 that it reached"),
        ([(5, 1100, HOT)], None, "thermal"),
        ([(5, 1100, HOT)], 1100, None),
    ],
)
def test_an_unlocked_card_is_judged_against_its_own_clock(stretches, usual, words):
    moments = samples(*stretches)
    throttled = judge_speed(moments, [[moments[-1].at - 4.8, moments[-1].at]], None, usual)[1]
    assert words in throttled if words else throttled is None


def test_a_brake_counts_whatever_the_clock_reads():
    braked = Sensors(sm_mhz=1275, slowdowns=("power brake",), braked=True)
    assert judge_speed([Moment(at, braked, 99) for at in range(5)], [], 1275, None)[1].startswith("power brake")


def test_a_card_that_wanders_about_its_usual_clock_is_seldom_flagged():
    noise = random.Random(0)
    nights = [samples(*((0.25, round(noise.gauss(950, 50)), CAP) for _ in range(20))) for _ in range(200)]
    assert sum(bool(judge_speed(night, [[0, 5]], None, 950)[1]) for night in nights) <= 2
    assert all(judge_speed(night, [[0, 5]], None, 1100)[1] for night in nights)
