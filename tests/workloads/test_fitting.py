"""A case's dtype and version, which depend on the device and decide its series."""

import pytest

from nightbench.measure.cases import pending_record
from support.fitted import cases_on


def series_on(card, suite, *assignments):
    return [(pending_record(case).key, case.version) for case in cases_on(card, suite, *assignments)]


@pytest.mark.parametrize("suite", ["llama", "micro"])
@pytest.mark.parametrize(
    ("card", "dtype"), [("cpu", "bfloat16"), ("V100", "float16"), ("T4", "float16"), ("A100", "bfloat16")]
)
def test_auto_is_the_series_of_the_dtype_that_it_chose(suite, card, dtype):
    assert series_on(card, suite) == series_on(card, suite, f"dtype={dtype}")


def test_a_dtype_that_was_asked_for_stays():
    assert {case.params["dtype"] for case in cases_on("T4", "micro", "dtype=bfloat16")} == {"bfloat16"}


def test_only_takes_the_name_that_a_case_had_on_an_old_card():
    title = "micro/linear-256x1024x1024-float16-default-int8wo"
    assert [case.title for case in cases_on("T4", "micro", only=[title])] == [
        title.replace("int8wo", "baseline"),
        title,
    ]


@pytest.mark.parametrize(
    ("asked", "on_a_cpu", "on_a_card"),
    [
        ("llama compile=false", 1, 1),
        ("llama compile=true", 2, 2),
        ("llama compile=true matvec=reduction", 2, 1),
        ("llama compile=true matvec=linear", 1, 1),
        ("micro", 1, 2),
        ("dynamo", 1, 2),
        ("llm-perf", 1, 1),
    ],
)
def test_a_version_rises_only_where_the_numbers_moved(asked, on_a_cpu, on_a_card):
    versions = [{case.version for case in cases_on(card, *asked.split())} for card in ("cpu", "A100")]
    assert versions == [{on_a_cpu}, {on_a_card}]
