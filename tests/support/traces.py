"""Traces of torch's profiler: a simulated job's, the real ones in ../shared, and copies with a planted change."""

import bisect
import gzip
import itertools
import json
import random
from collections import Counter, defaultdict

from support.needs import shared

ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
# Their kernels, and the microseconds of those.
REAL = {
    "a100-alexnet": (79, 10_692),
    "a100-ddp": (2700, 162_532),
    "a100-three-streams": (3, 369),
    "a100-triton": (1, 2),
    "mi250-train": (14, 111),
    "a100-recsys": (8568, 446_813),
    "v100-recsys": (9876, 801_858),
}


def real_path(name):
    return shared("traces") / f"{name}.json.gz"


def load(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def save(trace, path):
    path.write_text(json.dumps(trace))
    return path


def event(name, category, start, length, thread=1, **args):
    keys = {"ph": "X", "cat": category, "name": name, "pid": 0 if category in ON_GPU else 99, "tid": thread}
    return keys | {"ts": start, "dur": length, "args": args}


class Job:
    """A host that launches kernels ahead of a GPU. Its times scatter by `noise`."""

    def __init__(self, noise=0.0, seed=0):
        self.events, self.host, self.streams = [], 1e6, defaultdict(float)
        self._chance, self._noise = random.Random(seed), noise

    def _about(self, length):
        return length * self._chance.lognormvariate(0, self._noise)

    def within(self, name, category, work, **args):
        start = self.host
        self.host += 1
        work()
        self.host += 1
        self.events.append(event(name, category, start, self.host - start, **args))

    def python(self, name, length):
        self.within(name, "user_annotation", lambda: setattr(self, "host", self.host + self._about(length)))

    def operator(self, name, kernel, length, stream=7, category="kernel", launches=1, **args):
        def launch():
            for _ in range(launches):
                number, start = len(self.events) + 1, self.host
                self.host += self._about(8)
                self.events.append(
                    event("cudaLaunchKernel", "cuda_runtime", start, self.host - start, correlation=number)
                )
                begin = max(self.host, self.streams[stream])
                self.streams[stream] = begin + (own := self._about(length))
                self.events.append(event(kernel, category, begin, own, stream, correlation=number, **args))

        self.within(name, "user_annotation" if name.startswith("nccl:") else "cpu_op", launch)

    def wait(self, within="aten::item"):
        def stand_still():
            self.host = max(self.host, *self.streams.values())

        self.within(within, "cpu_op", lambda: self.within("cudaStreamSynchronize", "cuda_runtime", stand_still))

    def trace(self, step, steps=5, card="NVIDIA A100"):
        for number in range(steps):
            self.within(f"ProfilerStep#{number}", "user_annotation", lambda: step(self, number))  # noqa: B023
        return {"deviceProperties": [{"id": 0, "name": card}], "traceEvents": self.events}


def spans(trace, *categories):
    return [each for each in trace["traceEvents"] if each.get("ph") == "X" and each.get("cat") in categories]


def kernels_by_operator(trace):
    """By the innermost operator around each launch. This looks back from the launch, where nightbench keeps a stack."""
    threads, found = defaultdict(list), defaultdict(list)
    for operator in sorted(spans(trace, "cpu_op"), key=lambda each: (each["ts"], -each["dur"])):
        threads[operator["tid"]].append(operator)
    launches = {each["args"]["correlation"]: each for each in spans(trace, "cuda_runtime", "cuda_driver")}
    for kernel in spans(trace, "kernel"):
        if (launch := launches.get(kernel["args"]["correlation"])) and "nccl" not in kernel["name"]:
            own = threads[launch["tid"]]
            before = (own[n] for n in reversed(range(bisect.bisect(own, launch["ts"], key=lambda each: each["ts"]))))
            if owner := next((each for each in before if each["ts"] + each["dur"] > launch["ts"]), None):
                found[owner["name"]].append(kernel)
    times = Counter({name: sum(kernel["dur"] for kernel in kernels) for name, kernels in found.items()})
    return {name: found[name] for name, _ in times.most_common()}


def insert_time(trace, pauses):
    """At each (moment, length), all that begins later moves on, and what the host has open gets longer."""
    pauses = sorted(pauses)
    moments, sums = [moment for moment, _ in pauses], [0, *itertools.accumulate(length for _, length in pauses)]
    for each in (each for each in trace["traceEvents"] if each.get("ph") == "X"):
        shift = sums[bisect.bisect(moments, each["ts"])]
        if each["cat"] not in ON_GPU:
            each["dur"] += max(0, sums[bisect.bisect_left(moments, each["ts"] + each["dur"])] - shift)
        each["ts"] += shift


def slow_down(trace, kernels, factor, in_place=False):
    if not in_place:
        insert_time(trace, [(kernel["ts"] + kernel["dur"], (factor - 1) * kernel["dur"]) for kernel in kernels])
    for kernel in kernels:
        kernel["dur"] *= factor


def _middles(trace):
    """Of each step: a launch in its middle, and the step's length."""
    launched = {kernel["args"]["correlation"] for kernel in spans(trace, "kernel")}
    launches = [e for e in spans(trace, "cuda_runtime", "cuda_driver") if e["args"]["correlation"] in launched]
    launches.sort(key=lambda each: each["ts"])
    (whole,) = spans(trace, "Trace")
    for step in [each for each in spans(trace, "user_annotation") if "ProfilerStep" in each["name"]] or [whole]:
        if own := [each for each in launches if step["ts"] <= each["ts"] <= step["ts"] + step["dur"]]:
            yield own[len(own) // 2], step["dur"]


def add_waits(trace, share, steps=slice(None)):
    chosen = [(launch, share * length) for launch, length in _middles(trace)][steps]
    insert_time(trace, [(launch["ts"], length) for launch, length in chosen])
    for launch, length in chosen:
        wait = event("cudaDeviceSynchronize", "cuda_runtime", launch["ts"] - length, length, launch["tid"])
        trace["traceEvents"].append(wait)


def pause_the_host(trace, share):
    insert_time(trace, [(launch["ts"], share * length) for launch, length in _middles(trace)])


def slow_the_host(trace, factor):
    origin = min(each["ts"] for each in spans(trace, "Trace"))
    for each in (each for each in trace["traceEvents"] if each.get("ph") == "X"):
        each["ts"] = origin + (each["ts"] - origin) * factor
        each["dur"] *= 1 if each["cat"] in ON_GPU else factor


def plants(trace):
    """Each one's title, the kind and a word of its cause, and the function that plants it."""
    names = list(kernels_by_operator(trace))
    for name, in_place in itertools.product(dict.fromkeys([names[0], names[len(names) // 4]]), (False, True)):

        def slower(copy, name=name, in_place=in_place):
            slow_down(copy, kernels_by_operator(copy)[name], 2, in_place)

        yield f"{name} twice as long{' in place' if in_place else ''}", ("operator", "kernel"), name, slower
    yield "a wait in each step", ("wait",), "cudaDeviceSynchronize", lambda copy: add_waits(copy, 0.3)
    yield "one wait", ("wait",), "cudaDeviceSynchronize", lambda copy: add_waits(copy, 0.5, slice(-1, None))
    yield "a pause in each step", ("idle",), "idle", lambda copy: pause_the_host(copy, 0.3)
    yield "a slower host", ("idle",), "idle", lambda copy: slow_the_host(copy, 1.5)
