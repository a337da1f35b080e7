"""A StaticExchange's passes as custom ops, which `torch.compile` traces with their gradients.

An op takes only tensors and plain values, so it finds its exchange by a key. Layers of one shape
have the same key, and so share their compiled graph.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.library import custom_op

from nimble_kernels.tables import aligned
from nimble_moe.dispatch.arguments import check_combine, check_dispatch
from nimble_moe.dispatch.autograd import weighted_grads, widened_scales
from nimble_moe.dispatch.handle import ExchangePass
from nimble_moe.dispatch.static_exchange import StaticExchange, StaticRoutes, StaticShape
from nimble_moe.errors import NimbleError
from nimble_moe.group.binding import GroupBinding
from nimble_moe.group.metadata_exchange import MetadataExchange


@dataclass(eq=False)
class Registration:
    """What a key stands for."""

    binding: GroupBinding
    shape: StaticShape

    @property
    def exchange(self) -> StaticExchange:
        """Collective, if this process has not used the group with this shape before."""
        context = self.binding.context
        if self.shape not in context.static_exchanges:
            context.static_exchanges[self.shape] = StaticExchange(context, self.shape)
        return context.static_exchanges[self.shape]


_registry = WeakValueDictionary[str, Registration]()


def register(key: str, binding: GroupBinding, shape: StaticShape) -> Registration:
    """The key lasts as long as the result. A group that has been remade replaces the old one."""
    registration = _registry.setdefault(key, Registration(binding, shape))
    registration.binding = binding
    return registration


@custom_op("nimble_moe::static_dispatch", mutates_args=())
def static_dispatch(
    tokens: Tensor, ids: Tensor, weights: Tensor, key: str, local_experts: int, items: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of a StaticRouted, with its routes last."""
    exchange = _checked(key, "dispatch", tokens, ids, weights)
    return tuple(exchange.dispatch(tokens, aligned(ids.long()), weights))  # type: ignore[return-value]


@custom_op("nimble_moe::static_scatter", mutates_args=())
def static_scatter(
    tokens: Tensor, weights: Tensor | None, routes: list[Tensor], key: str
) -> list[Tensor]:
    """Tokens [T, H] and perhaps weights [T, K], copied to the experts' rows."""
    handle = _registry[key].exchange.handle(StaticRoutes(*routes))
    copies = handle.scatter(call := ExchangePass("combine_backward"), tokens, weights)
    call.wait()
    return copies


@custom_op("nimble_moe::static_scatter_weighted", mutates_args=())
def static_scatter_weighted(
    grads: Tensor, rows: Tensor, scales: Tensor, routes: list[Tensor], key: str
) -> list[Tensor]:
    """The gradients of a weighted combine's rows and scales, with no fp32 copy of either."""
    (of_rows,) = static_scatter(grads, None, routes, key)
    widened = widened_scales(scales, rows)
    dots = _registry[key].exchange.kernels.weight_grads(of_rows, aligned(rows), widened)
    return [of_rows, dots.to(scales.dtype)]


@custom_op("nimble_moe::static_reduce", mutates_args=())
def static_reduce(
    rows: Tensor, weights: Tensor | None, scales: Tensor | None, routes: list[Tensor], key: str
) -> list[Tensor]:
    """The sums [T, H] of `rows * scales`, and perhaps the experts' weights as [T, K]."""
    handle = _checked(key, "combine", rows, scales).handle(StaticRoutes(*routes))
    call = ExchangePass("combine_forward" if weights is None else "dispatch_backward")
    widened = None if scales is None else widened_scales(scales, rows)
    sums = handle.reduce(call, rows, weights, widened)
    call.wait()
    return sums


def _checked(key: str, call: str, rows: Tensor, *others: Any) -> StaticExchange:
    """The key's exchange, if the arguments fit it. Only `debug=True` tells the other ranks."""
    registration = _registry[key]
    exchange, config = registration.exchange, registration.binding.context.config
    _, tokens, top_k, hidden, dtype, capacity = exchange.shape
    metadata = MetadataExchange(exchange.transport, f"a static {call}", exchange.device)
    with metadata.checking():
        if call == "combine":
            check_combine(rows, capacity, exchange.device, *others)
            if rows.shape[1] * rows.element_size() > hidden * dtype.itemsize:
                raise NimbleError(
                    f"Rows of {rows.shape[1]} {rows.dtype} are wider than this StaticDispatcher's "
                    f"{hidden} {dtype}. Cast them, or build it with a wider hidden size or dtype."
                )
        else:
            ids, weights = others
            check_dispatch(rows, ids, weights, config.fp8, False)
            given = *ids.shape, rows.shape[1], rows.dtype, rows.device
            if given != (tokens, top_k, hidden, dtype, exchange.device):
                raise NimbleError(
                    "dispatch got {} tokens at top-{}, of {} {} on {}, but ".format(*given)
                    + f"this StaticDispatcher takes at most {tokens} at top-{top_k}, of {hidden} "
                    f"{dtype} on {exchange.device}. Build one for these."
                )
            if not weights.is_floating_point():
                raise NimbleError(f"weights are {weights.dtype}. Use a floating-point dtype.")
    if config.debug:
        metadata.handshake()
    metadata.raise_locally()
    return exchange


@static_dispatch.register_fake
def _(
    tokens: Tensor, ids: Tensor, weights: Tensor, key: str, local_experts: int, items: int
) -> tuple[Tensor, ...]:
    routes = (items, ids.shape[1] + 1), ids.shape, 1
    return (
        *_copies_like(tokens, weights, [], key),
        ids.new_empty(local_experts, dtype=torch.int64),
        ids.new_empty((), dtype=torch.bool),
        *(ids.new_empty(each, dtype=torch.int32) for each in routes),
    )


@static_scatter.register_fake
def _copies_like(
    tokens: Tensor, weights: Tensor | None, routes: list[Tensor], key: str
) -> list[Tensor]:
    capacity = _registry[key].shape.capacity
    rows = tokens.new_empty(capacity, tokens.shape[1])
    return [rows] if weights is None else [rows, weights.new_empty(capacity)]


@static_scatter_weighted.register_fake
def _(grads: Tensor, rows: Tensor, scales: Tensor, routes: list[Tensor], key: str) -> list[Tensor]:
    return [grads.new_empty(rows.shape), scales.new_empty(scales.shape)]


@static_reduce.register_fake
def _(
    rows: Tensor, weights: Tensor | None, scales: Tensor | None, routes: list[Tensor], key: str
) -> list[Tensor]:
    shape = StaticRoutes(*routes).order.shape
    sums = rows.new_empty(shape[0], rows.shape[1])
    return [sums] if weights is None else [sums, weights.new_empty(shape)]


def _weights_in(tensors: list[Tensor]) -> Tensor | None:
    return tensors[1] if len(tensors) > 1 else None


def _save(ctx: Any, key: str, *tensors: Tensor | None) -> None:
    ctx.key, ctx.registration = key, _registry[key]  # in case the layer dies before backward
    ctx.save_for_backward(*tensors)


def _dispatch_backward(ctx: Any, of_rows: Tensor, of_weights: Tensor, *_: Tensor) -> tuple:
    tokens, weights = static_reduce(of_rows, of_weights, None, [*ctx.saved_tensors], ctx.key)
    return tokens, None, weights, None, None, None


def _scatter_backward(ctx: Any, grads: list[Tensor]) -> tuple:
    sums = static_reduce(grads[0], _weights_in(grads), None, [*ctx.saved_tensors], ctx.key)
    return sums[0], _weights_in(sums), [None] * 3, None


def _reduce_backward(ctx: Any, grads: list[Tensor]) -> tuple:
    (rows, scales, *routes), of_sums = ctx.saved_tensors, grads[0]
    of_weights = of_scales = None
    if scales is None:
        copies = static_scatter(of_sums, _weights_in(grads), routes, ctx.key)
        of_rows, of_weights = copies[0], _weights_in(copies)
    elif torch.is_grad_enabled():  # these gradients are to be differentiated too
        (copies,) = static_scatter(of_sums, None, routes, ctx.key)
        of_rows, of_scales = weighted_grads(copies, rows, scales)
    else:
        of_rows, of_scales = static_scatter_weighted(of_sums, rows, scales, routes, ctx.key)
    return of_rows, of_weights, of_scales, [None] * 3, None


def _save_dispatch(ctx: Any, inputs: tuple, output: tuple) -> None:
    _save(ctx, inputs[3], *output[-3:])


def _save_scatter(ctx: Any, inputs: tuple, output: list) -> None:
    _save(ctx, inputs[3], *inputs[2])


def _save_reduce(ctx: Any, inputs: tuple, output: list) -> None:
    rows, _, scales, routes, key = inputs
    _save(ctx, key, None if scales is None else rows, scales, *routes)


static_dispatch.register_autograd(_dispatch_backward, setup_context=_save_dispatch)
static_scatter.register_autograd(_scatter_backward, setup_context=_save_scatter)
static_reduce.register_autograd(_reduce_backward, setup_context=_save_reduce)
