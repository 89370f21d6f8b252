"""Causes from made-up evidence. Times are in milliseconds."""

import random

import pytest

from nightbench.judge.causes.cases import Witness, explain_case
from nightbench.model.evidence import Evidence
from nightbench.model.verdict import Outcome, Verdict
from support.histories import as_run


def op(name, ms, count=1, **keys):
    row = {"name": f"aten::{name}", "within": "", "dtypes": "float32", "shapes": "[8,8]", "strides": "[8,1]"}
    return row | {"count": count, "seconds": ms / 1e3, "kernels": []} | keys


def function(name, ms, kind="python"):
    row = {"kind": kind, "name": name, "file": "model.py" * bool(name), "line": 7, "inside": ""}
    return row | {"samples": 40, "seconds": ms / 1e3}


def evidence(*rows, pace=1.0, **keys):
    rows = [row | {"seconds": row["seconds"] * pace} for row in rows]
    operators, functions = ([row for row in rows if ("count" in row) == wanted] for wanted in (True, False))
    return {"operators": operators, "functions": functions, "yardstick": pace, "settings": {"threads": 4}} | keys


def compiled(ms, *rows, config=None, **facts):
    facts = {"graphs": 1, "graph_breaks": [], "recompiles": [], "kernels": 1, "digest": "a"} | facts
    return evidence(function("", ms, "generated"), *rows, compiler=facts, config=config or {})


def explain(base, head, ratio=None, word="regressed", paired=True, packages=None, **keys):
    before, after = (1e3 * sum(row["seconds"] for row in one["operators"] + one["functions"]) for one in (base, head))
    keys = {"unit": "ms", "better": "lower", "base": before, "head": after, "packages": packages or {}} | keys
    verdict = Verdict("s", "s", "c", "time", Outcome(word), "as measured", ratio or after / before, **keys)
    runs = [{"group": group, "machine": {"cpu": "Xeon"}} for group in ("a", "a" if paired else "b")]
    sides = zip(runs, (base, head), strict=True)
    return explain_case(verdict, *(Witness(as_run(**run), [Evidence.model_validate(one)]) for run, one in sides))


MM, GELU, FORWARD = op("mm", 6), op("gelu", 3), function("forward", 1)
BASE = evidence(MM, GELU, FORWARD)
BREAK = {"reason": "print", "file": "model.py", "line": 41, "source": "print(x)", "function": "forward"}
OLD_BREAK = BREAK | {"line": 9, "source": "x.item()"}
RECOMPILE = {"name": "step", "file": "model.py", "line": 3, "failed_guards": 8, "reason": "n == 7"}
SDPA = {"within": "aten::scaled_dot_product_attention"}
FLASH = evidence(MM, op("_scaled_dot_product_flash_attention", 2, **SDPA))
MATH = evidence(MM, op("_scaled_dot_product_attention_math", 0.1, **SDPA), op("bmm", 5, **SDPA))

PLANTS = [
    (BASE, evidence(MM, GELU, FORWARD, op("copy_", 3.1, 24)), "operator", "aten::copy_ is new, 24 calls, 3.1 ms: 100%"),
    (BASE, evidence(op("mm", 12, 2), GELU, FORWARD), "operator", "aten::mm makes 2 calls instead of 1"),
    (BASE, evidence(op("mm", 12, dtypes="float64"), op("gelu", 6, dtypes="float64"), FORWARD), "operator", "float64"),
    (BASE, evidence(MM, op("gelu", 7, strides="[1,8]"), FORWARD), "operator", "aten::gelu gets non-contiguous"),
    (BASE, evidence(op("mm", 9, shapes="[12,8]"), GELU, FORWARD), "operator", "[12,8] instead of [8,8]"),
    (BASE, evidence(MM, op("erf", 4), op("mul", 3), FORWARD), "operator", "in place of aten::gelu"),
    (BASE, evidence(MM, op("gelu", 9), FORWARD), "operator", "aten::gelu takes 9 ms instead of 3 ms"),
    (BASE, evidence(MM, GELU, FORWARD, function("log_it", 3)), "python", "log_it() at model.py:7"),
    (BASE, evidence(op("mm", 20), op("gelu", 9), FORWARD, settings={"threads": 1}), "setting", "threads is 1"),
    (evidence(op("mm", 6, kernels=["a"])), evidence(op("mm", 9, kernels=["b"])), "kernel", "kernel b instead of a"),
    (FLASH, MATH, "kernel", "attention moved from the flash kernel to math: 100%"),
    (compiled(5), compiled(8, digest="b", kernels=3), "kernel", "fuses less, 3 kernels instead of 1"),
    (compiled(5), evidence(MM, GELU), "kernel", "no fused kernel"),
    (compiled(5), compiled(9), "kernel", "the generated code takes 9 ms instead of 5 ms"),
    (compiled(5, cuda_graphs=True), compiled(8), "setting", "CUDA graphs are no longer used"),
    (compiled(5, config={"fuse": 1}), compiled(8, digest="b", config={"fuse": 0}), "kernel", "fuse is 0 instead of 1"),
    (
        compiled(5, graph_breaks=[OLD_BREAK]),
        compiled(6, GELU, digest="b", graph_breaks=[OLD_BREAK | {"line": 10}, BREAK]),
        "graph-break",
        "a new graph break at model.py:41 (print): 100%",
    ),
    (compiled(5), compiled(0, MM, GELU, graphs=8, recompiles=[RECOMPILE]), "recompile", "8 graphs instead of 1"),
    (compiled(5), compiled(5, function("", 900, "compiling")) | {"compiles_in_calls": True}, "recompile", "timed"),
]


@pytest.mark.parametrize(("base", "head", "kind", "words"), PLANTS, ids=[plant[3] for plant in PLANTS])
def test_the_true_cause_is_first_and_also_explains_the_way_back(base, head, kind, words):
    first = explain(base, head).causes[0]
    assert (first.kind, words in first.text, first.share > 0.8) == (kind, True, True), first
    back = explain(head, base, word="improved").causes[0]
    assert (back.kind, back.text.endswith("of the speedup")) == (kind, True), back


def test_causes_are_ranked_by_share_although_the_whole_process_was_slower():
    head = evidence(MM, GELU, FORWARD, op("copy_", 1), function("wait", 4), pace=1.3)
    causes = explain(BASE, head, ratio=1.5).causes
    assert [(cause.name, cause.share) for cause in causes] == [("wait", 0.8), ("aten::copy_", 0.2)]


def test_a_harmless_graph_break_does_not_take_the_blame():
    causes = explain(compiled(5), compiled(5.1, function("wait", 5), digest="b", graph_breaks=[BREAK])).causes
    assert [(cause.kind, cause.share) for cause in causes[:2]] == [("python", 0.98), ("graph-break", None)]


@pytest.mark.parametrize("packages", [None, {"torch": ["1", "2"]}])
def test_noise_is_no_cause(packages):
    chance = random.Random(1)
    for _ in range(200):
        rows = [row | {"seconds": row["seconds"] * chance.uniform(0.9, 1.1)} for row in (MM, GELU, FORWARD)]
        head = evidence(*rows, pace=chance.uniform(1.25, 1.6))
        found = explain(BASE, head, word=chance.choice(["regressed", "inconclusive"]), paired=False, packages=packages)
        assert (found.causes, bool(found.note)) == ([], True)


def test_inputs_that_vary_from_call_to_call_are_no_cause():
    base, head = (evidence(op("mm", 3, 0.5, shapes=f"[{n},8]"), op("mm", 3, 0.5, shapes="[9,8]")) for n in (7, 8))
    assert explain(base, head, 1.2, "inconclusive", paired=False).causes == []


def test_a_renamed_function_is_no_cause():
    assert explain(BASE, evidence(MM, GELU, function("renamed", 1)), 1.2, "inconclusive").causes == []


def test_a_case_that_did_not_change_has_no_cause_whatever_it_runs():
    head = evidence(MM, GELU, FORWARD, op("view", 3))
    assert not explain(BASE, head, 1.0, "same").causes
    assert not explain(BASE, head, 1.01, "inconclusive", interval=[0.97, 1.05]).causes
    blurred = explain(BASE, head, 0.9, "inconclusive", paired=False, interval=[0.5, 1.6])
    assert (blurred.causes[0].name, "does not prove" in blurred.note) == ("aten::view", True)


def test_where_nothing_stands_out_it_says_so_and_names_the_packages():
    found = explain(BASE, evidence(MM, GELU, FORWARD, pace=1.3), packages={"triton": ["3.8", "3.9"]})
    assert [(cause.kind, cause.name, cause.share) for cause in found.causes] == [("package", "triton", None)]
    assert found.note.startswith("Nothing in the evidence explains")


def test_a_rate_that_fell_is_a_slowdown():
    head = evidence(MM, GELU, FORWARD, op("copy_", 10))
    assert explain(BASE, head, 0.5, unit="tok/s", better="higher").causes[0].text.endswith("100% of the slowdown")
    assert "says nothing of" in explain(BASE, head, unit="GB").note


def test_unchanged_generated_code_is_told():
    assert [explain(compiled(5), compiled(9, digest=d)).same_code for d in "ab"] == [True, False]
    assert explain(BASE, BASE, 1.3).same_code is None


def test_many_small_operators_make_one_cause():
    (cause,) = explain(BASE, evidence(MM, GELU, FORWARD, *(op(f"check{n}", 0.3) for n in range(12)))).causes
    assert (cause.text.startswith("aten::check0 and 11 more operators"), cause.share) == (True, 1.0)


def test_samples_that_fell_on_a_neighbour_are_no_cause():
    head = compiled(4, function("", 1, "wrapper"))
    assert explain(compiled(5), head, 1.5, paired=False).causes == []


def test_a_sleep_keeps_its_share_on_a_slow_machine():
    head = evidence(MM, GELU, FORWARD, function("wait", 500), pace=2)
    assert explain(BASE, head, paired=False).causes[0].share == 0.99


def test_other_work_is_named_where_a_crowded_machine_spoils_the_profile():
    head = evidence(op("mm", 2, dtypes="float64"), op("gelu", 3), FORWARD)
    [cause] = explain(BASE, head, ratio=4.4).causes
    assert (cause.text, cause.share) == ("aten::mm runs in float64 instead of float32", None)


def symbol(name, ms, library="libtorch_cpu", size=100, vectors=0):
    row = {"within": "aten::gelu", "library": library, "name": name, "size": size, "seconds": ms / 1e3}
    return row | {"samples": 20 * ms, "vector_samples": {256: vectors}}


@pytest.mark.parametrize(
    ("symbols", "words"),
    [
        ([symbol("gelu_kernel", 9)], "it runs gelu_kernel in libtorch_cpu as before"),
        ([symbol("gelu_kernel", 9, size=900)], "other machine code, of 900 bytes instead of 100"),
        ([symbol("erff", 9, "libm")], "erff in libm runs in place of gelu_kernel in libtorch_cpu"),
        ([symbol("gelu_kernel", 9, vectors=90)], "50% of its time is in AVX2 instructions instead of 0%"),
        ([], "is not known, as there are too few samples"),
    ],
)
def test_a_slower_operator_comes_with_what_is_known_of_its_native_code(symbols, words):
    base = evidence(MM, GELU, symbols=[symbol("gelu_kernel", 3)])
    assert words in explain(base, evidence(MM, op("gelu", 9), symbols=symbols)).causes[0].text


def test_an_extension_that_the_timer_calls_itself_is_named_by_its_samples():
    def side(ms):
        return evidence(function("", ms) | {"samples": 0}, symbols=[symbol("cost", ms, "_native") | {"within": ""}])

    assert "9 ms instead of 3 ms outside any operator, in cost in _native" in explain(side(3), side(9)).causes[0].text


def test_a_library_is_named_only_if_the_call_runs_it():
    def side(version, ms):
        libraries = {"Math Kernel Library": version, "MKL-DNN": version}
        return evidence(op("gelu", ms), symbols=[symbol("dnnl_gelu", ms)], libraries=libraries, packages=[])

    versions = explain(side("1", 3), side("2", 9), packages={"torch": ["1", "2"]}).causes[-1]
    assert versions.text == "the versions differ: torch 1 -> 2, MKL-DNN 1 -> 2"


def test_changed_code_names_its_helpers_and_the_new_setting_of_its_generator():
    old = {f"torch._inductor.config.{name}": 1 for name in ("worker_timeout", "triton.tiles", "cpp.simdlen")}
    new = dict.fromkeys(old, 2) | {f"torch._inductor.config.{name}": 1 for name in ("a", "b", "c", "cpp.two_steps")}
    base, head = compiled(5, config=old, helpers=["welford"]), compiled(8, digest="b", config=new, helpers=["sum"])
    [cause] = explain(base, head).causes
    assert all(words in cause.text for words in ("no longer calls welford", "now calls sum", "cpp.two_steps is new"))
    assert not any(words in cause.text for words in ("timeout", "tiles", "config.a "))


def test_another_build_of_python_is_a_cause_only_if_all_python_moved():
    base = evidence(MM, function("forward", 6), build={"interpreter": "3.11 with --with-lto"})
    head = evidence(MM, function("forward", 9), build={"interpreter": "3.11 with no optimizations"})
    assert [explain(base, head | {"yardstick": pace}).causes[0].name for pace in (1.5, 1)] == ["interpreter", "forward"]


def test_a_kernel_whose_evidence_has_the_same_facts_is_still_explained():
    verdict = Verdict("s", "s", "c/gemm", "registers", Outcome.REGRESSED, "by an exact count", 2.0, exact=True)
    kernels = ({"name": "gemm", "facts": {"registers": 32}, "arguments": {"BLOCK": size}} for size in ("64", "128"))
    found = explain_case(verdict, *(Witness(as_run(), [Evidence(kernels=[kernel])]) for kernel in kernels))
    assert found.causes[0].text == "BLOCK is 128 instead of 64"
