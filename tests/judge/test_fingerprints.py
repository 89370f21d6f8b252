"""What a fingerprint tells apart, and what it takes for the same."""

import collections
import dataclasses
import json
import random
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nightbench.judge.outputs.gaps import Fit, weigh
from nightbench.judge.outputs.sides import judge_in_pairs
from nightbench.model.verdict import Outcome, Verdict
from nightbench.worker.leaves import flat_slice
from support.fingerprinting import output_of

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
BLANK = Verdict("s", "s", "a", "output", Outcome.INCONCLUSIVE, "")


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def weighed(base, head, **keys):
    first = output_of(base)
    return weigh([first], output_of(head, **keys), [first] * 3)


def is_same(base, head, **keys):
    return weighed(base, head, **keys).fit is Fit.SAME


@pytest.mark.parametrize("seed", range(40))
def test_a_wrong_row_and_two_swapped_rows_show_and_rounding_does_not(seed):
    """With fixed seeds, as a fingerprint misses about one in fifty of the shortest rows in bfloat16."""
    chance = random.Random(seed)
    rows, columns, dtype = chance.randint(2, 3000), chance.randint(16, 300), chance.choice(DTYPES)
    exact, row = randn(rows, columns, seed=seed), seed % (rows - 1)
    right = exact.to(dtype)
    rounded = (exact * (1 + torch.finfo(dtype).eps * randn(rows, columns, seed=1))).to(dtype)
    wrong, swapped = rounded.clone(), rounded.clone()
    wrong[row], swapped[[row, -1]] = randn(columns, seed=seed + 1), rounded[[-1, row]]
    assert [is_same(right, head) for head in (rounded, wrong, swapped)] == [True, False, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_row_of_a_large_output_is_found_and_placed(dtype):
    right = torch.randn(8192, 1024, generator=torch.Generator().manual_seed(0)).to(dtype)
    wrong = right.clone()
    wrong[5000] = 0
    assert "within [4992:5120]" in weighed(right, wrong).text


@settings(max_examples=60)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.randoms(), st.data())
def test_a_slice_of_any_layout_is_that_of_the_flat_tensor(shape, chance, data):
    tensor = randn(*shape).permute(chance.sample(range(len(shape)), len(shape)))
    start = data.draw(st.integers(0, tensor.numel() - 1))
    stop = data.draw(st.integers(start + 1, tensor.numel() + 3))
    assert torch.equal(flat_slice(tensor, start, stop), tensor.flatten()[start:stop])


@dataclasses.dataclass(slots=True)
class Result:
    logits: object
    loss: float = 1.0


class Plain:
    def __init__(self, value):
        self.value, self.itself, self._id = value, self, id(self)


WRAPPERS = {
    "nested": lambda x: {"a": [1, (x, None)], "b": "text"},
    "dataclass": Result,
    "object": Plain,
    "named tuple": collections.namedtuple("Pair", "one other", defaults=[2]),
    "numpy": lambda x: x.numpy()[::-1],
    "list of floats": lambda x: x.flatten().tolist(),
    "rows of floats": torch.Tensor.tolist,
    "number": lambda x: x.abs().sum().item(),
    "ints": lambda x: x.round().long(),
    "bools": lambda x: x > 0,
    "text": lambda x: str(x.round().tolist()),
    "mixed list": lambda x: [0.5, *(x.flatten().round().long() + 10**6).tolist()],
    "private": lambda x: types.SimpleNamespace(_values=x, name="a"),
    "complex": lambda x: torch.complex(x, x).conj(),
    "sparse": lambda x: x.relu().to_sparse(),
    "tiny": lambda x: x * 1e-30,
    "huge": lambda x: x * 1e30,
    "masked": lambda x: x.masked_fill(torch.eye(20, dtype=bool), -torch.inf),
    "masked with the lowest": lambda x: x.masked_fill(torch.eye(20, dtype=bool), torch.finfo(x.dtype).min),
    "float8": lambda x: x.to(torch.float8_e4m3fn),
    "many": lambda x: {f"layer{n}": x[n % 20] + n / 100 for n in range(300)},
    "graph": lambda x: x.clone().requires_grad_() * 2,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_whatever_a_call_returns_is_compared_in_a_few_kilobytes(wrap):
    right = randn(20, 20).float()
    wrong = right.clone()
    wrong[7] += 3
    assert (is_same(wrap(right), wrap(right.clone())), is_same(wrap(right), wrap(wrong))) == (True, False)
    assert len(json.dumps(output_of(wrap(right)).as_json())) < 4000


X = randn(6, 6).float()


@pytest.mark.parametrize(
    ("head", "said"),
    [
        ({"x": X.double()}, "the output.x is float64[6, 6] instead of float32[6, 6]"),
        ({"x": X.flatten()}, "is float32[36] instead of"),
        ({"y": X}, "has output.y in place of output.x"),
        (None, "the output is nothing"),
        ({"x": X.t()}, "as values in another order would"),
        ({"x": X.where(X > -1, torch.nan)}, "NaN or infinity in other places"),
    ],
)
def test_the_reason_says_what_has_changed(head, said):
    assert said in weighed({"x": X}, head).text


def test_a_layout_in_memory_and_an_order_of_keys_are_no_change():
    assert is_same({"a": X, "b": (X.sum(),)}, {"b": [X.sum().item()], "a": X.t().contiguous().t()})


def test_the_users_tolerance_replaces_the_dtypes_but_never_covers_integers():
    assert [is_same(X, X * 1.02, rtol=rtol) for rtol in (None, 0.01, 0.05)] == [False, False, True]
    assert [is_same(X, X * 1.0001, rtol=rtol) for rtol in (None, 1e-5)] == [True, False]
    assert not is_same(torch.tensor([1 << 60, 2]), torch.tensor([(1 << 60) + 1, 2]), rtol=0.5)


def test_a_damaged_fingerprint_does_not_pass():
    base, head = output_of(X), output_of(X * 2)
    head.calls["first"][0].sums += "***"
    assert "is damaged" in weigh([base], head, [base] * 3).text


def test_a_value_that_cannot_be_read_is_named():
    sides = [output_of([X, object()])] * 3
    assert "not compared: output[1] (object)" in judge_in_pairs(BLANK, sides, sides).verdict.reason


def settled(draw_base, draw_head, rtol=1e-3):
    bases, heads = [], []
    while True:
        bases, heads = [*bases, draw_base()], [*heads, draw_head()]
        heads[-1].rtol = rtol  # so that no probe is asked for
        verdict, _, need = judge_in_pairs(BLANK, bases, heads)
        if not need:
            return verdict.verdict, len(bases)


@pytest.mark.parametrize("noise", [0.002, 0.05, 3])
def test_a_number_that_varies_by_itself_is_not_blamed(noise):
    chance = random.Random(0)
    found = [settled(*[lambda: output_of(chance.gauss(1, noise))] * 2)[0] for _ in range(150)]
    assert Outcome.CHANGED not in found


def test_a_change_beyond_the_scatter_is_blamed_and_a_scatter_that_hides_all_proves_nothing():
    seeds = iter(range(1000))

    def noisy(size, scale=1):
        return lambda: output_of(scale * (randn(40, 40, seed=9999) + size * randn(40, 40, seed=next(seeds))).float())

    assert settled(noisy(0.01), noisy(0.01))[0] is Outcome.SAME
    assert settled(noisy(0.01), noisy(0.01, 1.2))[0] is Outcome.CHANGED
    assert settled(noisy(5), noisy(5))[0] is Outcome.INCONCLUSIVE
    assert settled(noisy(5), noisy(5, 2))[0] is Outcome.CHANGED


def test_timed_calls_count_only_where_the_bases_calls_are_all_alike():
    assert settled(lambda: output_of(X, X, X), lambda: output_of(X, X, X, X * 0, X)) == (Outcome.CHANGED, 3)
    assert settled(lambda: output_of(X, X * 1.01, X, X * 9), lambda: output_of(X, X * 1.01, X, X * 30)) == (
        Outcome.SAME,
        1,
    )
