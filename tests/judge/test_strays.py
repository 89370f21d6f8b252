"""Which values of a series are no measurements."""

from nightbench.judge.baseline import _strays


def test_return_codes_after_a_history_of_times_are_strays_but_a_signed_overhead_is_not():
    assert _strays([40.0] * 6 + [-1, -9, -11], is_time=True, better="lower") == {6, 7, 8}
    assert _strays([0.4, -0.2, 0.1, -0.3, 0.2, -0.1], is_time=True, better="lower") == set()
