"""Makes torch, Triton and inductor believe in an absent GPU. Its tensors hold no values, and no kernel runs.

This changes them for good, so it needs a process of its own.
Triton's driver is replaced and its compiler is not, so a launch is specialised and checked as on a card.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from .kernel_code import resources
from .protocol import Problem

_REGISTERS, _MOST_THREADS, _WARP = 65536, 1024, 32
_LONGEST_GRID, _CUDA = 65535, "13.0"  # in its second and third dimension; what a CPU build of torch then claims
_custom_operators: dict[str, Callable[..., Any]] = {}
# These time kernels, keep what a timing chose, or load a kernel without Triton.
_INDUCTOR_OFF = (
    *("shape_padding", "benchmark_epilogue_fusion", "benchmark_fusion", "coordinate_descent_tuning"),
    *("fx_graph_cache", "autotune_local_cache", "use_static_cuda_launcher", "use_static_triton_launcher"),
    *("joint_graph_constant_folding", "size_asserts", "alignment_asserts"),
)
Gradients = dict[int, torch.Tensor]  # of one node, by the number of its output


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

    def elapsed_time(self, end: object) -> float:
        raise Problem("the launch code times a kernel, and without a GPU none runs. Leave that to `triton.autotune`")


class _Generator(torch.Generator):
    """On the CPU, whatever it is asked for. Nothing on the GPU draws a value."""

    def __new__(cls, device: object = None) -> Any:
        return super().__new__(cls)  # type: ignore[misc, unused-ignore]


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
    _guard_the_device()
    _note_custom_operators()
    _pretend_in_autograd()
    for owner, name, value in (
        (torch, "Generator", _Generator),
        (torch.version, "cuda", torch.version.cuda or _CUDA),
        (torch._C, "_cuda_getCurrentRawStream", _answering(0)),
        (torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or card.major >= 8),
        *((torch.cuda.nvtx, name, _answering(0)) for name in ("range_push", "range_pop", "mark")),
        (torch.nn.Module, "_apply", _convert_module),
        (fake_tensor, "init_gpu_context", _answering(None)),
        (fake_tensor.FakeTensorMode, "avoid_device_init", True),
        (fake_tensor.FakeTensor, "data_ptr", _address),
    ):
        setattr(owner, name, value)
    return _OnlyOnTheGpu(allow_non_fake_inputs=True)


@functools.cache  # which also keeps it alive
def _guard_the_device() -> object:
    """torch asks a guard which card `cuda` means. It takes one from Python only for a private kind of device."""
    backends, kinds = import_module("torch._C._acc"), import_module("torch._C._autograd").DeviceType
    guard = type("Guard", (backends.DeviceGuard,), {"type_": lambda _: kinds.CUDA})()
    backends.register_python_privateuseone_device_guard(guard)
    c10 = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10.so"))
    guards = (ctypes.c_void_p * 64).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[kinds.CUDA.value], guards[kinds.PrivateUse1.value] = guards[kinds.PrivateUse1.value], None
    return guard


def _address(tensor: Any) -> int:
    """Triton compiles other code for a view that does not begin at a multiple of 16 bytes."""
    return int((tensor.untyped_storage()._cdata << 12) + tensor.storage_offset() * tensor.element_size())


def _convert_module(module: Any, convert: Callable[[Any], Any], recurse: bool = True) -> Any:
    """For `Module.to`, with new parameters. torch would put a fake tensor into a real one."""
    for each in module.modules() if recurse else [module]:
        for name, old in each._parameters.items():
            if old is not None:
                each._parameters[name] = torch.nn.Parameter(convert(old.detach()), old.requires_grad)
        each._buffers.update({name: convert(old) for name, old in each._buffers.items() if old is not None})
    return module


class _OnlyOnTheGpu(fake_tensor.FakeTensorMode):
    """Tensors on the CPU stay real, so launch code can work its sizes out from them."""

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not types:  # those of its fake tensors
            devices = [each for each in (*args, *(kwargs or {}).values()) if isinstance(each, torch.device)]
            if all(device.type == "cpu" for device in devices):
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

    def launch(metadata: Any, *arguments: Any) -> None:
        if any(isinstance(each, torch.Tensor) and not each.is_cuda for each in arguments):
            raise Problem(f"{metadata.name} is given a tensor on the CPU, which a GPU cannot read")
        if max(arguments[1:3]) > _LONGEST_GRID:
            raise Problem(f"the grid {arguments[:3]} of {metadata.name} is beyond a GPU's limit of {_LONGEST_GRID:,}")
        on_launch(compiled[metadata.hash])

    facts = {"max_shared_mem": card.shared_memory_per_block_optin, "max_num_regs": _REGISTERS, "warpSize": _WARP}
    facts |= {"multiprocessor_count": card.multi_processor_count}
    driver = object.__new__(nvidia.CudaDriver)  # its own start would look for libcuda
    import_module("triton.backends.driver").GPUDriver.__init__(driver)
    driver.utils = SimpleNamespace(
        load_binary=load_binary, get_device_properties=_answering(facts), unload_module=_answering(None)
    )
    driver.launcher_cls = lambda source, metadata: functools.partial(launch, metadata)
    compiler.CompiledKernel.__init__, nvidia.CudaDriver.is_active = remember, staticmethod(_answering(True))
    triton.runtime.driver.set_active(driver)


def pretend_in_inductor(on_launch: Callable[[Any], None]) -> None:
    """Once it is first used, as it is slow to import and may not fit this Triton. `on_launch` gets its autotuner."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    usual, prepare = wrapper.__call__, functools.cache(lambda: _prepare_inductor(on_launch))

    def compile_graph(self: Any, graph: Any, inputs: list[Any], **options: Any) -> Any:
        prepare()
        left_out = (*_INDUCTOR_OFF, "triton.cudagraphs")
        self.config = {key: value for key, value in self.config.items() if key not in left_out}
        tracing: Any = torch._guards.TracingContext.get().fake_mode  # torch 2.10 passes our own fake tensors on
        are_ours = [getattr(each, "fake_mode", tracing) is not tracing for each in inputs]
        return usual(self, graph, [tracing.from_tensor(x) if own else x for x, own in zip(inputs, are_ours)], **options)

    wrapper.__call__ = compile_graph


def _prepare_inductor(on_launch: Callable[[Any], None]) -> None:
    config: Any = import_module("torch._inductor.config")
    for name in filter(functools.partial(hasattr, config), _INDUCTOR_OFF):
        setattr(config, name, False)
    config.compile_threads, config.triton.cudagraphs = 1, False
    import_module("torch._functorch.config").enable_autograd_cache = False  # type: ignore[attr-defined]
    guards: Any = torch._C._dynamo.guards
    guards._empty_strided_cuda = lambda size, strides, dtype: torch.empty_strided(
        size, strides, dtype=dtype, device="cuda"
    )
    guards._reinterpret_tensor = lambda x, size, strides, offset=0: x.as_strided(
        size, strides, x.storage_offset() + offset
    )
    guards.copy_if_misaligned = lambda x: x
    tuner = import_module("torch._inductor.runtime.triton_heuristics").CachingAutotuner
    tuner.precompile, tuner.run = lambda *_, **__: None, lambda self, *_, **__: on_launch(self)
    selection = import_module("torch._inductor.select_algorithm")
    usual = selection.AlgorithmSelectorCache.__call__

    def first_of_triton(self: Any, name: str, choices: list[Any], *arguments: Any, **options: Any) -> Any:
        """Of the ways to do a product. Choosing the fastest would take a card."""
        of_triton = [choice for choice in choices if isinstance(choice, selection.TritonTemplateCaller)]
        return usual(self, name, (of_triton or choices)[:1], *arguments, **options)

    selection.AlgorithmSelectorCache.__call__ = first_of_triton


def _pretend_in_autograd() -> None:
    """torch's own engine would ask the card for its streams."""
    variable: Any = torch.autograd.Variable
    variable._execution_engine = AutogradEngine(variable._execution_engine)
    # Outside torch's own engine this says that the graph is kept, which compiled code refuses.
    setattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: False)  # noqa: B010
    for name in ("register_hook", "register_post_accumulate_grad_hook"):
        setattr(torch.Tensor, name, _refuse_hook)


def _refuse_hook(*_: Any) -> None:
    raise Problem("a tensor's hook would not run without a GPU, so its kernels would be missed")


class AutogradEngine:
    """Calls autograd's nodes in the order in which torch's engine does: the newest first. It runs no hooks."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def run_backward(
        self,
        outputs: Sequence[Any],
        gradients: Sequence[Any],
        keep_graph: bool,
        create_graph: bool,
        inputs: Sequence[Any],
        *unused: Any,
        accumulate_grad: bool = False,
        **unused_options: Any,
    ) -> Any:
        waiting: dict[Any, Gradients] = defaultdict(dict)
        roots, wanted = list(map(_edge, outputs)), list(map(_edge, inputs))
        nodes = _oldest_first([edge[0] for edge in roots])
        leading = {edge[0] for edge in wanted} or set(nodes)  # to a gradient that is asked for
        to_call = []
        for node in nodes:
            if any(earlier in leading for earlier, _ in node.next_functions):
                leading.add(node)
                to_call.append(node)
        with torch.set_grad_enabled(create_graph):
            for (node, place, *_), gradient in zip(roots, gradients):
                _send_gradient(gradient, node, place, waiting[node])
            for node in filter(waiting.get, reversed(to_call)):
                for gradient, (earlier, place) in _call_node(node, waiting[node]):
                    if earlier in leading and gradient is not None:
                        _send_gradient(gradient, earlier, place, waiting[earlier])
            for node in filter(waiting.get, nodes if accumulate_grad else ()):
                if (leaf := getattr(node, "variable", None)) is not None:
                    leaf.grad = waiting[node][0] if leaf.grad is None else leaf.grad + waiting[node][0]
        return tuple(waiting[node].get(place) for node, place, *_ in wanted)


def _oldest_first(roots: list[Any]) -> list[Any]:
    """All nodes behind these. Those of leaves are numbered after all others, but belong first."""
    nodes, found = list(dict.fromkeys(roots)), set(roots)
    for node in nodes:
        new = dict.fromkeys(earlier for earlier, _ in node.next_functions if earlier and earlier not in found)
        nodes.extend(new)
        found.update(new)
    return sorted(nodes, key=lambda node: -1 if hasattr(node, "variable") else node._sequence_nr())


def _edge(value: Any) -> Any:
    return get_gradient_edge(value) if isinstance(value, torch.Tensor) else value


def _send_gradient(gradient: torch.Tensor, node: Any, place: int, own: Gradients) -> None:
    wanted = node._input_metadata[place]
    gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
    own[place] = own[place] + gradient if place in own else gradient


def _call_node(node: Any, own: Gradients) -> Any:
    """Each gradient that it gives, with the edge that leads on."""
    gradients = [own.get(place) for place in range(len(node._input_metadata))]
    if not isinstance(node, BackwardCFunction):
        found = node(*gradients)
        return zip(found if isinstance(found, tuple) else [found], node.next_functions)
    custom: Any = node
    device = next(iter(own.values())).device
    for place, wanted in enumerate(custom._input_metadata):
        if gradients[place] is None and getattr(custom, "_materialize_non_diff_grads", True):
            gradients[place] = torch.zeros(wanted.shape, dtype=wanted.dtype, device=device)
    found = custom.apply(*gradients)
    needed = zip(found if isinstance(found, (tuple, list)) else [found], custom.needs_input_grad)
    return zip((each for each, is_needed in needed if is_needed), (edge for edge in custom.next_functions if edge[0]))
