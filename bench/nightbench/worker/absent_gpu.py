"""Makes torch and Triton believe in a GPU that is not there. Tensors on it hold no values, and no kernel runs.

This changes both for good, so it needs a process of its own.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses import fake_tensor

from .absent_autograd import Engine
from .kernel_code import resources

_REGISTERS, _MOST_THREADS, _WARP = 65536, 1024, 32
_custom_operators: dict[str, Callable[..., Any]] = {}


def properties_of(card: dict[str, Any]) -> SimpleNamespace:
    """As torch.cuda.get_device_properties gives them."""
    major, minor = divmod(card["capability"], 10)
    return SimpleNamespace(
        name=card["name"],
        major=major,
        minor=minor,
        gcnArchName=card["name"],
        multi_processor_count=card["processors"],
        max_threads_per_multi_processor=card["threads"],
        max_threads_per_block=_MOST_THREADS,
        regs_per_multiprocessor=_REGISTERS,
        warp_size=_WARP,
        total_memory=card["gigabytes"] << 30,
        L2_cache_size=card["cache_megabytes"] << 20,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=card["shared"],
        shared_memory_per_multiprocessor=card["shared"] + (1024 if major >= 8 else 0),
    )


class _Stream(contextlib.nullcontext):  # type: ignore[type-arg]
    """Stands for a stream, an event, or the choice of a device: all that orders work which never runs."""

    cuda_stream, device = 0, torch.device("cuda", 0)

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)

    def synchronize(self, *_: Any) -> None:
        pass

    record = wait = wait_event = wait_stream = record_event = synchronize


def pretend_in_torch(card: SimpleNamespace) -> contextlib.AbstractContextManager[Any]:
    """Returns the mode in which `cuda` tensors can be made."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": card,
        "get_device_capability": (card.major, card.minor),
        "get_device_name": card.name,
        "is_current_stream_capturing": False,
        "mem_get_info": (card.total_memory, card.total_memory),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), 0),
        **dict.fromkeys(("current_stream", "default_stream"), _Stream()),
        **dict.fromkeys(("init", "_lazy_init", "synchronize", "set_device", "empty_cache", "set_rng_state")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _answering(answer))
    for name in ("Stream", "Event", "stream"):
        setattr(torch.cuda, name, _Stream)
    setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or card.major >= 8)  # noqa: B010
    setattr(torch._C, "_cuda_getCurrentRawStream", _answering(0))  # noqa: B010
    # Without a device guard for CUDA, a tensor could not even be indexed. The CPU's does nothing.
    c10 = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]
    _note_custom_operators()
    variable: Any = torch.autograd.Variable
    variable._execution_engine = Engine(variable._execution_engine)
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a real parameter cannot hold a fake tensor
    fake: Any = fake_tensor
    fake.init_gpu_context, torch.utils.swap_tensors = _answering(None), _take_over
    fake.FakeTensorMode.avoid_device_init = True
    # Triton compiles other code for a view that does not begin at a multiple of 16 bytes.
    fake.FakeTensor.data_ptr = lambda tensor: (1 << 40) + tensor.storage_offset() * tensor.element_size()
    return _OnlyOnTheGpu(allow_non_fake_inputs=True)


class _OnlyOnTheGpu(fake_tensor.FakeTensorMode):
    """Tensors on the CPU stay real, so launch code can work its sizes out from them."""

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device = (kwargs or {}).get("device")
        if not types:  # those of its fake tensors
            if device is None or device.type == "cpu":
                return func(*args, **kwargs or {})
            args = tuple(self.from_tensor(each) if isinstance(each, torch.Tensor) else each for each in args)
        if own_code := _custom_operators.get(func.name()):  # its fake version would launch nothing
            with self:
                return own_code(*args, **kwargs or {})
        return super().dispatch(func, types, args, kwargs)


def _note_custom_operators() -> None:
    """Those whose code for a GPU is Python, as of `torch.library.custom_op`."""
    library: Any = torch.library.Library
    usual = library.impl

    def impl(self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> Any:
        key, is_own = dispatch_key or self.dispatch_key, isinstance(op_name, str) and self.ns not in ("aten", "prims")
        if is_own and key in ("CUDA", "CompositeExplicitAutograd"):
            qualified = f"{self.ns}::{op_name.rpartition('::')[2]}"
            if key == "CUDA" or qualified not in _custom_operators:
                _custom_operators[qualified] = fn
        return usual(self, op_name, fn, dispatch_key, **options)

    library.impl = impl


def _take_over(tensor: Any, other: Any) -> None:
    """For `Module.to`. torch cannot swap two fake tensors that it has seen in an operator."""
    tensor.data, tensor.fake_device = other, other.device


def _answering(answer: object) -> Callable[..., Any]:
    return lambda *_, **__: answer


def pretend_in_triton(card: SimpleNamespace, on_launch: Callable[[Any], None]) -> None:
    """Triton's own checks then say whether a kernel fits. `on_launch` gets its `CompiledKernel`."""
    triton, nvidia = import_module("triton"), import_module("triton.backends.nvidia.driver")
    compiler, compiled = import_module("triton.compiler.compiler"), dict[str, Any]()
    usual = compiler.CompiledKernel.__init__

    def remember(kernel: Any, *arguments: Any, **options: Any) -> None:
        usual(kernel, *arguments, **options)
        compiled[kernel.metadata.hash] = kernel

    def load_binary(name: str, cubin: bytes, *_: Any) -> tuple[int, ...]:
        registers, local_bytes = resources(name, cubin)
        warps = _REGISTERS // (-(-registers // 8) * 8 * _WARP) // 4 * 4  # both are handed out in units
        return 1, 1, registers, local_bytes // 4, min(_MOST_THREADS, warps * _WARP)

    facts = {"max_shared_mem": card.shared_memory_per_block_optin, "max_num_regs": _REGISTERS, "warpSize": _WARP}
    facts |= {"multiprocessor_count": card.multi_processor_count}
    driver = object.__new__(nvidia.CudaDriver)  # its own start would look for libcuda
    import_module("triton.backends.driver").GPUDriver.__init__(driver)
    driver.utils = SimpleNamespace(
        load_binary=load_binary, get_device_properties=_answering(facts), unload_module=_answering(None)
    )
    driver.launcher_cls = lambda source, metadata: lambda *_, **__: on_launch(compiled[metadata.hash])
    compiler.CompiledKernel.__init__, nvidia.CudaDriver.is_active = remember, staticmethod(_answering(True))
    triton.runtime.driver.set_active(driver)
