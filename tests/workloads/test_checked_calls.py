"""What one process finds out about its own calls: wrong values, and memory. On real torch."""

import re
import statistics

import pytest

pytestmark = [pytest.mark.in_process, pytest.mark.slow]


def cases(project, script, kinds, **keys):
    flags = project.function_suite(script, max_seconds=0.1, matrix={"kind": list(kinds)}, **keys)
    result = project.bench(*flags)
    return {case["params"]["kind"]: case for case in result.json["cases"]}, result


def errors(project, script, expected, **keys):
    """`expected` has, for each kind, a phrase of its error, or None where it must work."""
    project.env["NIGHTBENCH_EVIDENCE"] = "false"  # it comes after all checks, and takes longer than they do
    found, _ = cases(project, script, expected, **keys)
    said = {kind: case["error"] for kind, case in found.items()}
    assert {
        kind: text if text and text in (said[kind] or "") else said[kind] for kind, text in expected.items()
    } == expected
    return found


NOT_FINITE = """
    import itertools, time, torch
    def setup(params, device):
        x, calls, weight = torch.rand(8, 8), itertools.count(), torch.ones(1)
        def diverges():
            if (loss := weight * 1e10).isfinite():
                time.sleep(0.002)
                weight.mul_(100)
            return {"loss": loss}
        runs = {"nan": lambda: x * torch.nan, "number": lambda: float("inf"), "diverges": diverges}
        runs |= {"mask": lambda: x.tril().log(), "late": lambda: x.log() if next(calls) < 9 else x.tril().log()}
        runs |= {"items": lambda: iter([x * (torch.nan if next(calls) > 5 else 1)])}
        runs |= {"all masked": lambda: (x.tril() * (next(calls) < 9)).log()}
        return runs[params["kind"]]
"""


def test_nan_or_infinity_in_any_call_fails_the_case_unless_the_suite_expects_it(project, worker_in_process):
    expected = {"nan": "NaN in 64 of the 64 values of the output of the first call", "number": "infinity in the output"}
    expected |= {"diverges": "infinity in the output.loss of a later call", "mask": None, "late": "-infinity in 28"}
    errors(project, NOT_FINITE, expected | {"items": "of a later call", "all masked": "64 of the 64"})
    assert errors(project, NOT_FINITE, {"nan": None}, metrics={"output": {"finite": False}})["nan"]["output"]
    assert "output" not in errors(project, NOT_FINITE, {"nan": None}, metrics={"output": {"better": "none"}})["nan"]


REFERENCES = """
    import itertools, torch
    def setup(params, device):
        x, out, calls = torch.rand(64, 8), torch.zeros(64, 8), itertools.count()
        def half():
            torch.mul(x[:32], 2, out=out[:32])
            return out
        def half_of_new():
            new = torch.empty_like(x).nan_to_num_()
            new[:32] = x[:32] * 2
            return new
        fill, double, turn = lambda: torch.mul(x, 2, out=out), lambda: x * 2, [0]
        def in_turns():
            turn[0] ^= 1
            return x + (turn[0] ^ 1)
        kind = params["kind"]
        run, reference = {
            "accumulates": (lambda: out.add_(x * 2), double),
            "zeros later": (lambda: x * 2 * (next(calls) < 20), x * 2),
            "half": (half, fill),
            "half of a copy": (half, lambda: fill().clone()),
            "half of a value": (half, kind == "half of a value" and fill()),
            "half in numpy": (lambda: half().numpy(), lambda: fill().numpy()),
            "zero items later": (lambda: iter([x * 2 * (not next(calls))]), [x * 2]),
            "passes one through": (lambda: (x * 2, out), lambda: (x + x, out)),
            "half of new": (half_of_new, double),
            "whole": (fill, fill),
            "has a state": (lambda: x.add_(1).clone(), lambda: x + 1),
            "takes turns": (in_turns, lambda: x + turn[0]),
            "returns its input": (lambda: x.t(), lambda: x.t().clone()),
        }[kind]
        return {"run": run, "reference": reference}
"""


def test_timed_calls_are_held_to_the_reference_and_a_shared_buffer_proves_nothing(project, worker_in_process):
    expected = dict.fromkeys(["accumulates", "zeros later", "zero items later"], "the first call was right, but in a")
    expected |= dict.fromkeys(
        ["half", "half of a copy", "half of a value", "half in numpy"], "a buffer that the reference shares"
    )
    expected |= {"half of new": "differs from the reference"}
    errors(
        project,
        REFERENCES,
        expected | dict.fromkeys(["whole", "has a state", "takes turns", "returns its input", "passes one through"]),
    )


def test_zeros_after_the_first_call_get_no_speedup_over_a_baseline(project, worker_in_process):
    script = """
        import itertools, torch
        def setup(params, device):
            x, calls = torch.rand(64, 8), itertools.count()
            if params["state"]:
                return lambda: x.add_(1)
            return lambda: x * (params["kind"] == "eager" or not next(calls))
    """
    keys = {"baseline": {"kind": "eager"}}
    expected = {"eager": None, "mine": "in a timed one the output differs from the baseline"}
    errors(project, script, expected, params={"state": False}, **keys)
    errors(project, script, {"eager": None, "mine": None}, params={"state": True}, **keys)


@pytest.mark.parametrize(
    ("metrics", "said"),
    [({"time": {"rtol": 0.1}}, "belongs in [metrics.output]"), ({"output": {"min_change": 0.1}}, "takes rtol")],
)
def test_an_option_in_the_wrong_table_is_refused(project, metrics, said):
    project.bench(*project.function_suite("", 0.1, metrics=metrics)).expect(2, said)


MEMORY = """
    import collections, time, numpy, torch
    def setup(params, device):
        kind, weights, kept = params["kind"], torch.ones(10_000_000), []
        recent, last = collections.deque(maxlen=6), [None]
        def run():
            time.sleep(0.002)
            if kind == "many lines":
                return sum(n % 7 for n in range(30_000))
            if kind == "numpy":
                return float(numpy.ones(2_500_000).sum())
            x = torch.ones(7_000_000 if kind == "more" else 5_000_000)
            if kind in ("leak", "cache"):
                (kept if kind == "leak" else recent).append(x[:500_000].clone())
            if kind == "replaces":  # a small leak, beside a list that each call frees
                kept.append(bytes(50_000))
                last[0] = [x]
                time.sleep(0.3)
            if kind == "objects":
                kept.append([str(number) for number in range(2000)])
            return x[0] + weights[0]
        return {"run": run, "metrics": lambda: {"wait_ms": 3}}
"""


def test_memory_is_the_calls_own_and_growth_is_a_leak_unless_it_ends(project, probe_in_process):
    found, result = cases(
        project, MEMORY, ["plain", "more", "numpy", "leak", "cache", "objects", "replaces", "many lines"]
    )

    def megabytes(metric, *kinds, scale=1e3):
        return [statistics.median(found[kind]["metrics"][metric]["samples"]) * scale for kind in kinds]

    assert megabytes("peak memory", "plain", "more", "numpy") == pytest.approx([20, 28, 20], rel=0.005)
    assert megabytes("peak memory", "many lines") == [0.25], "what follows the lines takes memory too"
    assert megabytes("held memory", "plain") == pytest.approx([40], rel=0.005)
    assert megabytes("memory growth", "plain", "cache", "leak", scale=1) == [0, 0, pytest.approx(2, rel=0.05)]
    assert megabytes("memory growth", "replaces", scale=1) == pytest.approx([0.05], rel=0.2)
    assert megabytes("memory growth", "objects", scale=1)[0] > 0.05
    shown = [re.split(r"  +", line)[1] for line in result.stderr.splitlines() if line.startswith("own/kind=objects  ")]
    assert shown == ["time", "peak memory", "memory growth", "wait_ms"]
