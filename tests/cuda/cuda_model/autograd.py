"""The streams of the backward pass, which torch's engine does not switch for CPU tensors.

A node runs on the stream of its forward operation. When a gradient passes to another stream, that
stream waits for it, records it and accumulates it. At the end, the caller's stream waits for all.
"""

from bisect import bisect_right
from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import Variable
from torch.autograd.graph import Node, get_gradient_edge

from tests.cuda.cuda_model import memory
from tests.cuda.cuda_model.streams import Stream, on_stream, state

_accumulations: deque[Stream] = deque()  # for the gradients of the node that has just run


def is_running() -> bool:
    """Return whether a backward pass is running."""
    return torch._C._current_graph_task_id() != -1


def stream_for(op: OpOverload) -> Stream:
    """Return the stream of an operator. The engine adds gradients on their consumer's stream."""
    adds = op.overloadpacket in (torch.ops.aten.add, torch.ops.aten.add_)
    return _accumulations.popleft() if adds and _accumulations else state.current


def stream_of(node: Node) -> Stream:
    """Return a node's stream, from its sequence number. Call it before that number is changed."""
    if "stream" not in node.metadata:
        switch = bisect_right(state.switches, node._sequence_nr(), key=lambda each: each[0])
        node.metadata["stream"] = state.switches[switch - 1][1]
    return node.metadata["stream"]


def _graph_of(roots: list[Node]) -> set[Node]:
    """Return all nodes that `roots` lead to, and give each leaf the stream of its first use."""
    nodes, stack = set(roots), list(roots)
    while stack:
        found = {child for child, _ in stack.pop().next_functions if child} - nodes
        nodes |= found
        stack += found
    for node in sorted(nodes, key=lambda node: node._sequence_nr()):
        for child, _ in node.next_functions:
            if hasattr(child, "variable"):  # a leaf's node is made by its first use
                child.metadata.setdefault("stream", stream_of(node))
    return nodes


def _pass_gradient(grad: Tensor, consumer: Stream) -> None:
    if consumer is not state.current:
        consumer.wait_stream(state.current)
        memory.record_stream(grad, consumer)


def _before_node(node: Node, grads: tuple) -> None:
    _accumulations.clear()
    state.current = stream_of(node)


def _after_node(
    node: Node, filled: set[tuple[Node, int]], grads: tuple, grad_outputs: tuple
) -> None:
    for grad, edge in zip(grads, node.next_functions, strict=True):
        if grad is not None and edge[0] is not None:
            _pass_gradient(grad, stream_of(edge[0]))
            if edge in filled:
                _accumulations.append(stream_of(edge[0]))
            filled.add(edge)


class _Engine:
    """Wraps torch's autograd engine, and switches streams around each node."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, tensors: tuple, grad_tensors: tuple, *args: Any, **kwargs: Any) -> Any:
        roots, filled = [get_gradient_edge(tensor).node for tensor in tensors], set()
        nodes = _graph_of(roots)
        for root, grad in zip(roots, grad_tensors, strict=True):
            _pass_gradient(grad, stream_of(root))
        with on_stream(state.current), ExitStack() as hooks:
            for node in nodes:
                hooks.enter_context(node.register_prehook(partial(_before_node, node)))
                hooks.enter_context(node.register_hook(partial(_after_node, node, filled)))
            result = self._engine.run_backward(tensors, grad_tensors, *args, **kwargs)
        _accumulations.clear()
        for stream in {stream_of(node) for node in nodes}:
            state.current.wait_stream(stream)
        return result


def install() -> None:
    """Replace torch's autograd engine."""
    Variable._execution_engine = _Engine(Variable._execution_engine)
