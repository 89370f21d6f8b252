"""A backward pass for tensors on a GPU that is not there. torch's own engine would ask the card for its streams."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from .protocol import Problem

Gradients = dict[int, torch.Tensor]  # of one node, by the number of its output


def pretend_in_autograd() -> None:
    variable: Any = torch.autograd.Variable
    variable._execution_engine = Engine(variable._execution_engine)
    # Outside torch's own engine this says that the graph is kept, which compiled code refuses.
    setattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: False)  # noqa: B010
    for name in ("register_hook", "register_post_accumulate_grad_hook"):
        setattr(torch.Tensor, name, _refuse_hook)


def _refuse_hook(*_: Any) -> None:
    raise Problem("a tensor's hook would not run without a GPU, so its kernels would be missed")


class Engine:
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
                _send(gradient, node, place, waiting[node])
            for node in filter(waiting.get, reversed(to_call)):
                for gradient, (earlier, place) in _call(node, waiting[node]):
                    if earlier in leading and gradient is not None:
                        _send(gradient, earlier, place, waiting[earlier])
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


def _send(gradient: torch.Tensor, node: Any, place: int, own: Gradients) -> None:
    wanted = node._input_metadata[place]
    gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
    own[place] = own[place] + gradient if place in own else gradient


def _call(node: Any, own: Gradients) -> Any:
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
