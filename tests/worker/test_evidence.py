"""Evidence from the real profiler, in this process, and a made-up trace for what only a GPU gives."""

import gzip
import json
import os
import random
import signal
import sys
import time
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nightbench.base import masking
from nightbench.history import evidence as stored
from nightbench.judge.causes.cases import Witness, explain_case
from nightbench.model.evidence import Evidence
from nightbench.model.run import Run
from nightbench.model.verdict import Outcome, Verdict
from nightbench.worker import evidence, symbols, traces
from nightbench.worker.calls import Calls
from nightbench.worker.traces import Sampler
from support import traces as real


@pytest.fixture
def record(tmp_path):
    def recorded(work, reset=None):
        with mock.patch.dict(os.environ, stored.variables(tmp_path)):
            evidence.record(work, "cpu", reset)
        stored.keep(tmp_path)
        return stored.read(tmp_path / stored.FILE)

    return recorded


def fetch_batch():
    (lambda: time.sleep(0.02))()


def test_operators_and_the_users_function_are_recorded_and_the_reset_is_not(record):
    x = torch.ones(4, 8, dtype=torch.float64)
    found = record(lambda: (fetch_batch(), x @ x.t(), x @ x.t()), reset=x.zero_)
    rows = {row["name"]: row for row in found["operators"]}
    assert [rows["aten::mm"][key] for key in ("count", "dtypes", "shapes")] == [2, "float64, float64", "[4,8], [8,4]"]
    found["lacks"].pop("native symbols", None)  # perf may not be allowed here
    assert ("aten::zero_" in rows, found["lacks"], found["settings"]["threads"]) == (False, {}, torch.get_num_threads())
    first = found["functions"][0]
    assert (first["name"], first["file"], first["seconds"] > 0.01) == ("fetch_batch", "test_evidence.py", True)
    assert (signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)) == (signal.SIG_DFL, (0, 0))


@pytest.mark.slow
def test_graph_breaks_and_recompiles_come_with_their_lines(record):
    @torch.compile(backend="eager", dynamic=False)
    def split(x):
        y = x + 1
        torch._dynamo.graph_break()
        return y * 2

    @torch.compile(backend="eager")
    def looping(x):
        for _ in range(2):
            x = x + 1 if x.sum() > 0 else x
        return x

    looping(torch.ones(1))
    for size in (1, 2):
        split(torch.ones(size))
    found = record(lambda: split(torch.ones(2)))
    breaks = [
        (b["function"], b["source"]) for b in found["compiler"]["graph_breaks"] if b["file"] == "test_evidence.py"
    ]
    assert breaks == [("split", "torch._dynamo.graph_break()"), ("looping", "x = x + 1 if x.sum() > 0 else x")]
    assert any(r["name"] == "split" and "size mismatch" in r["reason"] for r in found["compiler"]["recompiles"])
    assert (found["compiles_in_calls"], found["config"]["torch._dynamo.config.suppress_errors"]) == (False, False)


def test_what_cannot_be_had_is_noted_and_raises_nothing(record):
    found = record(lambda: 1 / 0)
    assert (list(found["lacks"])[-1:], "operators" in found, "settings" in found) == (["the profile"], False, True)


@pytest.mark.parametrize("skew", [0, -500, 2000])  # of the GPU's clock against the host's
def test_on_a_gpu_an_operator_has_the_time_of_its_kernels(skew):
    def event(name, category, start, length, correlation=None):
        thread, start = (7, start + skew) if category == "kernel" else (100, start)
        keys = {"ph": "X", "name": name, "cat": category, "tid": thread, "ts": start, "dur": length}
        return keys | {"args": {"correlation": correlation} if correlation else {}}

    events = [
        event(traces.CALL, "user_annotation", 0, 1000),
        event("aten::linear", "cpu_op", 10, 30),
        event("aten::addmm", "cpu_op", 15, 20),
        event("cudaLaunchKernel", "cuda_runtime", 20, 5, 2),
        event("cuLaunchKernel", "cuda_driver", 42, 5, 9),
        event("sm90_gemm", "kernel", 50, 600, 2),
        event("triton_poi_fused_0", "kernel", 650, 100, 9),
    ]
    sampler = Sampler()
    sampler.calls.append((5.0, 5.001))
    found = traces.summarise(events, sampler, Calls(), [])
    assert [
        (row["name"], row["within"], round(row["seconds"] * 1e6), row["kernels"]) for row in found["operators"]
    ] == [
        ("aten::addmm", "aten::linear", 600, ["sm90_gemm"]),
        ("triton_poi_fused_0", "", 100, ["triton_poi_fused_0"]),
        ("aten::linear", "", 0, []),
    ]
    assert found["functions"][0]["seconds"] + found["idle"]["by_step"][0] == pytest.approx(300e-6)


def as_our_evidence(trace):
    """Its steps stand for our calls."""
    marks, sampler = [e for e in real.spans(trace, "user_annotation") if "ProfilerStep" in e["name"]], Sampler()
    for mark in marks:
        mark["name"] = traces.CALL
        sampler.calls.append((mark["ts"] / 1e6, (mark["ts"] + mark["dur"]) / 1e6))
    found = traces.summarise(trace["traceEvents"], sampler, Calls(), [])
    return Witness(SOME_RUN, [Evidence.model_validate({"device": "cuda", **found})])


SOME_RUN = Run(format=1, id="a", status="ok", started="", environment={"name": "a"}, cases=[])


@pytest.mark.slow
def test_our_own_evidence_of_a_gpu_is_explained_as_a_real_trace_is():
    path = real.real_path("a100-ddp")
    base, (slower, *_, wait, _, pause, _) = as_our_evidence(real.load(path)), real.plants(real.load(path))
    for (title, kinds, word, plant), ratio in ((slower, 1.06), (wait, 1.3), (pause, 1.3)):
        plant(head := real.load(path))
        verdict = Verdict("", "s", "c", "time", Outcome.REGRESSED, "", ratio, unit="ms", better="lower", base=222)
        first = explain_case(verdict, base, as_our_evidence(head)).causes[0]
        assert (first.kind in kinds, word in first.text, first.share > 0.8) == (True, True, True), title


def test_the_file_is_masked_and_cut_to_its_limit_least_needed_first(tmp_path):
    chance = random.Random(0)
    lines = [chance.randbytes(20).hex() for _ in range(5000)]
    whole = {"format": 1, "operators": lines[:500], "timeline": lines, "code": ["key = 'hunter2-hunter2'", *lines]}
    (raw,) = stored.variables(tmp_path).values()
    with open(raw, "w") as file:
        json.dump(whole, file)
    with mock.patch.object(masking, "_declared", {"hunter2-hunter2"}):
        stored.keep(tmp_path)
    (path,) = tmp_path.iterdir()
    found = stored.read(path)
    assert (path.stat().st_size <= 50_000, found["shortened"]) == (True, ["code", "timeline"])
    assert (found["operators"], found["code"][0]) == (whole["operators"], "key = '***'")
    for damaged in (path.read_bytes()[:-20], b"text", gzip.compress(b'{"format": 2}')):
        path.write_bytes(damaged)
        assert stored.read(path) is None


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("memset", "memset"),
        ("_ZN2at16CPUGeneratorImpl6randomEv", "CPUGeneratorImpl::random"),
        ("_ZN2at6nativeL10erf_kernelERNS_18TensorIteratorBaseE.cold", "erf_kernel"),
        (
            "_ZN3c1012function_refIFvllEE11callback_fnIZN2at6native12_GLOBAL__N_18tril_cpuIfEEvS4_EUlllE_EEvlll",
            "tril_cpu",
        ),
    ],
)
def test_a_symbol_is_named_after_the_kernel_that_its_templates_run(symbol, name):
    assert symbols._short_name(symbol) == name


@given(st.text("_ZNLSTE0123456789abc."))
def test_any_symbol_gets_a_name(text):
    assert symbols._short_name(f"_Z{text}")


def test_native_code_that_holds_samples_back_gets_its_whole_time():
    def stack(function):
        return [(function.__code__, 1)]

    sampler = Sampler()
    sampler.calls.append((5.0, 5.01))
    sampler.samples = [(5.0 + n * 2e-4, (5.0 + n * 2e-4, stack(fetch_batch))) for n in range(1, 11)]
    sampler.samples.append((5.0022, (5.01, stack(call_native_code))))
    mark = real.event(traces.CALL, "user_annotation", 0, 10_000)
    rows = traces.summarise([mark], sampler, Calls(), [])["functions"]
    assert {row["name"]: round(row["seconds"], 4) for row in rows} == {"call_native_code": 0.008, "fetch_batch": 0.002}


def call_native_code():
    pass


def test_a_tracer_of_the_cases_own_stays_and_the_profile_is_still_taken(record):
    sys.settrace(tracer := lambda *_: None)
    try:
        found = record(lambda: torch.ones(1))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(None)
    assert ("Python calls" in found["lacks"], "call_graph" in found, bool(found["operators"])) == (True, False, True)
