"""A history in a bucket of a real S3 server: its mirror, and the index that it keeps for fresh runners."""

import json
import shutil
import signal

import pytest
from botocore.exceptions import ClientError

from nightbench.stores import s3
from support.histories import case, store_nights, store_run
from support.project import Project, wait_until
from support.s3 import READER, Tally

pytestmark = [pytest.mark.in_process, pytest.mark.slow, pytest.mark.xdist_group("s3")]


@pytest.fixture
def made(project, bucket):
    """A folder for runs that `fill` then puts into the bucket, as an earlier release would."""
    project.env["NIGHTBENCH_RESULTS"] = f"{bucket.url}/runs"
    return project.folder / "made"


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(s3.S3Store, "_all_files_if_few", lambda *_: None)


def fill(bucket, made):
    for path in (path for path in made.rglob("*") if path.is_file()):
        bucket.put(f"runs/{path.relative_to(made)}", path.read_bytes())
    shutil.rmtree(made)


def listed(project):
    return {run["id"]: run["status"] for run in project.invoke("runs", "--json").expect(0).json["runs"]}


def packs(bucket):
    return [key for key in bucket.names() if "/.index/" in key]


@pytest.mark.usefixtures("size")
def test_a_deleted_run_counts_on_no_runner_and_stays_in_the_mirror(project, bucket, made):
    oldest, *kept, newest = store_nights(made, [10] * 19 + [30])
    (made / newest / "setup.log").touch()
    fill(bucket, made)
    project.invoke("runs").expect(0)
    [mirror] = project.cache.glob("results/*")
    unsent = store_run(mirror, -1, [case("a", 10, log="cases/log.txt")])
    for name in (oldest, newest):
        bucket.delete(f"runs/{name}/run.json")
    bucket.delete(f"runs/{oldest}/")  # unlike S3, this server goes on listing an empty folder for a while
    project.invoke("check").expect(0, "lacks 2 runs", oldest, newest)
    assert list(listed(project)) == [unsent, oldest, *kept, newest]
    shutil.rmtree(project.cache)
    assert list(listed(project)) == kept


def test_a_run_that_was_resumed_here_outlives_the_buckets_copy(project, bucket, made):
    name = store_run(made, 0, [case("a", 1, status="pending")], status="interrupted")
    fill(bucket, made)
    assert listed(project) == {name: "interrupted"}
    [record] = project.cache.glob("results/*/*/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"status": "ok", "resumed": ["today"]}))
    bucket.put(f"runs/{name}/run.json", bucket.read(f"runs/{name}/run.json") + b"\n")
    assert listed(project) == {name: "ok"}
    bucket.delete(f"runs/{name}/run.json")
    assert listed(project) == {name: "ok"}


@pytest.mark.usefixtures("size")
def test_a_run_that_was_resumed_elsewhere_replaces_its_entry(project, bucket, made):
    first, *_ = store_nights(made, [10] * 20, status="interrupted")
    fill(bucket, made)
    listed(project)
    store_run(made, 0, [case("a", 10)], resumed=["today"])
    project.invoke("upload", "--run", made / first, "--to", f"{bucket.url}/runs").expect(0)
    shutil.rmtree(project.cache)
    assert listed(project)[first] == "ok"


@pytest.mark.usefixtures("size")
@pytest.mark.parametrize("size", ["large"], indirect=True)
def test_a_fresh_runner_gets_runs_and_notes_in_a_few_requests(project, bucket, made):
    for week in range(4):
        names = store_nights(made, [10] * 6 + [20 if week == 3 else 10], start=7 * week)
        for name in names:
            (made / "triage").mkdir(exist_ok=True)
            note = {"format": 2, "subject": name, "number": 1, "content": {}}
            (made / "triage" / f"{name}.json").write_text(json.dumps(note))
        fill(bucket, made)
        listed(project)
    expected = project.invoke("check", "--json").expect(9).json
    assert len(packs(bucket)) <= 2
    shutil.rmtree(project.cache)
    with Tally(bucket.server) as tally:
        project.env |= bucket.server.variables(READER) | {"AWS_ENDPOINT_URL": tally.url}
        assert project.invoke("check", "--json").expect(9).json == expected
        assert 0 < tally.requests <= 20
        assert len(list(project.cache.glob("results/*/triage/*.json"))) == 28
        assert project.invoke("runs", "--run", "latest", "--json").expect(0).json["id"] == names[-1]
        project.invoke("compare", "--base", names[0], "--head", names[1]).expect(0)


def test_a_damaged_pack_is_replaced_and_a_reader_needs_none(project, bucket, made):
    names = store_nights(made, [10] * 8)
    fill(bucket, made)
    listed(project)
    [damaged] = packs(bucket)
    bucket.put(damaged, bucket.read(damaged).replace(b"nightly", b"nightlx"))
    for variables, is_kept in ((bucket.server.variables(READER), True), (bucket.server.variables(), False)):
        shutil.rmtree(project.cache)
        project.env |= variables
        assert list(listed(project)) == names
        assert [key == damaged for key in packs(bucket)] == [is_kept]


def test_odd_file_names_arrive_and_come_back(project, bucket, made):
    name = store_run(made, 0, [case("a", 1)])
    odd = ["caf\udce9.txt", "caf\udce8.txt", "a\\b", "a", "line\nbreak", "100% + #1?", "\udcff" * 255, "x.partial"]
    for number, file in enumerate(odd):
        (made / name / file).write_text(str(number))
    project.invoke("upload", "--run", made / name, "--to", f"{bucket.url}/runs", "--json").expect(0)
    project.invoke("upload", "--to", "copy").expect(0)
    copies = [path for path in (project.root / "copy" / name).iterdir() if path.name != "run.json"]
    assert sorted(int(path.read_text()) for path in copies) == list(range(len(odd)))


def test_a_refused_abort_is_a_warning_that_names_the_lifecycle_rule(project, bucket, made, monkeypatch):
    def refuse(**_):
        raise ClientError({"Error": {"Code": "AccessDenied"}}, "AbortMultipartUpload")

    monkeypatch.setattr(s3.S3Store, "_client", bucket.server.client)
    monkeypatch.setattr(bucket.server.client, "abort_multipart_upload", refuse)
    folder = made / store_run(made, 0, [case("a", 1)])
    project.invoke("upload", "--run", folder, "--to", bucket.url).expect(0, "AbortIncompleteMultipartUpload")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_a_download_and_leaves_no_part_of_it(project, bucket, made, number):
    (made / store_run(made, 0, [case("a", 1)]) / "trace.json").write_bytes(bytes(20_000_000))
    fill(bucket, made)
    with Tally(bucket.server) as tally:
        project.env["AWS_ENDPOINT_URL"], tally.pause = tally.url, 0.05
        process = Project.start(project, "invoke", "upload", "--to", "copy")
        wait_until(lambda: tally.bytes > 300_000)
        process.send_signal(number)
        project.finish(process)
        assert tally.bytes < 15_000_000
    wait_until(lambda: not list(project.cache.rglob("*.partial")), 20)
