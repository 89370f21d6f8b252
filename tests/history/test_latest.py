"""Which run `latest` is, and what it costs."""

from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from nightbench.history.store import find_run, new_id
from nightbench.model.dates import newest_run
from support.histories import case, store_run

NOW = datetime.now(UTC)


def test_a_run_from_the_future_or_a_damaged_one_is_not_the_latest(tmp_path):
    future = store_run(tmp_path, 0, [], started=(NOW + timedelta(days=365)).isoformat())
    assert find_run("latest", tmp_path).name == future
    right = store_run(tmp_path, -2, [case("a", 1)])
    store_run(tmp_path, 100_000, [])
    (tmp_path / store_run(tmp_path, -1, []) / "run.json").write_text("{")
    assert find_run("latest", tmp_path).name == right


@given(st.lists(st.tuples(st.integers(0, 300), st.booleans()), min_size=1, unique_by=lambda run: run[0]))
def test_the_newest_is_found_whatever_its_folder_is_called(runs):
    starts = {NOW - timedelta(seconds=age): has_id for age, has_id in runs}
    dates = {new_id("a", start) if has_id else f"copy {start}": start.isoformat() for start, has_id in starts.items()}
    assert dates[newest_run([*dates, "accepted"], dates.get)] == max(starts).isoformat()


def test_of_a_year_only_one_record_is_read():
    dates, asked = {new_id("a", day): day.isoformat() for day in (NOW - timedelta(n) for n in range(365))}, []
    assert [newest_run(dates, lambda name: asked.append(name) or dates[name])] == asked == [max(dates)]
