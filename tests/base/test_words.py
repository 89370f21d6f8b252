import pytest

from nightbench.base.words import amount, counted, listed


@pytest.mark.parametrize("expected", ["0 cases", "1 case", "2 cases"])
def test_only_one_is_singular(expected):
    assert counted(int(expected[0]), "case") == expected


@pytest.mark.parametrize(
    ("noun", "plural"),
    [("process", "processes"), ("nightly", "nightlies"), ("day", "days"), ("old series", "old series")],
)
def test_plurals(noun, plural):
    assert counted(3, noun) == f"3 {plural}"


@pytest.mark.parametrize(
    ("value", "unit", "expected"),
    [(0.00025, "GB", "0.25 MB"), (0, "GB", "0 MB"), (0.002, "GB/call", "2 MB/call"), (1.3, "GB", "1.3 GB")],
)
def test_less_than_a_gigabyte_is_written_in_megabytes(value, unit, expected):
    assert amount(value, unit) == expected


def test_a_long_list_says_how_many_it_leaves_out():
    assert listed("abc", 3) == "a, b, c"
    assert listed(iter("abcdefg"), 3, "; ") == "a; b; c and 4 more"
    assert listed([], 3) == ""
