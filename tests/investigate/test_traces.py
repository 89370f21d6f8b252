"""`explain` on two traces of torch's profiler: real ones, a simulated job's, and files that are none."""

import gzip
import json
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nightbench.base.errors import BadInput
from nightbench.formats import json_stream
from nightbench.formats import traces as reader
from nightbench.judge.causes.traces import explain_traces
from nightbench.worker.timeline import Timeline, span_of
from support import traces
from support.traces import Job, event

pytestmark = pytest.mark.in_process


def training(job, number, gemm=("sgemm", 900), adds=1, loading=200, reduce=500, overlapped=True, more=None, **args):
    job.python("DataLoader", loading)
    for _ in range(4):
        job.operator("aten::mm", *gemm, **{"registers per thread": 96} | args)
        job.operator("aten::add", "elementwise", 2, launches=adds)
        if more:
            more(job)
        job.python("layer", 600)
    job.operator("nccl:all_reduce", "ncclKernel_AllReduce", reduce, stream=20 if overlapped else 7)
    job.operator("aten::mul", "scale", 1800)
    job.wait("aten::to")


def trained(noise=0.0, seed=0, steps=5, card="NVIDIA A100", **changes):
    return Job(noise, seed).trace(lambda job, number: training(job, number, **changes), steps, card)


@pytest.fixture
def explain(tmp_path):
    def explained(base, head):
        paths = [traces.save(trace, tmp_path / f"{side}.json") for side, trace in enumerate((base, head))]
        return explain_traces(*map(reader.read_trace, paths), 0.02)[1]

    return explained


def upload(job):
    job.operator("aten::copy_", "Memcpy HtoD (Pageable -> Device)", 300, category="gpu_memcpy")


@pytest.mark.parametrize(
    ("change", "kind", "name", "words"),
    [
        ({"gemm": ("sgemm", 1200), "registers per thread": 128}, "operator", "aten::mm", "128 registers instead of 96"),
        ({"gemm": ("dgemm", 1200)}, "kernel", "dgemm", "aten::mm runs the kernel dgemm instead of sgemm"),
        ({"adds": 80}, "operator", "aten::add", "aten::add"),
        ({"more": upload}, "copy", "aten::copy_", "Memcpy HtoD"),
        ({"more": Job.wait}, "wait", "cudaStreamSynchronize", "inside aten::item, 4 times a step"),
        ({"reduce": 4000}, "communication", "nccl:all_reduce", "other streams overlap"),
        ({"overlapped": False}, "communication", "nccl:all_reduce", "overlaps less"),
        ({"loading": 2000}, "idle", "idle GPU", "most of the change is in DataLoader"),
    ],
)
@pytest.mark.parametrize("steps", [5, 8])
def test_each_kind_of_change_is_the_first_cause_in_a_noisy_job(explain, change, kind, name, words, steps):
    base, head = trained(0.02, 1), trained(0.02, 2, steps, **change)
    worse, better = explain(base, head), explain(head, base)
    first = worse.causes[0]
    assert (worse.verdict, first.kind, first.name, words in first.text) == ("regressed", kind, name, True), first
    assert (better.verdict, better.causes[0].kind) == ("improved", kind)
    assert 0.5 <= sum(cause.share or 0 for cause in worse.causes) <= 1.01


def test_noise_is_no_cause(explain):
    cases = [explain(trained(0.03, seed), trained(0.03, seed + 100)) for seed in range(40)]
    assert sum(bool(case.causes) or case.verdict in ("regressed", "improved") for case in cases) <= 2


def test_a_kernel_that_other_streams_hide_adds_nothing(explain):
    case = explain(trained(), trained(reduce=1000))
    assert (case.verdict, case.ratio) == ("same", pytest.approx(1))
    assert [(cause.kind, cause.share) for cause in case.causes] == [("communication", None)]


def test_where_the_host_sets_the_pace_the_gpus_time_is_judged(explain):
    def job(length):
        return Job().trace(lambda job, _: (job.operator("aten::mm", "sgemm", length), job.python("rest", 5000)))

    case = explain(job(100), job(300))
    assert (case.metric, case.verdict, case.head, case.causes[0].share) == ("GPU time", "regressed", 0.3, 1.0)


def test_a_step_that_warms_up_hides_nothing_and_one_stall_is_still_found(explain):
    cold = Job().trace(lambda job, number: training(job, number, loading=200 if number else 1e6))
    case = explain(cold, trained(gemm=("sgemm", 1200)))
    assert (case.verdict, case.causes[0].name, "base's ProfilerStep#0 is left out" in case.note) == (
        "regressed",
        "aten::mm",
        True,
    )
    case = explain(trained(), cold)
    assert (case.verdict, case.causes[0].kind, "is in ProfilerStep#0" in case.note) == ("inconclusive", "idle", True)


def test_time_between_two_steps_belongs_to_the_first(explain):
    head = trained()
    traces.insert_time(head, [(mark["ts"], 2000) for mark in head["traceEvents"] if "ProfilerStep" in mark["name"]])
    assert [cause.kind for cause in explain(trained(), head).causes] == ["idle"]


def test_sizes_that_were_saved_as_floats_or_as_text_are_the_same(explain):
    def job(*size):
        inputs = {"Input Dims": [size], "Input type": ["float"]}
        return [event("aten::relu", "cpu_op", 0, 50, **inputs)]

    causes = [explain(job(10, 20), job(*size)).causes for size in ((10.0, 20.0), ("10", "20"), (10, 2))]
    assert list(map(len, causes)) == [0, 0, 1]


def test_steps_whose_kernels_were_not_recorded_are_no_speedup(explain):
    def recorded_until(moment):
        events = [each for each in trained()["traceEvents"] if each["cat"] != "kernel" or each["ts"] < 1e6 + moment]
        return {"traceEvents": events}

    case = explain(trained(), recorded_until(20_000))
    assert (case.ratio, case.causes, "in ProfilerStep#3, ProfilerStep#4" in case.note) == (pytest.approx(1), [], True)
    assert explain(trained(), recorded_until(2000)).verdict == "inconclusive"


def test_a_slower_card_is_one_cause_beside_an_operator_that_stands_out(explain):
    def job(factor, *own):
        lengths = [100 * number * factor for number in range(1, 9)]
        return Job().trace(lambda job, _: [job.operator(f"aten::a{n}", "k", x) for n, x in enumerate([*lengths, *own])])

    causes = explain(job(1, 100), job(1.15, 300)).causes
    assert [(cause.name, "15% more" in cause.text) for cause in causes] == [("all kernels", True), ("aten::a8", False)]


def test_another_card_comes_first_and_passes_no_gate(project):
    sides = [f"--{side}={traces.save(trained(card=card), project.root / f'{side}.json')}" for side, card in CARDS]
    [case] = project.invoke("explain", *sides, "--json", "--out=report").expect(0).json["cases"]
    assert (case["verdict"], case["causes"][0]["text"]) == ("inconclusive", "the GPU is H100 instead of A100")
    assert "H100 instead of A100" in (project.root / "report/report.md").read_text()
    project.invoke("explain", *sides, "--fail-on=regressed").expect(6, "the cards differ")


CARDS = ("base", "A100"), ("head", "H100")


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20), st.booleans()), min_size=1, max_size=12))
def test_the_kernels_shares_and_the_idle_time_make_up_the_step(kernels):
    events = [event("nccl" if talks else "mm", "kernel", start, length) for start, length, talks in kernels]
    mark = span_of(event("step", "user_annotation", 0, 100))
    [step] = Timeline(list(map(span_of, events)), [mark]).steps
    covered, computing = (
        {moment for start, length, talks in kernels if talks in wanted for moment in range(start, start + length)}
        for wanted in ((True, False), (False,))
    )
    assert (step.busy, step.length) == pytest.approx((len(covered), 100))
    assert sum(span.own for span in step.work if span.name == "mm") == pytest.approx(len(computing))


@pytest.mark.slow
@pytest.mark.parametrize("name", traces.REAL)
def test_a_real_trace_adds_up_and_has_no_cause_against_itself(name):
    found = reader.read_trace(path := traces.real_path(name))
    totals, rows = found.totals, found.every.evidence.operators
    assert (totals.kernels, round(totals.kernel_microseconds)) == traces.REAL[name]
    assert totals.kernels_with_operator >= 0.99 * (totals.kernels - totals.kernels_launched_earlier)
    for operator, kernels in traces.kernels_by_operator(traces.load(path)).items():
        own = [row for row in rows if row.name == operator]
        pairs = [pair for row in own for pair in zip(row.kernels, row.kernel_seconds, strict=True)]
        seconds = sum(time for kernel, time in pairs if not kernel.startswith("Mem")) * len(found.every.names)
        assert seconds * 1e6 == pytest.approx(sum(kernel["dur"] for kernel in kernels), rel=0.01, abs=0.5), operator
    case = explain_traces(found, found, 0.02)[1]
    assert (case.verdict, case.causes) == ("same", [])


@pytest.mark.parametrize("name", ["a100-alexnet", "a100-three-streams", "a100-triton", "mi250-train"])
def test_a_change_planted_in_a_real_trace_is_the_first_cause(explain, name):
    base = traces.load(traces.real_path(name))
    for title, kinds, word, plant in traces.plants(base):
        plant(head := traces.load(traces.real_path(name)))
        first = explain(base, head).causes[0]
        assert (first.kind in kinds, word in first.text) == (True, True), title


@pytest.mark.slow
def test_traces_of_a_cpu_as_torch_writes_them(project):
    x = torch.ones(200, 200)
    for side, products in (("base", 1), ("head", 20)):
        with torch.profiler.profile(schedule=lambda _: torch.profiler.ProfilerAction.RECORD, with_stack=True) as run:
            for _ in range(3):
                torch.stack([x @ x for _ in range(products)][:1])
                run.step()
        run.export_chrome_trace(str(project.root / f"{side}.json.gz"))
    said = project.invoke("explain", "--base=base.json.gz", "--head=head.json.gz").expect(0, "3 steps").output
    assert "1. aten::mm makes 20 calls instead of 1" in said


WHOLE = json.dumps(trained(steps=1), indent=1).encode()


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(WHOLE),
        b"\xef\xbb\xbf" + WHOLE.replace(b"\n", b"\r\n"),
        WHOLE.replace(b"layer", b"la\x01y\xffer"),
        WHOLE.replace(b'"kernel"', b'"Kernel"').replace(b"cuda_runtime", b"Runtime").replace(b"cpu_op", b"Operator"),
        json.dumps(json.loads(WHOLE)["traceEvents"][::-1]).encode(),
    ],
    ids=["packed", "from Windows", "stray bytes", "old categories", "a bare list"],
)
@pytest.mark.parametrize("chunk", [7, 1 << 20])
def test_other_spellings_read_alike(tmp_path, content, chunk):
    (tmp_path / "other.json").write_bytes(content)
    with mock.patch.object(json_stream, "_CHUNK", chunk):
        found = reader.read_trace(tmp_path / "other.json").every
    plain = reader.read_trace(traces.save(json.loads(WHOLE), tmp_path / "plain.json")).every
    assert (found.seconds, found.evidence.operators) == (plain.seconds, plain.evidence.operators)


@pytest.mark.parametrize("content", [WHOLE, gzip.compress(WHOLE)], ids=["plain", "packed"])
def test_a_trace_that_is_cut_anywhere_is_called_so(tmp_path, content):
    for length in (*range(2, len(content), 37), len(content) - 1):
        (tmp_path / "cut.json").write_bytes(content[:length])
        with pytest.raises(BadInput, match="is cut short"):
            reader.read_trace(tmp_path / "cut.json")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is cut short"),
        (b"<html>", "no JSON at character 1"),
        (b'{"benchmarks": [1]}', "neither an operator nor a kernel"),
        (b"[1, 2]", "event 1 is none of the profiler's"),
        (WHOLE.replace(b'"dur": 900.0', b'"dur": NaN'), "is none of the profiler's"),
        (WHOLE + WHOLE, "more follows"),
        (b"[" * 100_000, "nested too deeply"),
        (gzip.compress(WHOLE)[:-8] + bytes(8), "CRC check failed"),
        (json.dumps([event("aten::mm", "cpu_op", 0, 5)]).encode(), "has no work on a GPU"),
    ],
    ids=range(9),
)
def test_what_is_no_trace_is_refused_by_its_name(project, content, words):
    (project.root / "good.json").write_bytes(WHOLE)
    (project.root / "bad.json").write_bytes(content)
    project.invoke("explain", "--base=good.json", "--head=bad.json").expect(2, "bad.json", words)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("explain --base=a.json --head=latest", "only with another trace"),
        ("explain --base=a.json --head=b.json --suite=micro", "--suite has no meaning"),
        ("explain --base=a.json --head=b.json --suite=time", "--suite has no meaning"),
        ("explain --base=a.json --head=b.json --metric=memory", "--metric has no meaning"),
        ("explain --base=a.json --head=b.json --metric=time", "No such file"),
        ("explain --base=a.json --head=b.json", "No such file"),
        ("compare --base=a.json --head=b.json", "compared by `explain`"),
    ],
)
def test_flags_that_do_not_fit_traces_are_refused(project, words, said):
    project.invoke(*words.split()).expect(2, said)


def test_a_trace_beyond_the_limit_is_refused_unread(project):
    with (project.root / "huge.json").open("wb") as file:
        file.truncate(reader.MOST_BYTES + 1)
    project.invoke("explain", "--base=huge.json", "--head=huge.json").expect(2, "4 GB, which is the limit")
