"""Time spent in line for a core is left out of a pair, and only where it certainly was not the case's own."""

import math
import threading
import time

import pytest

from nightbench.judge.pairs import Pairs, Process
from nightbench.worker import timers
from support.histories import as_case

pytestmark = pytest.mark.skipif(not timers.has_thread_clock(), reason="this kernel counts a thread's time coarsely")


def compute(seconds=0.002):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def in_a_thread():
    (thread := threading.Thread(target=compute)).start()
    thread.join()


@pytest.mark.parametrize(("work", "reset"), [(lambda: time.sleep(0.002), None), (in_a_thread, None), (int, compute)])
def test_work_that_sleeps_or_has_help_or_is_mostly_reset_keeps_its_wall_time(work, reset):
    with timers.reader_of(timers.wall_timer(work, "cpu", reset)) as read:
        readings = [read(1) for _ in range(5)]
    assert (timers.running_shares(readings), [reading.running_share for reading in readings]) == ({}, [None] * 5)


def test_a_thread_that_ran_for_a_quarter_of_its_sample_says_so(monkeypatch):
    clocks = {"perf_counter": 0.0, "thread_time": 0.0, "process_time": 0.0}
    monkeypatch.setattr(timers, "time", type("Clocks", (), {name: lambda n=name: clocks[n] for name in clocks}))
    monkeypatch.setattr(timers, "has_thread_clock", lambda: True)
    monkeypatch.setattr(timers, "_times_blocked", lambda: 0)
    with timers.reader_of(lambda calls: clocks.update(perf_counter=8, thread_time=2, process_time=2) or 4) as read:
        reading = read(2)
    assert (reading, timers.running_shares([reading])) == ((4, 3, 0.25, None), {"running_share": [0.25]})


@pytest.mark.parametrize(("base_shares", "ratio"), [([1.0], 1.1), (None, 4.4)])
def test_the_shares_count_only_where_both_sides_have_them(base_shares, ratio):
    def side(milliseconds, shares, power):
        return [Process(as_case(pair=0, details={"turns": [1], "running_share": shares}), [milliseconds**power], power)]

    for power, better in ((1, "lower"), (-1, "higher")):
        pairs = Pairs.of([side(10, base_shares, power), side(44, [0.25], power)], better, 0.02, 0.02)
        assert pairs.differences == [pytest.approx(math.log(ratio))]
