"""Every timer on a GPU in virtual time, against kernels of known length and a slow host."""

import itertools
import json
import statistics

import pytest
import torch

from nightbench.worker import evidence, protocol, sampling, timing
from nightbench.worker.memory import Memory, _events
from nightbench.worker.protocol import Skip
from nightbench.worker.timers import kernel_timer, wall_timer
from support.virtual_cuda import EPOCH, VirtualCuda

US = 1e-6


@pytest.fixture
def cuda(monkeypatch):
    return VirtualCuda(monkeypatch)


def measured(work, timer=kernel_timer, reset=None):
    [seconds], details = sampling.sample([timer(work, "cuda", reset)], max_seconds=0.1)
    return statistics.median(seconds), details["host_bound"]


@pytest.mark.parametrize("kernel", [10 * US, 100 * US, 1000 * US])
@pytest.mark.parametrize("host", [0, 130 * US, 1500 * US])
def test_a_kernel_reads_its_own_length_however_slow_its_launch(cuda, kernel, host):
    assert measured(cuda.call(kernel, host)) == (pytest.approx(kernel, rel=0.01), False)


@pytest.mark.parametrize("host", [10 * US, 24 * US])
def test_the_launch_is_a_metric_of_its_own(cuda, host):
    [seconds], details = sampling.sample([kernel_timer(cuda.call(10 * US, host), "cuda")], max_seconds=0.1)
    launch = sampling.launch_metrics(details)["launch time"]["samples"]
    assert launch == pytest.approx([(host + cuda.launch_seconds) * 1e3] * len(seconds))


@pytest.mark.parametrize("hertz", [0.3e9, 2.5e9])
def test_the_lead_depends_neither_on_the_clock_nor_on_the_flush(monkeypatch, hertz):
    cuda = VirtualCuda(monkeypatch, flush=0, hertz=hertz)
    assert measured(cuda.call(10 * US, 400 * US)) == (pytest.approx(10 * US), False)


def test_neither_a_reset_nor_a_hiccup_of_the_host_counts(cuda):
    delays = itertools.cycle([130 * US] * 6 + [1500 * US])
    seconds, host_bound = measured(lambda: cuda.call(10 * US, next(delays))(), reset=cuda.call(500 * US, 900 * US))
    assert (seconds, host_bound) == (pytest.approx(10 * US), False)


@pytest.mark.parametrize(("every", "seconds"), [(8, 10 * US + 0.1 / 8), (10**6, 10 * US)])
def test_a_stall_of_the_host_counts_if_it_recurs(cuda, every, seconds):
    calls = itertools.count(every - 300 % every)
    assert measured(lambda: cuda.call(10 * US, 0.1 * (next(calls) % every == 0))())[0] == pytest.approx(
        seconds, rel=0.3
    )


def test_a_call_that_waits_for_its_result_is_timed_whole_and_is_host_bound(cuda):
    assert measured(cuda.call(10 * US, 130 * US, waits=True)) == (pytest.approx(144 * US, rel=0.05), True)


@pytest.mark.parametrize("timer", [kernel_timer, wall_timer])
@pytest.mark.parametrize(
    ("kernel", "seconds", "host_bound"), [(5 * US, 6000 * US, True), (90 * US, 18_000 * US, False)]
)
def test_a_model_is_host_bound_if_its_kernels_are_shorter_than_their_launches(cuda, timer, kernel, seconds, host_bound):
    assert measured(cuda.call(kernel, 26 * US, kernels=200), timer) == (pytest.approx(seconds, rel=0.01), host_bound)


def test_callables_that_alternate_each_get_their_own_lead(cuda):
    works = [cuda.call(10 * US), cuda.call(20 * US, 900 * US)]
    seconds, _ = sampling.sample([kernel_timer(work, "cuda") for work in works], max_seconds=0.1)
    assert list(map(max, seconds)) == pytest.approx([10 * US, 20 * US])


def test_the_timed_interval_leaves_out_the_set_up(cuda):
    cuda.spend(60)
    [[start, end]] = sampling.sample([wall_timer(cuda.call(0.01), "cuda")], max_seconds=0.5)[1]["timed"]
    assert (start - EPOCH, end - EPOCH) == pytest.approx((60.1, 60.6), abs=0.02)


def test_a_workload_with_its_own_samples_gets_the_same_details(cuda):
    work = cuda.call(5 * US, 96 * US, kernels=100)
    details = sampling.repeat(lambda: timing.timed(work, "cuda")[1], lambda spent: "time" if spent > 0.045 else None)
    [[start, end]] = details["timed"]
    assert (details["host_bound"], end - start) == (True, pytest.approx(0.05, rel=0.01))


def test_nothing_is_queued_while_the_other_side_has_its_turn(cuda, monkeypatch):
    queued = []

    def wait(**report):
        queued.append(cuda.gpu - cuda.host)
        cuda.spend(1)
        return "go" if len(queued) < 4 else None

    def timer(calls):
        seconds = wall_timer(cuda.call(0.002), "cuda")(calls)
        cuda.launch(0.001)  # a tidying kernel, for which nobody waits
        return seconds

    monkeypatch.setattr(protocol, "takes_turns", lambda: True)
    monkeypatch.setattr(protocol, "wait_for_turn", wait)
    [seconds], details = sampling.sample([timer], max_seconds=5)
    assert (queued, len(details["turns"])) == ([0] * 4, 3)
    assert seconds == pytest.approx([0.002] * sum(details["turns"]), rel=0.01)


def test_bfloat16_is_skipped_on_an_old_card(monkeypatch):
    VirtualCuda(monkeypatch, capability=(7, 5))
    with pytest.raises(Skip, match="dtype=auto"):
        timing.dtype_for("bfloat16", "cuda")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_a_trace_waits_for_the_gpu(cuda, tmp_path):
    evidence.save_trace(cuda.call(0.5), "cuda", str(tmp_path))
    assert (cuda.host > 0.5, "traceEvents" in json.loads((tmp_path / "trace.json").read_text())) == (True, True)


def test_the_stopwatch_reads_the_gpu_and_lets_the_host_run_ahead(cuda):
    watch = timing.Stopwatch("cuda")
    for seconds in (0.003, 0.001, 0.002):
        watch.mark()
        cuda.launch(seconds)
    watch.mark()
    assert cuda.host < 100 * US
    assert watch.laps() == pytest.approx([0.003, 0.001, 0.002], abs=5 * US)


def test_peak_memory_leaves_out_the_workspace_of_cublas(cuda):
    def work():
        cuda.use_cublas()
        cuda.allocate(1_000_000)
        cuda.allocate(-1_000_000)

    cuda.allocate(2_000_000)
    memory = Memory(work, "cuda")
    assert (cuda.workspace, memory.metrics("MB")["peak memory"]["samples"]) == (32 << 20, [3])


def test_peak_memory_leaves_out_a_workspace_that_each_product_takes(cuda, monkeypatch):
    """The real profiler sees the CPU's allocator, which stands for the card's."""
    megabytes = 1_000_000

    def product():
        with torch.profiler.record_function("aten::mm"):
            result, temporary = torch.UntypedStorage(megabytes), torch.empty(2 * megabytes, dtype=torch.int8)
            torch.UntypedStorage(32 * megabytes)
            del temporary
        cuda.allocate(35 * megabytes)
        cuda.allocate(-35 * megabytes)
        return result

    monkeypatch.setattr(
        "nightbench.worker.memory._events", lambda roots, _, *rest, **more: _events(roots, "cpu", *rest, **more)
    )
    memory = Memory(product, "cuda")
    assert memory.metrics("MB")["peak memory"] == timing.metric("MB", "lower", [35]) | {"basis": "with workspaces"}
    memory.trace()
    assert memory.metrics("MB")["peak memory"] == timing.metric("MB", "lower", [3])


def test_a_cache_that_fills_during_the_last_batch_is_no_leak(cuda):
    calls = itertools.count()
    timer = wall_timer(lambda: cuda.allocate(1_000_000 * (next(calls) < 8)), "cuda")
    memory = Memory(lambda: None, "cuda")
    memory.begin()
    timer(3)
    memory.end(timer, [0.1] * 3, {})
    assert memory.metrics("MB")["memory growth"]["samples"] == [0]


def test_what_each_call_leaves_on_the_card_is_a_leak(cuda):
    memory, timer = Memory(lambda: None, "cuda"), wall_timer(lambda: cuda.allocate(50_000_000), "cuda")
    memory.begin()
    timer(3)
    memory.end(timer, [0.01] * 3, {})
    assert memory.metrics("MB")["memory growth"]["samples"] == [pytest.approx(50, rel=0.02)]


@pytest.mark.parametrize(("gigabytes", "has_room"), [(30, True), (38, False)])
def test_a_second_process_needs_room_on_the_card(cuda, gigabytes, has_room):
    cuda.allocate(gigabytes << 30)
    assert (timing.has_room_for_another(), timing.free_memory_bytes("cuda")) == (has_room, (80 - gigabytes) << 30)


@pytest.mark.parametrize(("every", "calls"), [(10**6, 512), (8, 8)], ids=["one pause", "a rhythm"])
def test_a_sample_is_sized_neither_by_one_pause_nor_by_the_quickest_call(cuda, every, calls):
    numbers = itertools.count(-2)
    timer = wall_timer(lambda: cuda.spend(10 * US if next(numbers) % every else 0.2), "cpu")
    assert sampling.sample([timer], max_seconds=5)[1]["calls_per_sample"] == [calls]
