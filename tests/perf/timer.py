"""Our median for one kernel, beside torch.utils.benchmark's."""

import statistics

from perf.ratios import interleaved, summary

ROUNDS = 15


def measure(new_project):
    import torch
    from torch.utils import benchmark

    from nightbench.worker import sampling, timers

    a, b = torch.randn(2, 256, 256)

    def kernel():
        return a @ b

    def ours():
        return statistics.median(sampling.sample([timers.kernel_timer(kernel, "cpu")], max_seconds=1)[0][0])

    def theirs():
        timer = benchmark.Timer("kernel()", globals={"kernel": kernel}, num_threads=torch.get_num_threads())
        return timer.blocked_autorange(min_run_time=1).median

    figures = interleaved(ROUNDS, ours=ours, theirs=theirs)
    ratios = [mine / other for mine, other in zip(*figures.values(), strict=True)]
    text = f"a 256x256 matmul, our median over torch.utils.benchmark's: {summary(ratios, 'x')}; target within 5%"
    yield text, abs(statistics.median(ratios) - 1) <= 0.05
