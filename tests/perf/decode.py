"""SmolLM2 in bfloat16 at batch 1: our decoder beside transformers' `generate`, and the memory's bandwidth."""

import statistics
import subprocess
import sys

from perf.ratios import interleaved, ratio_row, summary

MODEL, TOKENS, SAMPLES, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 200, 2, 5
GENERATE = f"""
import sys, time, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
prompt = transformers.AutoTokenizer.from_pretrained(sys.argv[1])("Hello, my name is", return_tensors="pt")
for count in (4, *[{TOKENS}] * {SAMPLES}):
    start = time.perf_counter()
    model.generate(**prompt, max_new_tokens=count, min_new_tokens=count, do_sample=True, temperature=0.8, top_k=200)
    print(count / (time.perf_counter() - start))
"""
READ_MEMORY = """
import time, torch
numbers = torch.ones(1 << 27)
for _ in range(21):
    start = time.perf_counter()
    numbers.sum()
    print(numbers.nbytes / 1e9 / (time.perf_counter() - start))
"""


def _median_printed(script, *arguments):
    printed = subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True, text=True)
    return statistics.median(map(float, printed.stdout.split()[1:]))


def measure(new_project):
    project, cases = new_project(), {}

    def ours(name, *assignments):
        sets = [f"--set={text}" for text in (f"max_new_tokens={TOKENS}", f"num_samples={SAMPLES}", *assignments)]
        [case] = project.bench(*sets, "--json").expect(0).json["cases"]
        cases.setdefault(name, []).append({key: statistics.median(m["samples"]) for key, m in case["metrics"].items()})
        return cases[name][-1]["tok/s"]

    figures = interleaved(
        ROUNDS,
        eager=lambda: ours("eager", "compile=false"),
        transformers=lambda: _median_printed(GENERATE, project.cache / "checkpoints" / MODEL),
        compiled=lambda: ours("compiled", "compile=true"),
        bandwidth=lambda: _median_printed(READ_MEMORY),
    )
    yield (
        ", ".join(f"{name} {summary(v, ' GB/s' if name == 'bandwidth' else ' tok/s')}" for name, v in figures.items()),
        None,
    )
    yield ratio_row("compiled over transformers", figures["compiled"], figures["transformers"], at_least=3)
    yield ratio_row("eager over transformers", figures["eager"], figures["transformers"], at_least=1.2)
    first, *later = cases["compiled"]
    shares = [100 * case["mem/s"] / limit for case, limit in zip(cases["compiled"], figures["bandwidth"], strict=True)]
    yield f"compiled, as a share of the memory's bandwidth: {summary(shares, '%')}", None
    cached = [case["compile time (cached)"] for case in later]
    yield f"compile time: {first['compile time']:.0f} s, and from the cache {summary(cached, ' s')}", None
