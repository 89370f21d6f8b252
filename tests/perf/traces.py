"""`explain` on traces of real GPUs: planted changes, and its time and memory beside a plain parse of the files."""

import gzip
import json
import os
import subprocess
import sys
import time

from support import traces

_LARGE, _MOST_BYTES = 500_000_000, 2_000_000_000
_PARSE = "import json, sys\nfor path in sys.argv[1:]: json.load(open(path))"


def _cost(start):
    """The seconds and the peak memory of the process that `start` returns."""
    began, process = time.perf_counter(), start()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def _write_large(name, path):
    """The trace again and again, each time later and with other ids."""
    trace = traces.load(traces.real_path(name))
    (whole,), events = traces.spans(trace, "Trace"), trace.pop("traceEvents")
    with path.open("w") as file:
        file.write(json.dumps(trace)[:-1] + ', "traceEvents": [{}')
        while file.tell() < _LARGE:
            file.writelines(f",\n{json.dumps(event)}" for event in events)
            for event in (event for event in events if event["ph"] == "X"):
                event["ts"] += 1.1 * whole["dur"]
                event["args"] |= {key: event["args"][key] + 10**7 for key in event["args"].keys() & {"correlation"}}
        file.write("]}")


def measure(new_project):
    project, names = new_project(), ("a100-recsys", "v100-recsys")
    small, large = ([project.root / f"{name}{size}.json" for name in names] for size in ("", "-large"))

    def explain(paths):
        words = ["explain", f"--base={paths[0]}", f"--head={paths[1]}"]
        return _cost(lambda: project.start("invoke", *words, stdout=subprocess.DEVNULL, stderr=None))

    for name, path in zip(names, small, strict=True):
        path.write_bytes(gzip.decompress(traces.real_path(name).read_bytes()))
    seconds, _ = explain(small)
    plain, _ = _cost(lambda: subprocess.Popen([sys.executable, "-c", _PARSE, *small]))
    yield f"two of 35 MB: {seconds:.1f} s, or {seconds / plain:.1f} times json.load; target 10 s", seconds < 10
    for name, path in zip(names, large, strict=True):
        if not (writer := os.fork()):  # a child's peak memory starts at its parent's
            _write_large(name, path)
            os._exit(0)
        os.waitpid(writer, 0)
    seconds, peak = explain(large)
    size = large[0].stat().st_size
    text = f"two of {size / 1e6:.0f} MB: {seconds:.0f} s and {peak / 1e6:.0f} MB, or {peak / size:.2f} times one file"
    yield f"{text}; target 2 GB", peak < _MOST_BYTES

    right = count = 0
    for path in map(traces.real_path, traces.REAL):
        for title, kinds, word, plant in traces.plants(traces.load(path)):
            plant(copy := traces.load(path))
            head = traces.save(copy, project.root / "planted.json")
            [case] = project.invoke("explain", f"--base={path}", f"--head={head}", "--json").expect(0).json["cases"]
            is_right = any(cause["kind"] in kinds and word in cause["text"] for cause in case["causes"][:1])
            right, count = right + is_right, count + 1
            if not is_right:
                yield f"{path.name}, {title}: WRONG: {case['causes'][:1]}", None
    yield f"the true cause is first for {right} of {count} plants in {len(traces.REAL)} traces", right == count
