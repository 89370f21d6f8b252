"""The clock that is locked when none is named."""

import socket

import pytest

from nightbench.machine.tuning import choose_tuning
from nightbench.model.conditions import Clocks
from nightbench.model.driver import LOCKED_CLOCK, Driver, Gpu, Limits
from support.histories import as_run

A100 = "NVIDIA A100-SXM4-80GB"


def chosen(name, reported=None, runs=(), boost=1410):
    limits = Limits({1215: list(range(210, boost + 1, 15))}, boost, reported, None)
    driver = Driver()
    driver.limits = lambda uuid: limits
    return choose_tuning(Gpu(0, "GPU-here", name, None), Clocks(), driver, lambda: runs).sm_mhz


def run(name, clock, flags=(), host="elsewhere", **card):
    gpus = [{"name": name, "uuid": "GPU-there", "tuning": {LOCKED_CLOCK: clock} if clock else {}, **card}]
    return as_run(request={"flags": dict(flags)}, machine={"host": host, "driver": "550", "gpus": gpus})


@pytest.mark.parametrize(
    ("name", "reported", "boost", "clock"),
    [
        (A100, 1275, 1410, 1275),
        ("NVIDIA A100-SXM4-40GB", 1095, 1410, 1095),
        ("NVIDIA A100 80GB PCIe", 1410, 1410, 1050),
        ("Tesla T4", 585, 1590, 585),
        ("NVIDIA H100 80GB HBM3", 1980, 1980, 1485),
        ("NVIDIA RTX A1000", None, 2100, 1575),
    ],
)
def test_it_is_the_same_whether_or_not_the_driver_reports_a_default(name, reported, boost, clock):
    assert chosen(name, reported, boost=boost) == chosen(name, None, boost=boost) == clock


def test_a_history_keeps_the_clock_that_it_began_with():
    assert chosen(A100, runs=[run("Tesla T4", 585), run(A100, None), run(A100, 1050)]) == 1050
    assert chosen("NVIDIA A30", runs=[run("NVIDIA A30", 930)]) == 930
    assert chosen("NVIDIA A30", runs=[run("NVIDIA A30", 930, clock_is_default=True)], reported=1200) == 930


def test_a_clock_that_was_asked_for_is_not_kept():
    asked = [run(A100, 1050, {"clock": "1050"}), run(A100, 1050, clock_is_default=False), run(A100, 900)]
    assert chosen(A100, runs=asked) == 1275


def test_each_runner_keeps_its_own():
    assert chosen(A100, runs=[run(A100, 1275), run(A100, 1050, host=socket.gethostname())]) == 1050
