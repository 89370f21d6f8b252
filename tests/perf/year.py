"""A year of nights: the morning's `check` beside an earlier release's, `latest`, and a fresh runner on S3."""

import json
import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial

from perf.ratios import interleaved, ratio_row, seconds, summary
from support.histories import case
from support.release import RELEASE, on_release
from support.s3 import S3Server, Tally

NIGHTS, ENVS, CASES, METRICS, SAMPLES = 365, 4, 200, 6, 22  # a year's records are then 1 GB
PACKAGES = {f"package{number}": "1.0" for number in range(60)}
CHECK = ("check", "--fail-on=none")


def _texts_of_cases(chance, samples):
    """Nights draw their cases from these, since making up forty million numbers takes minutes."""

    def text(number):
        metrics = {
            f"time {metric}": {
                "unit": "ms",
                "better": "lower",
                "samples": [chance.gauss(level := 10 + number + metric, level / 200) for _ in range(samples)],
            }
            for metric in range(METRICS)
        }
        return json.dumps(
            case(f"c{number}", 0, params={"n": number}, metrics=metrics, device="cuda", flags={}), indent=1
        )

    return [[text(number) for _ in range(97)] for number in range(CASES)]


def store_nights(results, days_ago, envs=range(ENVS), samples=SAMPLES):
    chance = random.Random(str(days_ago))
    texts, now = _texts_of_cases(chance, samples), datetime.now(UTC)
    for days, env in ((days, env) for days in days_ago for env in envs):
        started = now - timedelta(days=days, minutes=10 * (ENVS - env))
        name = f"{started:%Y%m%dT%H%M%SZ}-env{env}-{chance.getrandbits(40):010x}"
        run = {
            "format": 1,
            "id": name,
            "group": name,
            "variant": None,
            "status": "ok",
            "error": None,
            "started": started.isoformat(),
            "finished": started.isoformat(),
            "request": {},
            "warnings": [],
            "environment": {"name": f"env{env}", "packages": PACKAGES | {"torch": f"2.15.0.dev{started:%Y%m%d}"}},
            "machine": {"host": "runner", "cpu": "Xeon", "gpus": [{"name": "A100"}], "clock_policy": "untuned"},
            "source": {"repo": "acme/lib", "branch": "main", "sha": f"{days:040x}", "dirty": False},
        }
        (results / name).mkdir(parents=True)
        entries = ",".join(map(chance.choice, texts))
        (results / name / "run.json").write_text(f'{json.dumps(run)[:-1]}, "cases": [{entries}]}}')


def cost(project, *words):
    """The task's seconds of CPU, which a loaded machine disturbs least, its wall time, and its peak memory in MB."""
    found = []

    def run():
        process = project.start("invoke", *words, stdout=subprocess.DEVNULL, stderr=None)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, words
        found.extend((usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000))

    wall = seconds(run)
    return found[0], wall, found[1]


def morning(project, results):
    """Last night's runs are new to the index."""
    for folder in sorted(results.glob("2*"))[-ENVS:]:
        os.utime(folder / "run.json")
    return cost(project, *CHECK, "--results", results)


def beside_the_release(new_project, year, rounds=3):
    project, earlier = new_project(), on_release(new_project())
    shutil.rmtree(year / ".index", ignore_errors=True)
    cpu, _, memory = morning(project, year)
    yield f"the first check, which builds the index: {cpu:.1f} s of CPU, {memory:.0f} MB", None
    figures = interleaved(rounds, ours=partial(morning, project, year), theirs=partial(morning, earlier, year))
    ours, theirs = (list(zip(*rival, strict=True)) for rival in figures.values())
    yield f"the morning's check: {summary(ours[0], ' s')} of CPU; {RELEASE}: {summary(theirs[0], ' s')}", None
    yield ratio_row(f"{RELEASE}'s CPU time over ours", theirs[0], ours[0], at_least=8)
    yield ratio_row(f"{RELEASE}'s wall time over ours", theirs[1], ours[1], at_least=8)
    yield f"memory: {max(ours[2]):.0f} MB ({RELEASE}: {max(theirs[2]):.0f}); target under 500 MB", max(ours[2]) < 500


def latest(project, year):
    store_nights(project.results, range(10), envs=[0])

    def timed(results):
        return cost(project, "upload", "--run=latest", "--to=copy", "--plan", "--results", results)[0]

    figures = interleaved(5, year=partial(timed, year), ten=partial(timed, project.results))
    yield ratio_row("`latest` of a year over that of 10 runs", figures["year"], figures["ten"], at_most=1.15)


def tenfold(project):
    """With one sample for each metric, as the index holds none and ten years would take 10 GB."""
    for name, nights in (("one", NIGHTS), ("ten", 10 * NIGHTS)):
        store_nights(project.folder / name, range(nights), samples=1)
        cpu, _, memory = morning(project, project.folder / name)
        yield f"the first check of {nights} nights: {cpu:.0f} s of CPU, {memory:.0f} MB", None
    figures = interleaved(3, **{n: lambda n=n: morning(project, project.folder / n)[0] for n in ("one", "ten")})
    yield ratio_row("check of ten years over that of one", figures["ten"], figures["one"], at_most=2)
    shutil.rmtree(project.folder / "ten")


def fresh_runner(project, year):
    """The bucket is filled as an earlier release would, and one `check` then gives it its index."""
    (folder := project.folder / "s3").mkdir()
    (server := S3Server(folder)).start()
    try:
        bucket, records = server.new_bucket(), sorted(year.glob("2*/run.json"))

        def put(record):
            bucket.put(str(record.relative_to(year)), record.read_bytes())

        with ThreadPoolExecutor(4) as threads, Tally(server) as tally:
            # Their logs put the bucket among the large ones, as it is judged by the first page of its listing.
            logs = [f"{record.parent.name}/cases/{n}/log.txt" for record in records[:5] for n in range(CASES)]
            list(threads.map(lambda key: bucket.put(key, b"log"), logs))
            project.env |= server.variables() | {"AWS_ENDPOINT_URL": tally.url, "NIGHTBENCH_RESULTS": bucket.url}
            for label, new in (("the first runner", records[:-ENVS]), ("a fresh runner", records[-ENVS:])):
                list(threads.map(put, new))
                shutil.rmtree(project.cache, ignore_errors=True)
                tally.requests = tally.bytes = 0
                cpu, _, memory = cost(project, *CHECK)
                text = f"{label}: {tally.requests} requests, {tally.bytes / 1e6:.0f} MB"
                text += f", {cpu:.1f} s of CPU, {memory:.0f} MB of memory"
                is_met = tally.requests <= 50 and tally.bytes <= 100e6
                yield (text, None) if len(new) > ENVS else (f"{text}; targets 50 requests and 100 MB", is_met)
    finally:
        server.stop()


def measure(new_project):
    store_nights(year := new_project().results, range(NIGHTS))
    yield from beside_the_release(new_project, year)
    yield from latest(new_project(), year)
    yield from fresh_runner(new_project(), year)
    yield from tenfold(new_project())
