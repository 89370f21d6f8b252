from collections import Counter, defaultdict

import pytest
import torch
from torch.overrides import TorchFunctionMode

from nightbench.checkpoints.tiny import save_tiny_llama
from support.fitted import CAPABILITIES
from support.in_process_worker import probe_in_process, without_inductor  # noqa: F401
from support.virtual_cuda import VirtualCuda


class OnTheCpu(TorchFunctionMode):
    """Puts on the CPU what was meant for the card, and charges the card 50 µs for each operation."""

    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_function__(self, function, _, arguments=(), options=None):
        def moved(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value) in ("cuda", "xpu") else value

        self.cuda.launch(50e-6)
        return function(*map(moved, arguments), **{name: moved(value) for name, value in (options or {}).items()})


@pytest.fixture
def card(request, monkeypatch, tmp_path):
    """Tensors stay on the CPU, time is virtual, and no compiler is behind torch.compile."""
    from torch._inductor import config

    name = getattr(request, "param", "A100")
    facts = {"device": "xpu"} if name == "Intel" else {"capability": tuple(CAPABILITIES[name])}
    cuda = VirtualCuda(monkeypatch, **facts)
    cuda.inductor = Counter()
    monkeypatch.setattr(torch._dynamo.utils, "counters", defaultdict(Counter, inductor=cuda.inductor))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.chdir(tmp_path)
    with config.patch(coordinate_descent_tuning=False), OnTheCpu(cuda):  # micro sets it for good
        yield cuda


@pytest.fixture
def tiny_llama(tmp_path):
    save_tiny_llama(tmp_path / "tiny")
    return tmp_path / "tiny"
