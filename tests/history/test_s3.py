"""Uploads to a real S3 server, read back."""

import gzip
import json
import shutil

import pytest
from botocore.exceptions import ClientError

from nightbench.stores.base import Item
from nightbench.stores.s3 import S3Store
from support.s3 import READER, WRITER, Tally

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]

ACTIONS = {"GITHUB_REPOSITORY": "acme/lib", "GITHUB_RUN_ID": "77", "GITHUB_RUN_ATTEMPT": "2", "GITHUB_SHA": "abc"}
SCRIPT = """
    import os, pathlib, signal, sys, time
    if sys.argv[2] == "stop" and not os.path.exists("stopped"):
        open("stopped", "w").close()
        os.kill(int(pathlib.Path("host").read_text()), signal.SIGTERM)
        time.sleep(60)
    pathlib.Path(sys.argv[1], "out.json").write_text('{"latency_ms": 2.5, "broken_ms": NaN}')
    sys.exit(sys.argv[2] == "fail")
"""


def suite(project, *kinds):
    return project.script_suite(
        "mine", SCRIPT, ["{out}", "{kind}"], results="*.json", matrix={"kind": list(kinds or ["fine"])}
    )


def rows(bucket, key):
    return [json.loads(line) for line in gzip.decompress(bucket.read(key)).splitlines()]


@pytest.mark.in_process
def test_v3_has_the_databases_keys_and_only_good_numbers_once(project, bucket):
    project.env |= ACTIONS | {"GITHUB_REF": "refs/heads/main"}
    url = f"{bucket.url}#format=v3"
    run = project.bench(*suite(project, "fine", "fail"), "--upload", url, "--job-id", "5", "--json").expect(6).json
    key = f"v3/acme/lib/77/5/{run['id']}.json"
    assert bucket.names() == [key]
    assert (bucket.get(key)["ContentEncoding"], bucket.get(key)["ContentType"]) == ("gzip", "application/json")
    first, wall = rows(bucket, key)
    assert (first["metric"]["name"], first["metric"]["benchmark_values"]) == ("latency_ms", [2.5])
    assert (wall["model"]["name"], wall["head_branch"], wall["head_sha"], wall["run_attempt"]) == (
        "kind=fine",
        "main",
        "abc",
        2,
    )
    project.env["GITHUB_RUN_ID"] = "78"
    project.invoke("upload", "--to", url, "--job-id", "5").expect(0, "already there")
    project.env |= bucket.server.variables(WRITER)
    project.invoke("upload", "--to", url, "--job-id", "5").expect(0, "already there")
    assert bucket.names() == [key]


def test_what_a_resume_adds_repeats_no_row(project, bucket):
    process = project.start("invoke", "bench", "--python", "python3", *suite(project, "fine", "stop"))
    project.write("suites/host", str(process.pid))
    project.finish(process).expect(143)
    project.invoke("upload", "--to", bucket.url, "--format", "v3").expect(0, "files sent: 1")
    project.invoke("bench", "--resume", "latest", "--upload", f"{bucket.url}#format=v3").expect(0, "files sent: 1")
    published = [row for key in bucket.names() for row in rows(bucket, key)]
    assert sorted(row["model"]["name"] for row in published) == ["kind=fine"] * 2 + ["kind=stop"] * 2
    assert len({row["job_id"] for row in published} - {0}) == 1


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("variables", "name", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "not-the-secret"}, None, "the secret key is wrong"),
        ({"AWS_ACCESS_KEY_ID": "nobody"}, None, "the access key is unknown"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, None, "no credentials were found"),
        ({"AWS_ACCESS_KEY_ID": READER[0], "AWS_SECRET_ACCESS_KEY": READER[1]}, None, "access is denied"),
        ({}, "no-such-bucket", "the bucket does not exist"),
    ],
)
def test_a_bad_key_or_bucket_is_found_before_the_benchmark(project, bucket, variables, name, message):
    project.env |= variables
    project.bench(*suite(project), "--upload", f"s3://{name or bucket.name}/runs").expect(7, message)
    assert not project.results.exists()
    assert bucket.names() == []


@pytest.mark.in_process
def test_a_server_that_stops_half_way_costs_exit_7_and_the_repeat_sends_the_rest(project, bucket):
    script = "import sys\nfor n in range(60): open(f'{sys.argv[1]}/{n}.txt', 'w').write(str(n))"
    run = project.bench(*project.script_suite("many", script, ["{out}"]), "--json").expect(0).json
    with Tally(bucket.server) as tally:
        project.env |= {"AWS_ENDPOINT_URL": tally.url, "AWS_MAX_ATTEMPTS": "2"}
        tally.stops_after = 60
        project.invoke("upload", "--to", bucket.url).expect(7, "The run is safe")
    arrived = bucket.names()
    assert 10 < len(arrived) < 60
    assert f"{run['id']}/run.json" not in arrived
    project.env |= bucket.server.variables()
    project.invoke("upload", "--to", bucket.url).expect(0, f"files sent: {63 - len(arrived)}")
    assert json.loads(bucket.read(f"{run['id']}/run.json")) == run
    assert all(bucket.read(key) == key.rpartition("/")[2][:-4].encode() for key in bucket.names() if "/out/" in key)


@pytest.mark.in_process
def test_a_bucket_is_the_history_of_runners_that_keep_no_disk(project, bucket):
    project.env["NIGHTBENCH_RESULTS"] = f"{bucket.url}/history"
    run = project.bench(*suite(project), "--json").expect(0).json
    shutil.rmtree(project.cache)
    project.invoke("upload", "--run", "latest", "--to", "copy").expect(0)
    assert (project.root / "copy" / run["id"] / run["cases"][0]["log"]).is_file()
    assert not project.results.exists()
    before = bucket.names()
    project.invoke("upload", "--to", f"{bucket.url}/other", "--plan").expect(
        0, f"{bucket.url}/other/{run['id']}/run.json ("
    )
    assert bucket.names() == before


@pytest.mark.in_process
def test_torchbench_csv_keeps_its_layout_drops_zero_rows_and_overwrites_no_cell(project, bucket):
    project.env |= ACTIONS
    script = """
        import pathlib, sys
        rows = f"dev,name,batch_size,speedup\\ncpu,good,1,{sys.argv[2]}\\n"
        pathlib.Path(sys.argv[1], "optim_a.csv").write_text(rows + "cpu,bad,0,0\\n")
        pathlib.Path(sys.argv[1], "other.csv").write_text(rows)
    """
    url = f"{bucket.url}/torchbench-csv#format=torchbench-csv&match=optim*.csv"
    flags = [*project.script_suite("optim", script, ["{out}", "{x}"]), "--upload", url, "--json"]
    second = [project.bench(*flags, f"--set=x={x}").expect(0).json for x in (1.5, 2.5)][1]
    project.invoke("upload", "--to", url).expect(0, "already there")
    lines = {key: bucket.read(key).decode().splitlines()[1:] for key in bucket.names()}
    assert {key: [",".join(line.split(",")[:4]) for line in lines[key]] for key in lines} == {
        "torchbench-csv/optim/77/2/optim_a.csv": ["cpu,good,1,1.5"],
        f"torchbench-csv/optim/77/2/optim_a-{second['id']}-1.csv": ["cpu,good,1,2.5"],
    }
    project.invoke("upload", "--to", url.replace("optim*", "nothing*")).expect(7, "nothing to upload")


def test_the_loser_of_two_writes_at_once_does_not_overwrite_the_winner(bucket):
    store = S3Store(bucket.url)
    store._client = client = bucket.server.client
    client.put_object(Bucket=bucket.name, Key="key", Body=b"winner")
    conflicts = [ClientError({"ResponseMetadata": {"HTTPStatusCode": 409}}, "PutObject")]

    def conflict_once(**_):
        if conflicts:
            raise conflicts.pop()

    client.meta.events.register("before-call.s3.PutObject", conflict_once)
    assert not store.put(Item("key", b"loser"), replace=False)
    assert (conflicts, bucket.read("key")) == ([], b"winner")
