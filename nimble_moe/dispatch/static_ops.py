"""The passes of a StaticExchange as custom ops, which `torch.compile` traces with their gradients.

An op can take only tensors and plain values, so it looks up its exchange by a string key. Layers of
one shape have the same key, and so they share their compiled graph.

Each op is followed by its fake implementation, which gives the compiler its output shapes. The
gradients are at the end of the file, and mirror those of autograd.py. In all ops, `tables` are the
tensors of a DispatchTables.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, List  # noqa: UP035
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.library import custom_op

from nimble_kernels.views import aligned
from nimble_moe.dispatch.arguments import DispatchInputs, check_combine, check_dispatch
from nimble_moe.dispatch.autograd import fused_scaling_grads, scaling_grads, widen_scales
from nimble_moe.dispatch.handle import ExchangePass
from nimble_moe.dispatch.static_exchange import DispatchTables, StaticExchange, StaticShape
from nimble_moe.errors import NimbleError
from nimble_moe.group.binding import GroupBinding
from nimble_moe.group.metadata_exchange import MetadataExchange

TensorList = List[Tensor]  # noqa: UP006  (custom_op in torch 2.6 does not accept list[Tensor])

_NUM_TABLES = len(DispatchTables._fields)


@dataclass(eq=False)
class Registration:
    """The group and the shape that a key stands for."""

    binding: GroupBinding
    shape: StaticShape

    @property
    def exchange(self) -> StaticExchange:
        """The group's exchange for this shape. The first use builds it, and is collective."""
        context = self.binding.context
        if self.shape not in context.static_exchanges:
            context.static_exchanges[self.shape] = StaticExchange(context, self.shape)
        return context.static_exchanges[self.shape]


_registry = WeakValueDictionary[str, Registration]()


def register(key: str, binding: GroupBinding, shape: StaticShape) -> Registration:
    """Make `key` valid in the ops, for as long as the caller keeps the result.

    If the key is in use, `binding` replaces its old one, since the group may have been recreated.
    """
    registration = _registry.setdefault(key, Registration(binding, shape))
    registration.binding = binding
    return registration


@custom_op("nimble_moe::static_dispatch", mutates_args=())
def static_dispatch(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    key: str,
    num_local_experts: int,
    num_items: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Run a forward dispatch. Return the four tensors of a StaticRouted, and then its tables.

    Only the fake implementation uses the last two arguments, for the shapes of the outputs.
    """
    registration = _registry[key]
    exchange, config = registration.exchange, registration.binding.context.config
    with _checking(exchange, "a static dispatch", config.debug):
        _check_dispatch(exchange, DispatchInputs(tokens, expert_ids, weights), config.fp8)
    outputs = exchange.dispatch(tokens, aligned(expert_ids.long()), weights)
    return tuple(outputs)  # type: ignore[return-value]


@static_dispatch.register_fake
def _fake_dispatch(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    key: str,
    num_local_experts: int,
    num_items: int,
) -> tuple[Tensor, ...]:
    return (
        *_fake_scatter(tokens, weights, [], key),
        expert_ids.new_empty(num_local_experts, dtype=torch.int64),
        expert_ids.new_empty((), dtype=torch.bool),
        *DispatchTables.empty(expert_ids, num_items),
    )


@custom_op("nimble_moe::static_reduce", mutates_args=())
def static_reduce(
    rows: Tensor, weights: Tensor | None, scales: Tensor | None, tables: TensorList, key: str
) -> TensorList:
    """Return the sums [T, H] of `rows * scales`, and `weights` [capacity] as [T, K] if given."""
    registration = _registry[key]
    exchange, config = registration.exchange, registration.binding.context.config
    with _checking(exchange, "a static combine", config.debug):
        _check_combine(exchange, rows, scales)
    handle = exchange.make_handle(DispatchTables(*tables))
    call = ExchangePass("combine_forward" if weights is None else "dispatch_backward")
    wide_scales = None if scales is None else widen_scales(scales, rows)
    outputs = handle.reduce(call, rows, weights, wide_scales)
    call.wait()
    return outputs


@static_reduce.register_fake
def _fake_reduce(
    rows: Tensor, weights: Tensor | None, scales: Tensor | None, tables: TensorList, key: str
) -> TensorList:
    ids_shape = DispatchTables(*tables).order.shape
    sums = rows.new_empty(ids_shape[0], rows.shape[1])
    return [sums] if weights is None else [sums, weights.new_empty(ids_shape)]


@custom_op("nimble_moe::static_scatter", mutates_args=())
def static_scatter(
    tokens: Tensor, weights: Tensor | None, tables: TensorList, key: str
) -> TensorList:
    """Copy tokens [T, H], and weights [T, K] if given, to the rows of an earlier dispatch."""
    handle = _registry[key].exchange.make_handle(DispatchTables(*tables))
    call = ExchangePass("combine_backward")
    outputs = handle.scatter(call, tokens, weights)
    call.wait()
    return outputs


@static_scatter.register_fake
def _fake_scatter(
    tokens: Tensor, weights: Tensor | None, tables: TensorList, key: str
) -> TensorList:
    capacity = _registry[key].shape.capacity
    rows = tokens.new_empty(capacity, tokens.shape[1])
    return [rows] if weights is None else [rows, weights.new_empty(capacity)]


@custom_op("nimble_moe::static_scatter_weighted", mutates_args=())
def static_scatter_weighted(
    grad_sums: Tensor, rows: Tensor, scales: Tensor, tables: TensorList, key: str
) -> TensorList:
    """Return the gradients of a weighted combine's rows and scales, with no fp32 copy of rows."""
    (grad,) = static_scatter(grad_sums, None, tables, key)
    return list(fused_scaling_grads(_registry[key].exchange.kernels, grad, rows, scales))


@static_scatter_weighted.register_fake
def _fake_scatter_weighted(
    grad_sums: Tensor, rows: Tensor, scales: Tensor, tables: TensorList, key: str
) -> TensorList:
    return [grad_sums.new_empty(rows.shape), scales.new_empty(scales.shape)]


# The checks of the ops' arguments.


@contextmanager
def _checking(exchange: StaticExchange, call: str, debug: bool) -> Iterator[None]:
    """Raise the block's NimbleError on all ranks if `debug`, and otherwise on this rank only.

    Telling the other ranks takes a host sync, which an ordinary call must not have.
    """
    metadata = MetadataExchange(exchange.transport, call, exchange.device)
    with metadata.checking():
        yield
    if debug:
        metadata.handshake()
    metadata.raise_locally()


def _check_dispatch(exchange: StaticExchange, inputs: DispatchInputs, fp8: bool) -> None:
    """Raise unless the padded inputs have exactly the exchange's shape, dtype and device."""
    check_dispatch(inputs, fp8, grad_enabled=False)
    tokens, shape = inputs.tokens, exchange.shape
    num_tokens, hidden = tokens.shape
    top_k = inputs.expert_ids.shape[1]
    given = num_tokens, top_k, hidden, tokens.dtype, tokens.device
    if given != (shape.max_tokens, shape.top_k, shape.hidden, shape.dtype, exchange.device):
        raise NimbleError(
            f"dispatch got {num_tokens} tokens at top-{top_k}, of {hidden} {tokens.dtype} on "
            f"{tokens.device}, but this StaticDispatcher takes at most {shape.max_tokens} at "
            f"top-{shape.top_k}, of {shape.hidden} {shape.dtype} on {exchange.device}. Build a "
            "StaticDispatcher for these inputs."
        )
    if not inputs.weights.is_floating_point():
        raise NimbleError(f"weights are {inputs.weights.dtype}. Use a floating-point dtype.")


def _check_combine(exchange: StaticExchange, rows: Tensor, scales: Tensor | None) -> None:
    """Raise unless `rows` fill the exchange's capacity, and fit the rows of its window."""
    shape = exchange.shape
    check_combine(rows, shape.capacity, exchange.device, scales)
    if rows.shape[1] * rows.element_size() > shape.hidden * shape.dtype.itemsize:
        raise NimbleError(
            f"Rows of {rows.shape[1]} {rows.dtype} are wider than this StaticDispatcher's "
            f"{shape.hidden} {shape.dtype}. Cast them, or build it with a larger hidden size or a "
            "wider dtype."
        )


# The gradients. Each backward function returns one for each argument of its op.


def _save(ctx: Any, key: str, *tensors: Tensor | None) -> None:
    ctx.key = key
    ctx.registration = _registry[key]  # keeps the key valid if the layer is freed before backward
    ctx.save_for_backward(*tensors)


def _weights_in(tensors: TensorList) -> Tensor | None:
    """Return the second tensor of a list that is either [rows] or [rows, weights]."""
    return tensors[1] if len(tensors) > 1 else None


def _save_dispatch(ctx: Any, inputs: tuple, output: tuple) -> None:
    _, _, _, key, _, _ = inputs
    _save(ctx, key, *output[-_NUM_TABLES:])


def _dispatch_backward(ctx: Any, grad_rows: Tensor, grad_row_weights: Tensor, *_: Tensor) -> tuple:
    tables = list(ctx.saved_tensors)
    grad_tokens, grad_weights = static_reduce(grad_rows, grad_row_weights, None, tables, ctx.key)
    return grad_tokens, None, grad_weights, None, None, None


def _save_reduce(ctx: Any, inputs: tuple, output: list) -> None:
    rows, _, scales, tables, key = inputs
    _save(ctx, key, None if scales is None else rows, scales, *tables)


def _reduce_backward(ctx: Any, grads: TensorList) -> tuple:
    rows, scales, *tables = ctx.saved_tensors
    grad_sums = grads[0]
    grad_weights = grad_scales = None
    if scales is None:
        outputs = static_scatter(grad_sums, _weights_in(grads), tables, ctx.key)
        grad_rows, grad_weights = outputs[0], _weights_in(outputs)
    elif torch.is_grad_enabled():  # create_graph=True
        (grad,) = static_scatter(grad_sums, None, tables, ctx.key)
        grad_rows, grad_scales = scaling_grads(grad, rows, scales)
    else:
        grad_rows, grad_scales = static_scatter_weighted(grad_sums, rows, scales, tables, ctx.key)
    return grad_rows, grad_weights, grad_scales, [None] * _NUM_TABLES, None


def _save_scatter(ctx: Any, inputs: tuple, output: list) -> None:
    _, _, tables, key = inputs
    _save(ctx, key, *tables)


def _scatter_backward(ctx: Any, grads: TensorList) -> tuple:
    outputs = static_reduce(grads[0], _weights_in(grads), None, list(ctx.saved_tensors), ctx.key)
    return outputs[0], _weights_in(outputs), [None] * _NUM_TABLES, None


static_dispatch.register_autograd(_dispatch_backward, setup_context=_save_dispatch)
static_reduce.register_autograd(_reduce_backward, setup_context=_save_reduce)
static_scatter.register_autograd(_scatter_backward, setup_context=_save_scatter)
