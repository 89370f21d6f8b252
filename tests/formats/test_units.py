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


@pytest.mark.parametrize(
    ("name", "unit", "better"),
    [
        ("latency_ms", "ms", "lower"),
        ("tok/s", "tok/s", "higher"),
        ("throughput_tok_s", "tok/s", "higher"),
        ("gb_s", "gb/s", "higher"),
        ("load_s", "s", "lower"),
        ("time_per_token_s", "s", "lower"),
        ("time_per_sec", "", None),
        ("tokens_per_s", "", "higher"),
        ("Fwd Speedup (x)", "x", "higher"),
        ("memory bandwidth", "", "higher"),
        ("peak_mem_MB", "MB", "lower"),
        ("time_per_token_ms", "ms", "lower"),
        ("compileTime", "", "lower"),
        ("latency_std", "", None),
        ("timeouts", "", None),
        ("loss", "", None),
        ("Fused (Time (ms))", "ms", "lower"),
        ("mem_available_gb", "gb", None),
        ("free memory", "", None),
        ("time saved (s)", "s", None),
        ("lock_free_push_ns", "ns", "lower"),
        ("peak_mem_bw", "", "higher"),
        ("memory_gb_s", "gb/s", "higher"),
        ("latency_improvement", "", None),
        ("memory reduction", "", None),
        ("reduction_time", "", "lower"),
        ("Mem-Efficient", "", None),
        ("mem_efficient_time", "", "lower"),
        ("ONNX Runtime", "", None),
        ("epoch (min)", "min", "lower"),
        ("build [h]", "h", "lower"),
        ("train_hours", "hours", "lower"),
        ("throughput (min)", "", "higher"),
        ("loss_min", "", None),
        ("tokens_per_min", "", "higher"),
        ("graph_ops", "", None),
        ("ops", "", "higher"),
        ("total_flops", "", None),
        ("tflops_per_gpu", "", "higher"),
        ("mhz_per_cpu", "", None),
        ("SM clock (MHz)", "MHz", None),
        ("ms/iter", "", "lower"),
        ("decode_ms_per_token", "", "lower"),
    ],
)
def test_units_and_directions_are_inferred_only_where_plain(name, unit, better):
    assert (units.unit_in(name), units.direction_of(name, units.unit_in(name))) == (unit, better)
