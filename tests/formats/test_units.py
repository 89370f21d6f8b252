"""The table of units."""

import pytest

from nightbench.model import units


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("ms", "s", 1e-3),
        ("Minutes", "µs", 6e7),
        ("ns/iter", "us", 1e-3),
        ("ms/token", "s/tok", 1e-3),
        ("GiB", "MB", 1073.741824),
        ("mb", "Megabytes", 1),
        ("GB/s", "bytes per second", 1e9),
        ("tokens/s", "tok/min", 60),
        ("TFLOPS", "GFLOP/s", 1000),
        ("widgets", "Widgets", 1),
        ("", "", 1),
    ],
)
def test_units_of_one_quantity_convert_both_ways(old, new, expected):
    assert (units.factor(old, new), 1 / units.factor(new, old)) == pytest.approx((expected, expected))


@pytest.mark.parametrize(
    ("old", "new"), [("ms", "MB"), ("ms", "ops/s"), ("ms/token", "ms"), ("Gb/s", "GB/s"), ("tok/s", "req/s"), ("", "s")]
)
def test_other_units_do_not(old, new):
    assert units.factor(old, new) is None
