"""Outputs, memory and compile time on a real training step: planted faults, honest changes, and the checks' cost."""

import json
import statistics
import sys
from pathlib import Path

from perf._comparing import chosen
from support.project import REPOSITORY

# By plant: the case's parameters, the metric that must fail, the kind of its first cause, and a word of that.
PLANTS = {
    "mask": ({}, "output", "output", "is_causal is False"),
    "mask with dropout": ({"dropout": 0.1}, "output", "output", "is_causal is False"),
    "graph": ({}, "memory growth", "memory", "losses.append(loss)"),
    "activation": ({}, "peak memory", "memory", "functional.pad"),
    "tracing": ({"backend": "inductor"}, "tracing time", "compile", "tracing"),
}
HONEST = {
    f"{plant}{name}": params
    for plant in ("threads", "compiled")
    for name, params in {"": {}, " with dropout": {"dropout": 0.1}, " with autocast": {"autocast": True}}.items()
}
LARGE = """
    import os, resource, torch
    def setup(params, device):
        out = torch.empty(16384, 16384).uniform_().t()
        if os.environ.get("PLANT") == "row":
            out[9000] = 0
        return {"run": lambda: out.mul_(1), "metrics": lambda: {"resident": resource.getrusage(0).ru_maxrss / 1e6}}
"""
# It times the checks from outside. Without them, a case would still make one call for its peak memory.
TIMED = """
    import sys, time, torch, training
    spent = [0.0]
    def timed(method):
        def wrapper(*arguments, **options):
            start = time.perf_counter()
            try:
                return method(*arguments, **options)
            finally:
                spent[0] += time.perf_counter() - start
        return wrapper
    def setup(params, device):
        memory, outputs = (sys.modules[f"nightbench_worker.{name}"] for name in ("memory", "outputs"))
        methods = {memory.Memory: ["__init__", "begin", "end", "trace"], outputs.Outputs: ["__init__", "add"]}
        for kind, names in methods.items():
            for name in names:
                setattr(kind, name, timed(getattr(kind, name)))
        trace, time_of = memory.Memory.trace, lambda: print("checks took", spent[0])
        memory.Memory.trace = lambda self: (trace(self), time_of())
        if params["work"] == "training":
            return training.setup(params, device)
        x = torch.rand(params["work"], 1024)
        return lambda: x.softmax(-1)
"""


def _side(project, plant):
    path = project.write(f"../python-{plant}", f'#!/bin/sh\nPLANT={plant} exec {sys.executable} "$@"').resolve()
    path.chmod(0o755)
    return path


def _compare(project, task, plant, flags, *more):
    sides = [f"--base={_side(project, 'none')}", f"--head={_side(project, plant.split()[0])}"]
    return project.invoke(task, *sides, *flags, *more)


def measure(new_project):
    project, training = new_project(), Path(REPOSITORY, "tests/support/training.py").read_text()
    for name, (params, metric, kind, word) in chosen(PLANTS):
        result = _compare(project, "compare", name, project.function_suite(training, 5, params=params), "--budget=30s")
        stored = [f"--{side}={result.json[side]}" for side in ("base", "head")]
        [case] = project.invoke("explain", *stored, "--json").expect(0).json["cases"]
        [verdict] = [verdict for verdict in result.json["verdicts"] if verdict["metric"] == metric]
        causes = [verdict["cause"] or {}, next(iter(case["causes"]), {})]
        is_right = all(cause.get("kind") == kind and word in cause["text"] for cause in causes)
        yield (
            f"{name}: exit {result.code}, {metric} {verdict['reason']}; {causes[1].get('text')}",
            result.code == 9 and is_right,
        )
    for name, params in chosen(HONEST):
        result = _compare(
            project, "compare", name, project.function_suite(training, 5, params=params), "--metric=output"
        )
        [verdict] = result.json["verdicts"]
        yield f"{name}: {verdict['verdict']}, {verdict['reason']}", result.code == 0
    for _ in chosen({"large": None}):
        yield from _large(project)
    for _ in chosen({"cost": None}):
        yield from _cost(project, training)


def _large(project):
    sizes = {}
    for name, metrics in {"without": {"output": {"better": "none"}}, "with": {}}.items():
        [case] = project.bench(*project.function_suite(LARGE, 1, metrics=metrics)).expect(0).json["cases"]
        sizes[name] = case["metrics"]["resident"]["samples"][0]
    text = f"an output of 1.07 GB: the process peaks at {sizes['with']:.3f} GB, and unjudged at {sizes['without']:.3f}"
    yield f"{text}; its fingerprint has {len(json.dumps(case['output']))} bytes", sizes["with"] < sizes["without"] + 0.1
    result = _compare(project, "compare", "row", project.function_suite(LARGE, 1), "--metric=output")
    yield f"one row of it is wrong: {result.json['verdicts'][0]['reason']}", result.code == 9


def _cost(project, training):
    project.write("suites/training.py", training)
    flags = project.function_suite(TIMED, 5, matrix={"work": [1, 4096, 65536, 262144, "training"]})
    shares = {}
    for _ in range(3):
        run = project.bench(*flags).expect(0).json
        for index, case in enumerate(run["cases"]):
            spent = float(project.log_of(run, index).partition("checks took")[2].split()[0])
            spent -= statistics.median(case["metrics"]["time"]["samples"]) / 1e3
            shares.setdefault(case["params"]["work"], []).append(spent / (case["seconds"] - spent))
    for work, found in shares.items():
        name = "the training step" if work == "training" else f"a softmax that returns {work * 4096 / 1e6:.3g} MB"
        share = statistics.median(found)
        yield (
            f"{name}: the checks add {share:.1%} ({min(found):.1%} to {max(found):.1%}); target under 10%",
            share < 0.1,
        )
