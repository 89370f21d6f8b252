"""The index follows the records, whatever happens to either."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from nightbench.history import index as module
from nightbench.history import upgrade
from nightbench.history.index import Index
from nightbench.history.store import OpenRun, read_run
from nightbench.model.run import Run
from support.histories import as_case, case, store_run
from support.project import REPOSITORY


@pytest.fixture
def results(tmp_path):
    for night in range(3):
        store_run(tmp_path / "results", night, [case("a", night)])
    return tmp_path / "results"


@pytest.fixture
def reads(monkeypatch):
    """The names of the runs whose records were read."""
    names, read = [], module.read_entry
    monkeypatch.setattr(module, "read_entry", lambda folder: names.append(folder.name) or read(folder))
    return names


def values(results, warn=pytest.fail, may_write=True):
    with closing(Index(results, results.parent / "cache" if may_write else None, warn)) as index:
        return [value for digest in index.digests({head.id for head in index.heads()}) for value in digest.values]


def test_only_new_and_changed_records_are_read_and_removed_ones_are_forgotten(results, reads):
    assert values(results) == [0, 1, 2]
    first, second, _ = sorted(results.glob("2*"))
    shutil.rmtree(first)
    record, before = second / "run.json", (second / "run.json").stat()
    record.write_text(record.read_text().replace('"samples": [1]', '"samples": [7]'))
    os.utime(record, ns=(before.st_atime_ns, before.st_mtime_ns))
    older = store_run(results, -5, [case("a", 9)])
    reads.clear()
    assert values(results) == [9, 7, 2]
    assert sorted(reads) == [older, second.name]


@pytest.mark.parametrize("share", [0, 0.2, 0.5, 0.7, 0.97])
def test_a_damaged_index_is_made_anew(results, reads, share):
    values(results)
    [path] = results.glob(".index/*.sqlite")
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))].ljust(len(content), b"\x07"))
    assert values(results) == [0, 1, 2]


def test_a_damaged_record_is_named_each_time_until_it_is_mended(results):
    values(results)
    record = min(results.glob("2*/run.json"))
    whole = record.read_text()
    for damaged in (whole[:50], json.dumps(json.loads(whole) | {"machine": None})):
        record.write_text(damaged)
        warnings = []
        assert values(results, warnings.append) == values(results, warnings.append) == [1, 2]
        assert [str(record) in warning for warning in warnings] == [True, True]
    record.write_text(whole)
    assert values(results) == [0, 1, 2]


def test_a_run_counts_once_its_process_has_gone(results):
    folder = results / store_run(results, 9, [case("a", 0, status="pending")], status="running")
    run = OpenRun(folder, upgrade.read(Run, folder / "run.json"))
    run.store_case(0, as_case(**case("a", 9)))
    assert values(results) == [0, 1, 2]
    run.release()
    assert (values(results), read_run(folder).status) == ([0, 1, 2, 9], "interrupted")


def test_a_folder_that_cannot_hold_the_index_gets_one_in_the_cache(results, reads):
    (results / ".index").write_text("in the way, even of root")
    assert values(results) == values(results) == [0, 1, 2]
    assert len(reads) == 3
    shutil.rmtree(results.parent / "cache")
    (results.parent / "cache").touch()
    assert values(results) == [0, 1, 2]


def test_a_plan_uses_the_index_and_leaves_it_as_it_is(results, reads):
    values(results)
    store_run(results, 3, [case("a", 3)])
    before = {path: path.read_bytes() for path in results.glob(".index/*")}
    assert (values(results, may_write=False), len(reads)) == ([0, 1, 2, 3], 4)
    assert {path: path.read_bytes() for path in results.glob(".index/*")} == before


def test_writers_at_once_each_see_their_own_run(results):
    def night(number):
        new = results.parent / "new"
        (new / store_run(new, number, [case("a", number)])).rename(results / f"caf\udce9 {number}")
        return number in values(results)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(night, range(3, 11)))
    assert values(results) == list(range(11))


KILLED = """
import os, pathlib, sys
from nightbench.history import index
store, stored = index._store, []
def store_and_die(*arguments):
    stored.append(store(*arguments))
    if len(stored) == 3:
        os.kill(os.getpid(), 9)
index._store, index._BATCH = store_and_die, 2
index.Index(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[1]).parent / "cache", print)
"""


@pytest.mark.slow
def test_a_kill_costs_only_the_batch_that_was_being_written(results, reads):
    process = subprocess.run([sys.executable, "-c", KILLED, results], cwd=REPOSITORY / "bench", check=False)
    assert process.returncode == -signal.SIGKILL
    assert (values(results), len(reads)) == ([0, 1, 2], 1)
