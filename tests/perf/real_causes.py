"""`explain` and `bisect` on real changes between conda-forge's builds of torch.

It needs micromamba, and the cases in ../shared/faults. BUILDS names a prefix for the environments, to keep them.
"""

import json
import os
import subprocess
import time
from pathlib import Path

from support.project import REPOSITORY

CASES = REPOSITORY.parent / "shared/faults/real_changes.py"
# By case: the two releases, and words that the true cause has. These causes are model-labelled.
TRUE_CAUSES = {
    "trunc_normal": ("2.10", "2.12", ["_no_grad_trunc_normal_", "torch/nn/init.py", "has changed"]),
    "manual_seed": ("2.10", "2.12", ["torch/mtia", "_lazy_call", "format_stack"]),
    "compiled_layer_norm": ("2.10", "2.12", ["no longer calls welford", "use_two_step_variance_threshold"]),
    "repeat": ("2.9", "2.10", ["aten::repeat on", "more operators in all"]),
    "tril": ("2.9", "2.10", ["apply_triu_tril", "other machine code"]),
    "to_float8": ("2.12", "2.13", ["from float32 to float8_e4m3fn", "other machine code"]),
    "randn_bf16": ("2.12", "2.13", ["libm", "AVX2 instructions"]),
}


def _build(release, project):
    prefix = Path(f"{os.environ.get('BUILDS') or project.folder / 'torch-'}{release}")
    if not prefix.exists():
        packages = ["python=3.11", f"pytorch-cpu={release}", "numpy"]
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True)
    return prefix / "bin/python"


def measure(new_project):
    if not CASES.exists():
        yield f"there is no {CASES.name}, so nothing is measured", None
        return
    project, right = new_project(), 0
    project.env["NIGHTBENCH_BUDGET"] = "90s"
    suite = {"workload": "function", "entry": f"{CASES}:setup", "matrix": {"case": list(TRUE_CAUSES)}}
    project.write("suites/real.toml", suite)
    for name, (old, new, words) in TRUE_CAUSES.items():
        sides = [f"--base={_build(old, project)}", f"--head={_build(new, project)}", "--suite=real"]
        [case] = (
            project.invoke("explain", *sides, f"--only=*={name}", "--metric=time", "--json").expect(0).json["cases"]
        )
        first = case["causes"][0]["text"] if case["causes"] else case["note"]
        right += (is_true := all(word in first for word in words))
        yield f"{name}, {case['ratio']:.2f}x, {'right' if is_true else 'WRONG'}: {first}", None
    yield f"the first cause is the true one for {right} of {len(TRUE_CAUSES)}; target 6", right >= 6

    for name in ("trunc_normal", "manual_seed"):
        ends, start = [f"--good={_build('2.10', project)}", f"--bad={_build('2.12', project)}"], time.monotonic()
        found = project.invoke("bisect", *ends, "--suite=real", f"--only=*={name}", "--json").expect(0).json["culprit"]
        text = f"bisect on {name} takes {(seconds := time.monotonic() - start):.0f} s, and names {json.dumps(found)}"
        is_met = found["files"] == ["torch/nn/init.py"] and seconds < 300
        yield (f"{text}; target torch/nn/init.py in 300 s", is_met) if name == "trunc_normal" else (text, None)
