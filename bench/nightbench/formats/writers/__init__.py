"""What a run becomes at a destination. A new format is a file here, a line below, and its name in options.py."""

from nightbench.formats.writers import action, llm_perf, native, torchbench_csv, v3
from nightbench.formats.writers.base import Format

FORMATS = {
    "native": Format(native.items, "files"),
    "v3": Format(v3.items, "finished case with a number", root=v3.root),
    "torchbench-csv": Format(
        torchbench_csv.items,
        "finished case that wrote a file named {match}",
        ("torchbench", "torchbench-dynamo", "command"),
    ),
    "llm-perf": Format(llm_perf.items, "finished llm-perf case", ("llm-perf",)),
    "github-action-benchmark": Format(action.items, "finished case with a metric whose better direction is known"),
}
