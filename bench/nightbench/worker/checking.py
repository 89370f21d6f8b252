"""A fast wrong kernel is no result."""

from __future__ import annotations

import torch

from .protocol import Problem

# Rounding in 16 bits leaves about 30 dB or more. A wrong kernel leaves about none.
LEAST_AGREEMENT_DB = 10.0
_IDENTICAL_DB = 200.0
_CHUNK = 1 << 24


def relative_error(reference: torch.Tensor, actual: torch.Tensor) -> float:
    """The norm of the difference over the norm of the reference. In chunks, as outputs can fill the device."""
    if reference.shape != actual.shape:
        raise Problem(f"the output has the shape {list(actual.shape)} instead of {list(reference.shape)}")
    noise = signal = 0.0
    for expected, found in zip(reference.detach().flatten().split(_CHUNK), actual.detach().flatten().split(_CHUNK)):
        expected = expected.to(found.device).double()
        noise += float((expected - found.double()).square().sum())
        signal += float(expected.square().sum())
    return 0.0 if noise == 0 else (noise / signal if signal else float("inf")) ** 0.5


def agreement_db(eager: torch.Tensor, compiled: torch.Tensor, least: float = LEAST_AGREEMENT_DB) -> float:
    """Signal to noise, which must reach `least`. For two eager outputs this still catches NaN."""
    if not compiled.isfinite().all():
        raise Problem("the output holds NaN or infinity")
    error = relative_error(eager, compiled)
    agreement = _IDENTICAL_DB if error == 0 else float(-20 * torch.tensor(error).log10())
    if not agreement >= least:
        raise Problem(f"the compiled output differs from eager's: {agreement:.1f} dB of signal to noise")
    return agreement
