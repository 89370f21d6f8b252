"""Job: keep the GPU busy with matrix products, so that the host can see what the driver reports under load."""

from __future__ import annotations

import os
import time
from typing import Any

import torch

_WIDTH, _PRODUCTS_AT_ONCE = 2048, 20
_RAMP_SECONDS = 0.5  # for the clock to leave its idle state


def run(seconds: float) -> dict[str, Any]:
    matrix = torch.randn(_WIDTH, _WIDTH, dtype=torch.float16, device="cuda")

    def multiply_for(duration: float) -> list[float]:
        start = time.time()
        while time.time() - start < duration:
            for _ in range(_PRODUCTS_AT_ONCE):
                torch.mm(matrix, matrix)
            torch.cuda.synchronize()
        return [start, time.time()]

    torch.mm(matrix, matrix)  # loads cuBLAS
    multiply_for(_RAMP_SECONDS)
    return {"timed": [multiply_for(seconds)], "pid": os.getpid()}
