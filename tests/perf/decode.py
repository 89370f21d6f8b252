"""SmolLM2 in bfloat16 at batch 1: our decoder beside transformers' `generate`, and the memory's bandwidth.

WORKER_PYTHON names an interpreter with another torch and transformers. ATEN_CPU_CAPABILITY=avx2 keeps torch to AVX2.
ROUNDS changes the number of rounds.
"""

import os
import statistics
import subprocess
import sys
from unittest import mock

from perf.ratios import interleaved, ratio_row, summary

MODEL, TOKENS, SAMPLES = "HuggingFaceTB/SmolLM2-135M-Instruct", 200, 2
PYTHON, ROUNDS = os.environ.get("WORKER_PYTHON", sys.executable), int(os.environ.get("ROUNDS", 5))
OPENMPS_OWN_SPINS = "300000"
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


def median_printed(script, *arguments, python=PYTHON):
    printed = subprocess.run([python, "-c", script, *arguments], check=True, capture_output=True, text=True)
    return statistics.median(map(float, printed.stdout.split()[1:]))


def measure(new_project):
    project, cases = new_project(), {}

    def ours(name, *assignments, **variables):
        sets = [f"--set={text}" for text in (f"max_new_tokens={TOKENS}", f"num_samples={SAMPLES}", *assignments)]
        with mock.patch.dict(project.env, variables):
            [case] = project.invoke("bench", "--python", PYTHON, *sets, "--json").expect(0).json["cases"]
        cases.setdefault(name, []).append({key: statistics.median(m["samples"]) for key, m in case["metrics"].items()})
        return cases[name][-1]["tok/s"]

    figures = interleaved(
        ROUNDS,
        eager=lambda: ours("eager", "compile=false"),
        transformers=lambda: median_printed(GENERATE, project.cache / "checkpoints" / MODEL),
        compiled=lambda: ours("compiled", "compile=true"),
        spinning=lambda: ours("spinning", "compile=true", GOMP_SPINCOUNT=OPENMPS_OWN_SPINS),
        bandwidth=lambda: median_printed(READ_MEMORY),
    )
    yield (
        ", ".join(f"{name} {summary(v, ' GB/s' if name == 'bandwidth' else ' tok/s')}" for name, v in figures.items()),
        None,
    )
    yield ratio_row("compiled over transformers", figures["compiled"], figures["transformers"], at_least=3)
    yield ratio_row("eager over transformers", figures["eager"], figures["transformers"], at_least=1.2)
    yield ratio_row("compiled over the same with long spins", figures["compiled"], figures["spinning"], at_least=0.95)
    shares = [100 * case["mem/s"] / limit for case, limit in zip(cases["compiled"], figures["bandwidth"], strict=True)]
    yield f"compiled, as a share of the memory's bandwidth: {summary(shares, '%')}", None
    first, cached = cases["compiled"][0], [case["compile time (cached)"] for case in cases["spinning"]]
    yield f"compile time: {first['compile time']:.0f} s, and from the cache {summary(cached, ' s')}", None
    yield from _beside_a_busy_process(ours)


def _beside_a_busy_process(ours):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            eager = ours("busy", "compile=false", "max_new_tokens=10")
            compiled = ours("busy", "compile=true", "num_samples=1")
        finally:
            busy.kill()
    yield ratio_row("beside a busy process, compiled over eager", [compiled], [eager], at_least=1)
