import pytest
import torch

from nightbench.worker import checking
from nightbench.worker.protocol import Problem

EXACT = torch.randn(20_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def judged(eager_error, compiled_error, in_float64=lambda: {"gradients": EXACT}):
    noises = torch.randn(2, len(EXACT), generator=torch.Generator().manual_seed(1))
    eager, compiled = (
        (EXACT + size * noise).float() for size, noise in zip((eager_error, compiled_error), noises, strict=True)
    )
    return checking.check_outputs({"gradients": eager}, {"gradients": compiled}, in_float64, 30)


def test_rounding_like_eagers_own_passes_and_both_errors_are_recorded():
    agreement, details = judged(0.1, 0.25)
    assert agreement < 15
    errors = {"eager": pytest.approx(0.1, rel=0.05), "compiled": pytest.approx(0.25, rel=0.05)}
    assert details == {"errors_against_float64": {"gradients": errors}}


@pytest.mark.parametrize(("eager", "compiled"), [(0.1, 0.35), (1e-7, 0.05), (0.7, 3)])
def test_an_error_far_above_eagers_own_fails(eager, compiled):
    with pytest.raises(Problem, match="error against float64"):
        judged(eager, compiled)


def test_an_eager_too_noisy_to_judge_by_is_said():
    assert "the compiled gradients cannot be checked" in judged(1.3, 1.3)[1]["unchecked"]


def test_nan_fails_however_noisy_eager_is():
    with pytest.raises(Problem, match="NaN"):
        judged(1.3, float("nan"))


def test_no_room_for_float64_costs_only_a_case_that_needs_it():
    def too_large():
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    assert judged(1e-4, 1e-4, too_large)[1] == {}
    with pytest.raises(torch.cuda.OutOfMemoryError):
        judged(0.1, 0.1, too_large)
