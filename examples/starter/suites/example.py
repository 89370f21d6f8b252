from collections.abc import Callable
from typing import Any

import torch


def attention(params: dict[str, Any], device: str) -> Callable[[], torch.Tensor]:
    """Set up here, and return what is to be timed."""
    q, k, v = torch.randn(3, 1, 8, params["length"], 64, device=device)
    return lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v)
