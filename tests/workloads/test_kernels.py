"""The `kernels` workload, on real torch and real Triton. Nothing here runs a kernel."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from nightbench.worker.absent_gpu import AutogradEngine
from support.browser import follow, has_all, open_case, report_in_browser
from support.in_process import InProcess
from support.project import HERE, REPOSITORY, commit_all

pytestmark = [
    pytest.mark.in_process,
    pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels only for Linux"),
]
METRICS = ["registers", "spills", "shared memory", "instructions"]


def suite_of(project, *ways, **params):
    shutil.copy(HERE / "launching.py", project.write("suites/launching.py", ""))
    content = {"workload": "kernels", "entry": "launching.py:setup", "params": {"arch": "sm_90", **params}}
    project.write("suites/own.toml", content | {"matrix": {"way": list(ways)}})
    return ["--suite=own", "--json"]


@pytest.fixture(scope="module")
def entries(tmp_path_factory, simulator):
    """By the way of launching, each kernel's entry. One process serves all the ways that end well."""
    project = InProcess(tmp_path_factory.mktemp("kernels"), simulator)
    suite = suite_of(
        project, "tuned", "broken", "needs_values", "nothing", "on_the_cpu", "spilling+too_large", "EAGER", "COMPILED"
    )
    run = project.bench(*suite).expect(6, "shared memory", "232,448").json
    found = {}
    for case in run["cases"]:
        way, _, kernel = case["name"].removeprefix("way=").partition("/")
        found.setdefault(way, {})[kernel] = case | {name: each["samples"][0] for name, each in case["metrics"].items()}
    return found


in_one_process = pytest.mark.xdist_group("kernels")


@pytest.mark.slow
@in_one_process
def test_each_build_that_the_callable_launches_is_an_entry(entries):
    found = entries["EAGER"]
    unaligned, blocks = "double[x=*fp16:unaligned,BLOCK=512]", (1024, 512, 4096, 256, 128, 32, 16)
    assert set(found) == {"", "double", unaligned, "copy_tile", *(f"double[BLOCK={size}]" for size in blocks)}
    assert {(entry["status"], entry["device"], len(entry["flags"])) for entry in found.values()} == {("ok", "sm_90", 0)}
    assert (list(found["copy_tile"]["metrics"]), found["copy_tile"]["shared memory"] >= 64 * 64 * 2) == (METRICS, True)
    assert found[unaligned]["instructions"] > found["double[BLOCK=512]"]["instructions"]


@pytest.mark.slow
@in_one_process
def test_inductors_kernels_are_entries_in_both_passes(entries):
    names = " ".join(entries["COMPILED"])
    for kernel in ("triton_tem_fused_addmm", r"\w+dropout_backward\w+\[XBLOCK=", "double", "triton_poi_fused_cos"):
        assert re.search(kernel, names), names
    assert {(entry["status"], entry.get("spills", 0)) for entry in entries["COMPILED"].values()} == {("ok", 0)}


@pytest.mark.slow
@in_one_process
def test_an_autotuners_configurations_are_entries_and_those_that_it_would_pass_over_are_skipped(entries):
    assert [(name, entry["status"]) for name, entry in entries["tuned"].items()] == [
        ("", "ok"),
        ("product[BLOCK=8,num_warps=4,num_stages=2]", "skipped"),
        ("product[BLOCK=16,num_warps=4,num_stages=2]", "ok"),
        ("product[BLOCK=32,num_warps=4,num_stages=99]", "skipped"),
    ]


@pytest.mark.slow
@in_one_process
def test_what_cannot_run_fails_with_its_reason_and_hides_no_other_kernel(entries):
    for way, kernel, words in (
        ("broken", "double", "does not compile: ValueError: arange's range must be a power of 2"),
        ("needs_values", "", "needs a tensor's values"),
        ("nothing", "", "launches no Triton kernel"),
        ("on_the_cpu", "", "is given a tensor on the CPU"),
        ("spilling+too_large", "product#2", "does not fit the card"),
    ):
        assert (entries[way][kernel]["status"], words in entries[way][kernel]["error"]) == ("failed", True), way
    spilling, after = (entries["spilling+too_large"][name] for name in ("product", "double"))
    assert (spilling["registers"], spilling["spills"] > 0, after["status"]) == (32, True, "ok")


@pytest.mark.slow
@pytest.mark.usefixtures("one_import")
def test_one_process_of_each_commit_settles_it_and_the_cause_is_in_the_code(project):
    suite = [*suite_of(project, "plain", arch="SM80"), "--python", sys.executable]
    commit_all(project.root)
    project.invoke("bench", *suite).expect(0)  # now Triton's cache names the working tree's file
    source = project.root / "suites/launching.py"
    source.write_text(
        source.read_text().replace("2 * tl.load(x + place, place < count)", "tl.exp(tl.load(x + place).to(tl.float32))")
    )
    document = project.invoke("explain", "--base=git:HEAD", *suite, "--budget=60").expect(0).json
    [case] = document["cases"]
    assert (case["case"], case["verdict"]) == ("way=plain/double", "regressed")
    said = " ".join(cause["text"] for cause in case["causes"])
    assert all(words in said for words in ("source has changed", "math.exp 0 -> 1", "MUFU 0 -> ")), said
    assert "(`tl.store(out + place, tl.exp(" in said
    assert re.search(r"(?m)^\+.*tl\.exp", case["functions"][0]["diff"])
    assert [[entry["device"] for entry in run["cases"]] for run in project.runs() if run.get("purpose")] == [
        ["sm_80"] * 2
    ] * 2
    project.invoke("compare", f"--base={document['base']}", f"--head={document['head']}").expect(9, "exact count")
    with report_in_browser(project) as page:
        follow(page, "git:HEAD").get_by_text("What changed in").first.click()
        assert has_all(
            page.inner_text("main"), "More instructions", "exact", "MUFU 0 → ", "+    tl.store(out + place, tl.exp"
        )
        open_case(page, project.root / "report.html", f"{case['suite']}/{case['case']}")
        assert has_all(page.inner_text("#run"), "spills", "shared memory", "instructions")


@pytest.mark.slow
def test_the_shipped_suite_has_the_shared_memory_that_triton_asks_for(project):
    run = project.bench("--suite=kernels", "--only=arch=sm_90,kernel=matmul-tf32x3", "--json").expect(0).json
    shared = run["cases"][1]["metrics"]["shared memory"]
    assert (shared["samples"], shared["unit"]) == ([4096], "B")


@pytest.mark.parametrize(
    ("params", "words"),
    [({}, "'arch' is missing"), ({"arch": "gfx942"}, "sm_100, sm_103"), ({"arch": "sm_90", "seed": -1}, "seed")],
)
def test_a_bad_suite_is_refused(project, params, words):
    project.write("suites/k.py", "")
    project.write("suites/k.toml", {"workload": "kernels", "entry": "k.py:setup", "params": params})
    project.bench("--suite=k").expect(2, words)


def test_our_backward_pass_gives_torchs_gradients(monkeypatch):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(context, count, constant, x):
            return x * count, x + constant

        @staticmethod
        def backward(context, first, second):
            return None, None, 3 * first + second

    def gradients():
        torch.manual_seed(0)
        layer, x = torch.nn.Linear(4, 4), torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
        hidden = layer(x.float()).relu_()
        left, right = hidden.chunk(2, dim=1)
        loss = (Pair.apply(3, torch.ones(1), left * right)[0] + hidden.sum(1, keepdim=True) * layer.bias[:2]).sum()
        inner = torch.autograd.grad(loss, [hidden], retain_graph=True)
        loss.backward()
        return [*inner, x.grad, layer.weight.grad, layer.bias.grad]

    expected = gradients()
    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", AutogradEngine(None))
    torch.testing.assert_close(gradients(), expected)


ON_A_CARD = """
import json, types
from nightbench.worker import absent_gpu, kernel_code
from nightbench.workloads.kernels import CARDS
card, launched = absent_gpu.properties_of(CARDS["sm_90"]._asdict() | {"capability": 90}), []
with absent_gpu.pretend_in_torch(card):
    absent_gpu.pretend_in_triton(card, launched.append)
    import gc, torch
    from support import launching
    from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel
    x = torch.empty(4096, device="cuda")
    for block in (4096, 128):
        launching.double[(1,)](x, x, 4096, block)
    launching.product[(1,)](x, x, 4096, 16)
rows = [{"name": k.name, "facts": {"registers": k.n_regs, "shared memory": k.metadata.shared}} for k in launched[1:]]
launched[-1]._cubin_path = ""
as_inductor_keeps_it = StaticallyLaunchedCudaKernel(launched.pop())
launching.product.device_caches.clear()
for kernel in [each for each in gc.get_objects() if type(each) is type(launched[0]) and each.name == "product"]:
    del kernel.asm
print(json.dumps(kernel_code.with_compiled([*rows, {"name": "sgemm", "facts": {"registers": 9, "shared memory": 0}}])))
"""


@pytest.mark.slow
def test_on_a_card_the_build_that_the_profile_shows_joins_the_evidence(tmp_path):
    paths = os.pathsep.join(str(REPOSITORY / name) for name in ("bench", "tests"))
    env = os.environ | {"PYTHONPATH": paths, "TRITON_CACHE_DIR": str(tmp_path)}
    found = json.loads(subprocess.check_output([sys.executable, "-c", ON_A_CARD], env=env))
    double, product, sgemm = found["kernels"]
    assert (double["arguments"]["BLOCK"], list(product["facts"]), len(sgemm["facts"])) == ("128", METRICS, 2)
