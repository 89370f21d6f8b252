"""The table of `check --csv`: the order of its runs, and its dates."""

import pytest

from nightbench.base.errors import BadInput
from nightbench.formats.history_csv import read_series_table


@pytest.fixture
def rows_of(tmp_path):
    def read(runs, date=""):
        lines = (f"a;{run};{date};{value};lower\n" for value, run in enumerate(runs.split(), 1))
        (path := tmp_path / "h.csv").write_text("series;run;date;value;better\n" + "".join(lines))
        [series] = read_series_table(path)
        return series.rows

    return read


@pytest.mark.parametrize(
    "runs", ["2 9 10 13", "2.1 2.2 2.9 2.10 2.13", "v2.9.1 v2.10.0rc1 v2.10.0", "2026-9-30 2026-10-01T02:00:00Z"]
)
def test_runs_come_oldest_first(rows_of, runs):
    ordered = runs.split()
    for written in (ordered, ordered[::-1]):
        assert [row.run for row in rows_of(" ".join(written))] == ordered


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ("2.10 2.13 2.2 2.9", "sorted as decimals"),
        ("0.25 0.5 0.75", "sorted as decimals"),
        ("30.11.2026 01.12.2026", "line 2: .*'30.11.2026'"),
        ("1 2026-12-01", "line 3: 'run' gives the order"),
        ("2,9 2,10", "line 2: 'run' gives the order"),
    ],
)
def test_runs_whose_order_is_in_doubt_are_refused(rows_of, runs, message):
    with pytest.raises(BadInput, match=message):
        rows_of(runs)


@pytest.mark.parametrize("date", ["2026-12-01", "2026/12/1", "20261201", "2026-12-01 00:00:00 UTC", "1796083200"])
def test_dates_that_can_mean_one_day_only_are_read(rows_of, date):
    assert rows_of("1", date)[0].date.isoformat() == "2026-12-01T00:00:00+00:00"


@pytest.mark.parametrize("date", ["01/12/2026", "1 Dec 2026", "46357", "46357.5", "2026-13-01"])
def test_other_dates_are_refused_by_name(rows_of, date):
    with pytest.raises(BadInput, match=f"line 2: the date '{date}' is not"):
        rows_of("1", date)
