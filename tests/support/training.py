"""A `function` suite: one step of training a small transformer with AdamW. PLANT names a fault that it then has."""

import os
import time

import torch
from torch import nn
from torch.nn import functional

PLANT = os.environ.get("PLANT", "")
WIDTH, HEADS, WORDS = 128, 4, 512


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=PLANT != "mask")
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        hidden = functional.gelu(self.up(x))
        if PLANT == "activation":  # the same values, in a tensor that is 40% wider
            hidden = functional.pad(hidden, (0, round(0.4 * 4 * WIDTH)))[..., : 4 * WIDTH]
        return x + self.down(hidden)


def slow_down_tracing():
    """Dynamo then spends as long again on each function that it traces."""
    from torch._dynamo import symbolic_convert

    usual = symbolic_convert.InstructionTranslator.run

    def run(translator):
        start = time.perf_counter() - sum(torch._dynamo.utils.compilation_time_metrics.get(backend, ()))
        try:
            return usual(translator)
        finally:
            time.sleep(time.perf_counter() - sum(torch._dynamo.utils.compilation_time_metrics.get(backend, ())) - start)

    backend, symbolic_convert.InstructionTranslator.run = "OutputGraph.call_user_compiler", run


def setup(params, device):
    torch.set_num_threads(2 if PLANT == "threads" else 1)
    blocks = [Block(params.get("dropout", 0.0)) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)).to(device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    tokens = torch.randint(WORDS, (4, 65), device=device)
    if PLANT == "tracing":
        slow_down_tracing()
    backend = "inductor" if PLANT == "compiled" else params.get("backend")
    forward = torch.compile(model, backend=backend) if backend else model

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=params.get("autocast", False)):
            loss = functional.cross_entropy(forward(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward(retain_graph=PLANT == "graph")
        if PLANT == "clipping":
            nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        optimizer.step()
        if PLANT == "graph":
            losses.append(loss)
        return loss

    return step
