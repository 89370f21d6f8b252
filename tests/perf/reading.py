"""Large result files: each is read, or refused with its limit, within 1 GB."""

import itertools
import json
import os
import time

SIZE = 40_000_000
MOST_BYTES = 1_000_000_000


def filled(line, start="", end=""):
    """`line` gives the text of each row, until the file is full."""
    yield start
    size = 0
    for row in map(line, itertools.count(1)):
        yield row
        if (size := size + len(row)) >= SIZE:
            break
    yield end


def value(number):
    return f"{1 + number * 7919 % 1000003 / 1e5:.6f}"


def history_entry(number):
    benches = [
        {"name": f"case {case}", "value": number + case, "unit": "ns/op", "extra": "x" * 70} for case in range(500)
    ]
    return json.dumps({"commit": {"id": f"{number:040}"}, "date": 1.7e12 + number * 1e7, "benches": benches}) + ","


FILES = {
    "a table of 50 cases": lambda: filled(
        lambda n: f"resnet_{n % 50:03},{n},{value(n)},{value(n + 1)}\n", "name,step,t_ms,mem_mb\n"
    ),
    "a table of very short rows": lambda: filled(lambda n: f"a,{n % 9 + 1}\n", "name,t_ms\n"),
    "a table with a case in each row": lambda: filled(lambda n: f"a_long_name_{n:09},{value(n)}\n", "name,t_ms\n"),
    "JSON samples": lambda: filled(lambda n: f"{value(n)},", '{"t_ms": [', "1]}"),
    "JSON lines": lambda: filled(lambda n: f'{{"name": "case_{n % 50}", "t_ms": {value(n)}}}\n'),
    "a JSON history": lambda: filled(history_entry, '{"entries": {"s": [', '{"benches": []}]}}'),
}


def measure(new_project):
    for what, content in FILES.items():
        project = new_project()
        with (project.root / "large").open("w") as file:
            file.writelines(content())  # in pieces, as a child's peak memory starts at its parent's
        with (project.folder / "output").open("w+") as output:
            start = time.perf_counter()
            process = project.start("invoke", "ingest", "--path=large", stdout=output, stderr=output)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            output.seek(0)
            said = output.read().strip().rpartition("\n")[2]
        outcome = "read" if process.returncode == 0 else f"refused ({said.partition('large: ')[2] or said})"
        peak, seconds = usage.ru_maxrss * 1024, time.perf_counter() - start
        met = peak < MOST_BYTES and (process.returncode == 0 or "the limit" in said)
        cost = f"{seconds:.0f} s ({usage.ru_utime:.0f} s of CPU) and {peak / 1e6:.0f} MB"
        yield f"40 MB, {what}: {outcome} in {cost}; target 1 GB", met
