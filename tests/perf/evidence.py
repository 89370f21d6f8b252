"""What evidence costs: in the wall time of the shipped suites, in bytes, and in the timing itself."""

import statistics
import sys

from nightbench.history import evidence
from perf.ratios import interleaved, summary
from support import plants

ROUNDS = 5
# The quickest case of each, since the evidence costs about the same in all.
SUITES = {
    "micro": ["--only=*1x4096x4096*baseline"],
    "llama": ["--set=compile=false"],
    "llm-perf": ["--only=*float32-sdpa"],
    "dynamo": ["--set=model=resnet18"],
}


def measure(new_project):
    project = new_project()

    def bench(*flags):
        run = project.invoke("bench", "--python", sys.executable, *flags, "--json").expect(0).json
        return run["cases"][0], (project.results / run["id"] / run["cases"][0]["log"]).with_name(evidence.FILE)

    for name, flags in SUITES.items():
        case, path = bench(f"--suite={name}", *flags)
        found = evidence.read(path)
        added = found["seconds"] / (case["seconds"] - found["seconds"])
        text = f"{name}: {found['seconds']:.2f} s of the case's {case['seconds']:.1f} s, which adds {added:.1%}"
        is_met = added <= 0.15 and path.stat().st_size <= 50_000 and not found["lacks"]
        yield f"{text}, in {path.stat().st_size / 1e3:.1f} kB; target at most 15% and 50 kB", is_met

    run = project.invoke("bench", "--python", sys.executable, "--suite=llama", "--json").expect(0).json
    spent = sum(evidence.read(path)["seconds"] for path in (project.results / run["id"]).rglob(evidence.FILE))
    added = spent / (sum(case["seconds"] for case in run["cases"]) - spent)
    yield f"all {len(run['cases'])} cases of llama: {spent:.1f} s, which adds {added:.1%}; target 15%", added <= 0.15

    suite = plants.write_suite(project, ["wider_dtype"], max_seconds=1)

    def timing(setting):
        project.env["NIGHTBENCH_EVIDENCE"] = setting
        return statistics.median(bench(*suite)[0]["metrics"]["time"]["samples"])

    figures = interleaved(ROUNDS, on=lambda: timing("true"), off=lambda: timing("false"))
    ratios = [on / off for on, off in zip(*figures.values(), strict=True)]
    text = f"a case's time with evidence over its time without: {summary(ratios, 'x')}; target within 5%"
    yield text, abs(statistics.median(ratios) - 1) <= 0.05
