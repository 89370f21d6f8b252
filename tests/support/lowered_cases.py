"""`python -m support.lowered_cases CASES.json REPORTS.json`: what each case's own compile call gives on its card."""

import json
import sys
from pathlib import Path

import torch
from torch._subclasses import FakeTensorMode

from support import lowering

lowering.pretend()

from nightbench.worker import micro  # noqa: E402
from nightbench.worker.decoder import Decoder, Dimensions  # noqa: E402
from nightbench.worker.llama import CompileOptions, Generator  # noqa: E402
from nightbench.worker.protocol import Skip  # noqa: E402


def _make_fake(model):
    state = {
        name: torch.empty(weight.shape, dtype=weight.dtype)
        for name, weight in model.named_parameters(remove_duplicate=False)
    }
    model.load_state_dict(state, assign=True)


def lower_llama(params, dtype, architecture):
    with torch.device("meta"):
        decoder = Decoder(Dimensions(**architecture)).to(dtype).requires_grad_(False)
    with FakeTensorMode(), torch.device("cuda:0"):
        _make_fake(decoder)
        decoder.allocate_cache(params["batch_size"], 206)
        tokens, positions = torch.zeros(params["batch_size"], 1, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    generator = Generator(decoder, params["temperature"], params["top_k"])
    generator.compile(CompileOptions.of(params, "cuda"), decode=True, prefill=False)
    return lowering.lower(generator.decode_step, tokens, positions)


def lower_micro(params, dtype, architecture):
    model, x = micro.build(params["model_type"], params["shape"], dtype, "meta")
    with FakeTensorMode(), torch.device("cuda:0"):
        _make_fake(model)
        x = torch.empty(x.shape, dtype=dtype)
        micro._require_kernels(model, x.numel() // x.shape[-1], params, "cuda")
        micro._apply_recipe(model, params, "cuda", dtype)
    return lowering.lower(micro._compiled(model, params["compile_mode"], "cuda"), x)


def lower_dynamo(params, dtype, architecture):
    from nightbench.worker import dynamo

    with torch.device("meta"):
        model, x = dynamo._build(params, "meta")
    with FakeTensorMode(), torch.device("cuda:0"):
        _make_fake(model)
        x = torch.empty(x.shape, dtype=x.dtype)
    return lowering.lower(torch.compile(model, mode=params["compile_mode"], dynamic=False), x)


@torch.no_grad()
def report_on(card, workload, params, backends, architecture):
    from torch._inductor import config

    lowering.insert(card)
    dtype = getattr(torch, params["dtype"])
    lower = {"llama": lower_llama, "micro": lower_micro, "dynamo": lower_dynamo}[workload]
    settings = {"coordinate_descent_tuning": False, "max_autotune_gemm_backends": backends}
    with config.patch(settings):
        try:
            return lower(params, dtype, architecture)
        except Skip as reason:
            return {"skipped": str(reason)}


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: report_on(**case) for name, case in cases.items()}))
