"""The dtype `auto`. A case records the dtype that it stands for, so its series is that dtype's series."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from nightbench.workloads.base import Case

DtypeOrAuto = Literal["auto", "bfloat16", "float16", "float32"]
USUAL, ON_OLD_CARDS = "bfloat16", "float16"
_FIRST_WITH_BFLOAT16 = (8, 0)


def with_dtype_chosen(case: Case, device: str, torch: Mapping[str, Any]) -> Case:
    if case.params["dtype"] != "auto":
        return case
    is_old = device == "cuda" and tuple(torch["capability"]) < _FIRST_WITH_BFLOAT16
    return dataclasses.replace(case, params=case.params | {"dtype": ON_OLD_CARDS if is_old else USUAL})
