"""Compiles for a GPU that is not there: inductor lowers fake CUDA tensors, and Triton makes a cubin of each kernel.

Nothing runs. This changes torch for good, so it needs a process of its own.
"""

import ctypes
import importlib
import re
import textwrap
import types
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
import torch.utils._triton

CARDS = {"T4": (7, 5, 40), "A100": (8, 0, 108), "H100": (9, 0, 132)}
card = types.SimpleNamespace(
    gcnArchName="",
    warp_size=32,
    total_memory=16 << 30,
    L2_cache_size=4 << 20,
    regs_per_multiprocessor=65536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=1024,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=64 << 10,
    shared_memory_per_multiprocessor=64 << 10,
)


def pretend():
    """Before inductor is imported, as its modules take these functions by name."""
    torch.utils._triton.has_triton = lambda *_, **__: True
    torch.utils._triton.triton_hash_with_backend = lambda: "no driver"
    from torch._dynamo.device_interface import CudaInterface

    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        owner.get_device_properties = lambda device=None: card
        owner.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda device=None: (card.major, card.minor)
    torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation or card.major >= 8
    CudaInterface.is_bf16_supported = staticmethod(torch.cuda.is_bf16_supported)
    importlib.import_module("torch._inductor.runtime.triton_helpers").set_driver_to_gpu = lambda: None
    # A CPU build has no device guard for CUDA, so even a fake tensor could not be indexed. The CPU's does nothing.
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]


def insert(name):
    from torch._inductor import utils
    from torch._inductor.runtime.hints import DeviceProperties

    card.name, (card.major, card.minor, card.multi_processor_count) = name, CARDS[name]
    DeviceProperties.create.cache_clear()
    getattr(utils, "_is_big_gpu", utils.is_big_gpu).cache_clear()  # torch 2.16 has both


class _Lowered(BaseException):
    """Ends inductor's work where it would load the code onto the card."""


def lower(compiled, *inputs):
    """Calls what torch.compile returned, with fake tensors, and reports on the code that it would have run."""
    from torch._inductor import config, select_algorithm
    from torch._inductor.graph import GraphLowering

    report = {"choices": []}

    def take_a_triton_choice(self, name, choices, *_, **__):
        """Timing them would take a card."""
        is_triton = [isinstance(choice, select_algorithm.TritonTemplateCaller) for choice in choices]
        report["choices"] += ["triton" if found else "library" for found in is_triton]
        chosen = choices[is_triton.index(True) if any(is_triton) else 0]
        return chosen.output_node(), chosen

    def keep_the_source(lowering):
        report.update(source=lowering.codegen()[0].value, cuda_graphs=config.triton.cudagraphs)
        report["kernels"] = lowering.wrapper_code.src_to_kernel
        raise _Lowered

    need_a_card = ("shape_padding", "benchmark_epilogue_fusion", "joint_graph_constant_folding")
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with (
        config.patch(**dict.fromkeys(need_a_card, False), fx_graph_cache=False, compile_threads=1),
        mock.patch.object(select_algorithm.AlgorithmSelectorCache, "__call__", take_a_triton_choice),
        mock.patch.object(GraphLowering, "compile_to_module", keep_the_source),
        suppress(_Lowered),
    ):
        compiled(*inputs)
    source = report["source"]
    return {
        "choices": sorted(set(report["choices"])),
        "library_calls": sorted(
            set(re.findall(r"^ +(?:\w+ = )?(?:extern_kernels|torch\.ops\.\w+)\.(\w+)", source, re.M))
        ),
        "kernels": [_to_cubin(text, name) for text, name in report["kernels"].items()],
        "cuda_graphs": report["cuda_graphs"],
        "partitions": torch._dynamo.utils.counters["inductor"]["cudagraph_partitions"],
    }


def _to_cubin(source, name):
    import triton
    from torch._inductor.codecache import PyCodeCache
    from triton.backends.compiler import GPUTarget

    tuner = getattr(PyCodeCache.load(re.sub(r"Placeholder\.\w+_NAME", name, textwrap.dedent(source))), name)
    meta = tuner._create_compile_meta(tuner.configs[0])
    kernel = triton.compile(
        triton.compiler.ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0]),
        target=GPUTarget("cuda", 10 * card.major + card.minor, card.warp_size),
        options={"num_warps": meta["num_warps"], "num_stages": meta["num_stages"]},
    )
    return {
        "target": re.search(r"^\.target (sm_\d+)", kernel.asm["ptx"], re.M)[1],
        "is_elf": kernel.asm["cubin"].startswith(b"\x7fELF"),
        "tensor_cores": "mma." in kernel.asm["ptx"],
    }
