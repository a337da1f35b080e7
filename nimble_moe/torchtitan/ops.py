"""A Dispatcher's four passes as custom ops, which torch.compile keeps inside its graph.

A Dispatcher breaks Dynamo's graph, but torchtitan compiles each transformer block with
`fullgraph=True`. These ops have fake implementations, in which the number of received rows is a
data-dependent size. Eager code runs the same ops. All of them are collective.

An op takes only tensors, so a Python object travels in a *carrier*: a one-byte CPU tensor whose
storage refers to the object. The object lives as long as autograd or a checkpoint keeps the tensor.
Dynamo does not guard on a tensor's contents, so all layers share one compiled graph.

Shapes: T tokens on this rank, hidden size H, top-k K, and R rows for the local experts.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from nimble_kernels.tables import upload
from nimble_moe.dispatch.autograd import fused_scaling_grads, widen_scales
from nimble_moe.dispatch.handle import ExchangePass
from nimble_moe.errors import NimbleError
from nimble_moe.transport.custom_ops import carried_by, make_carrier


def _carried(carrier: Tensor) -> Any:
    try:
        return carried_by(carrier)
    except AttributeError:
        raise NimbleError(
            "A CPU tensor that holds nimble-moe's state was copied. Do not copy a model once it is "
            "parallelized, and let hooks on saved tensors leave CPU tensors as they are."
        ) from None


@custom_op("nimble_moe_titan::dispatch", mutates_args=())
def dispatch(
    dispatcher: Tensor, tokens: Tensor, expert_ids: Tensor, weights: Tensor, num_local_experts: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Do `Dispatcher.dispatch`. It is differentiable once, and has one host sync.

    Args:
        dispatcher: The carrier of a Dispatcher.
        tokens: [T, H].
        expert_ids: [T, K] integers.
        weights: [T, K].
        num_local_experts: The number of experts on this rank, for the fake implementation.

    Returns:
        The rows [R, H], their weights [R], the int64 number of rows of each local expert on the
        tokens' device, and the carrier of the handle that `combine` needs.
    """
    routed = _carried(dispatcher).dispatch(tokens.detach(), expert_ids, weights.detach())
    counts = upload(routed.tokens_per_expert.numpy().copy(), tokens.device)
    return routed.tokens, routed.weights, counts, make_carrier(routed._handle)


@custom_op("nimble_moe_titan::combine", mutates_args=())
def combine(handle: Tensor, rows: Tensor, scales: Tensor, num_tokens: int) -> Tensor:
    """Do `Dispatcher.combine` with `weighted=True`. It is differentiable once.

    Args:
        handle: The carrier that `dispatch` returned.
        rows: [R, H], the experts' output.
        scales: [R], the weights that `dispatch` returned.
        num_tokens: T, for the fake implementation.

    Returns:
        [T, H], each token's sum of `rows * scales`.
    """
    state, call = _start_pass(handle, "combine_forward")
    (sums,) = state.reduce(call, rows, None, widen_scales(scales, rows))
    call.wait()
    return sums


@custom_op("nimble_moe_titan::observe", mutates_args=())
def observe(dispatcher: Tensor, tokens: Tensor, expert_ids: Tensor) -> Tensor:
    """Do `Dispatcher.observe`.

    Args:
        dispatcher: The carrier of a Dispatcher.
        tokens: [T, H].
        expert_ids: [T, K] integers.

    Returns:
        A copy of `expert_ids`. Use it, or the compiler will remove the call.
    """
    _carried(dispatcher).observe(tokens, expert_ids)
    return expert_ids.clone()


FORWARD_OPS = {
    torch.ops.nimble_moe_titan.dispatch.default,
    torch.ops.nimble_moe_titan.combine.default,
    torch.ops.nimble_moe_titan.observe.default,
}


@custom_op("nimble_moe_titan::dispatch_backward", mutates_args=())
def _dispatch_backward(
    handle: Tensor, grad_rows: Tensor, grad_weights: Tensor, num_tokens: int, top_k: int
) -> tuple[Tensor, Tensor]:
    state, call = _start_pass(handle, "dispatch_backward")
    grad_tokens, grad_token_weights = state.reduce(call, grad_rows, grad_weights)
    call.wait()
    return grad_tokens, grad_token_weights


@custom_op("nimble_moe_titan::combine_backward", mutates_args=())
def _combine_backward(
    handle: Tensor, rows: Tensor, scales: Tensor, grad_sums: Tensor
) -> tuple[Tensor, Tensor]:
    state, call = _start_pass(handle, "combine_backward")
    (grad_rows,) = state.scatter(call, grad_sums, None)
    call.wait()
    return fused_scaling_grads(state.kernels, grad_rows, rows, scales)


def _start_pass(handle: Tensor, name: str) -> tuple[Any, ExchangePass]:
    """Return the DispatchHandle in a carrier, and a new pass for it to run."""
    state, call = _carried(handle), ExchangePass(name)
    state.check_order(call)
    return state, call


# The shapes of the results, for the compiler.


@dispatch.register_fake
def _(
    dispatcher: Tensor, tokens: Tensor, expert_ids: Tensor, weights: Tensor, num_local_experts: int
) -> tuple[Tensor, ...]:
    num_rows = torch.library.get_ctx().new_dynamic_size()
    return (
        tokens.new_empty(num_rows, tokens.shape[1]),
        weights.new_empty(num_rows),
        tokens.new_empty(num_local_experts, dtype=torch.int64),
        torch.empty_like(dispatcher),
    )


@combine.register_fake
def _(handle: Tensor, rows: Tensor, scales: Tensor, num_tokens: int) -> Tensor:
    return rows.new_empty(num_tokens, rows.shape[1])


@observe.register_fake
def _(dispatcher: Tensor, tokens: Tensor, expert_ids: Tensor) -> Tensor:
    return torch.empty_like(expert_ids)


@_dispatch_backward.register_fake
def _(
    handle: Tensor, grad_rows: Tensor, grad_weights: Tensor, num_tokens: int, top_k: int
) -> tuple[Tensor, Tensor]:
    grad_tokens = grad_rows.new_empty(num_tokens, grad_rows.shape[1])
    return grad_tokens, grad_weights.new_empty(num_tokens, top_k)


@_combine_backward.register_fake
def _(handle: Tensor, rows: Tensor, scales: Tensor, grad_sums: Tensor) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), scales.new_empty(scales.shape)


# Autograd.


def _save_dispatch(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.ids_shape = inputs[2].shape
    ctx.save_for_backward(output[-1])


def _dispatch_grads(ctx: Any, grad_rows: Tensor, grad_weights: Tensor, *unused: Tensor) -> tuple:
    (handle,) = ctx.saved_tensors
    grads = _dispatch_backward(handle, grad_rows, grad_weights, *ctx.ids_shape)
    return None, grads[0], None, grads[1], None


def _save_combine(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _combine_grads(ctx: Any, grad_sums: Tensor) -> tuple:
    return None, *_combine_backward(*ctx.saved_tensors, grad_sums), None


dispatch.register_autograd(_dispatch_grads, setup_context=_save_dispatch)
combine.register_autograd(_combine_grads, setup_context=_save_combine)
