"""What the host knows of torchao's recipes. The worker's quantization.py turns them into configs."""

import re

from nightbench.base.errors import suggest

TORCHAO_PACKAGES = ["torchao", "numpy"]  # torchao imports NumPy without declaring it

_INTX = "int8_dynamic_activation_intx_weight"
_RECIPE = re.compile(
    r"int8wo|int8dq(_prefill_wo_decode)?|float8wo|float8dq(-tensor|-row)?|int4wo(-(32|64|128|256)(-hqq)?)?"
    rf"|{_INTX}-[1-8]-\d+-([Tt]rue|[Ff]alse|[01])"
)
_EXAMPLES = ("int8wo", "int8dq", "float8wo", "float8dq-tensor", "float8dq-row", "int4wo-128", f"{_INTX}-4-32-true")


def check_recipe(name: str, unquantized: str) -> str:
    if name != unquantized and not _RECIPE.fullmatch(name):
        raise ValueError(f"unknown recipe '{name}'. {suggest(name, (unquantized, *_EXAMPLES))}")
    return name


def recipe_needs_gpu(name: str) -> str | None:
    return name if name.startswith(("int4wo", "float8dq")) else None
