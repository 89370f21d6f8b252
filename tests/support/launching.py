"""Launch code as users write it, for the `kernels` workload. Each function is one way, and `setup` chooses by name."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def double(x, out, count, BLOCK: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + place, 2 * tl.load(x + place, place < count), place < count)


@triton.jit
def product(x, out, count, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 16, "too small")
    place, total = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK), tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, count, BLOCK * BLOCK):
        total += tl.dot(tl.load(x + start + place), tl.load(out + start + place))
    tl.store(out + place, total)


@triton.jit
def copy_tile(source, out):
    out.store([0, 0], source.load([0, 0]))


def plain(x):
    """With the questions that launch code asks of its card."""
    assert (
        x.is_cuda and torch.cuda.is_available() and x.device == triton.runtime.driver.active.get_active_torch_device()
    )
    assert torch.cuda.get_device_capability(x.device) in ((8, 0), (9, 0))
    layer = torch.nn.Linear(4, 4).cuda()
    assert torch.version.cuda and layer(torch.ones(4, device="cuda")).is_cuda and layer.half().weight.is_cuda
    with torch.inference_mode():
        assert all(each.is_cuda for each in (x.cuda(), x.to("cuda"), torch.ones(1).to("cuda", torch.half)))
    assert torch.empty_like(x).data_ptr() != x.data_ptr() == x.view(-1).data_ptr()
    torch.randn(4, device=x.device, generator=torch.Generator(device=x.device).manual_seed(1))
    lengths = torch.tensor([3, 2048])
    with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.Stream()), torch.cuda.nvtx.range("plain"):
        grid = (torch.cuda.get_device_properties(x.device).multi_processor_count,)
        block = lengths.max().item()
        double[grid](x, torch.tensor([1.0] * 16, dtype=x.dtype, device="cuda"), x.numel(), block)
    torch.cuda.synchronize()


def variants(x):
    for each, block in ((x, 1024), (x, 1024), (x, 512), (x[1:], 512)):
        double[(1,)](each, x, 4096, block)


def occupancy(x):
    kernel = double.warmup(x, x, 4096, 4096, grid=(1,))
    kernel._init_handles()
    kernel[(65536 // kernel.n_regs, 1, 1)](x, x, 4096, 4096)


def tuned(x):
    configs = [triton.Config({"BLOCK": block}, num_stages=stages) for block, stages in ((8, 2), (16, 2), (32, 99))]
    triton.autotune(configs, key=["count"])(product)[(1,)](x, x, 4096)


def spilling(x):
    product[(1,)](x, x, 4096, 32, num_warps=1, maxnreg=32)


def too_large(x):
    product[(1,)](x, x, 4096, 32, num_stages=99)
    double[(1,)](x, x, 4096, 1024)


def broken(x):
    double[(1,)](x, x, 4096, 1000)


def descriptors(x):
    copy_tile[(1,)](*[TensorDescriptor.from_tensor(x.view(64, 64), [64, 64])] * 2)


def needs_values(x):
    double[(1,)](x, x, int(x.max().item()), 1024)


def on_the_cpu(x):
    double[(1,)](x, torch.empty(4096, dtype=x.dtype), 4096, 64)


def nothing(x):
    return x @ x


def training(x):
    layer = torch.nn.Linear(64, 64).to(x.device).half()
    step = torch.compile(lambda x: torch.dropout(layer(x.view(64, 64)).sin(), 0.1, True), mode="max-autotune")
    step(x).sum().backward()
    torch.compile(lambda x: x.sin().softmax(-1) * 2, dynamic=True)(x.requires_grad_()).sum().backward()


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, count, x):
        double[(1,)](x, out := torch.empty_like(x), count, 256)
        return out, torch.empty_like(x)

    @staticmethod
    def backward(context, gradient, unused):
        double[(1,)](gradient.contiguous(), unused, gradient.numel(), 128)
        return None, unused


def own_backward(x):
    Doubling.apply(4096, x.requires_grad_().sin())[0].float().sum().backward()
    assert (x.grad.shape, x.grad.dtype, x.grad.device) == (x.shape, x.dtype, x.device)


@torch.library.custom_op("launching::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    double[(4,)](x, out := torch.empty_like(x), 4096, 32)
    return out


doubled.register_fake(lambda x: torch.empty_like(x))
library = torch.library.Library("launching", "FRAGMENT")
library.define("double_(Tensor(a!) x) -> ()")
library.impl("double_", lambda x: double[(8,)](x, x, 4096, 16) and None, "CUDA")


def custom_operators(x):
    torch.ops.launching.double_(doubled(x))


def custom_operator_compiled(x):
    torch.compile(lambda x: doubled(x).cos(), fullgraph=True)(x)


def own_kernel_compiled(x):
    def with_own_kernel(x):
        double[(4,)](x, out := torch.empty_like(x), 4096, 1024)
        return out.cos()

    torch.compile(with_own_kernel, mode="reduce-overhead", fullgraph=True)(x)


EAGER = plain, variants, occupancy, descriptors, own_backward, custom_operators
COMPILED = training, own_kernel_compiled, custom_operator_compiled


def setup(params, device):
    x = torch.randn(4096, device=device, dtype=torch.float16)
    double[(1,)](x, x, 4096, 64)  # the set-up's kernels are no part of the case
    ways = globals().get(params["way"]) if params["way"].isupper() else map(globals().get, params["way"].split("+"))
    return lambda: [way(x.detach()) for way in ways]
