"""Dispatch and combine as autograd functions. Each one's backward pass is the other.

Dispatch saves no tensor, so a framework may free its inputs as soon as it has run. Tokens and
weights share one node, since they share their rounds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nimble_kernels.reduce_rows import accumulator
from nimble_kernels.tables import aligned
from nimble_moe.dispatch.handle import DispatchHandle, ExchangePass
from nimble_moe.transport.custom_ops import run_as_op
from nimble_moe.transport.tensor_forms import materialized

Send = Callable[[], tuple[Sequence[Tensor], DispatchHandle]]


class Dispatch(torch.autograd.Function):
    """Returns the experts' rows, their weights if there are any, and then the handle."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weights: Tensor | None, ids: Tensor | None, send: Send
    ) -> tuple:
        outputs, ctx.handle = run_as_op("dispatch", (tokens, ids, weights), send)
        needed = (*ctx.needs_input_grad[:2], False)
        ctx.mark_non_differentiable(*[each for i, each in enumerate(outputs) if not needed[i]])
        return *outputs, ctx.handle

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        of_tokens, of_weights = ctx.needs_input_grad[:2]
        rows = grads[0] if of_tokens else grads[0][:, :1]  # weights travel only inside rows
        ctx.handle.check_order(call := ExchangePass("dispatch_backward"))
        sums = Combine.apply(rows, grads[1] if of_weights else None, None, ctx.handle, call)
        call.wait()
        return sums[0] if of_tokens else None, sums[1] if of_weights else None, None, None


class Combine(torch.autograd.Function):
    """Returns the sums of `rows * scales`, and `weights` as [T, K] if there are any."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        handle: DispatchHandle,
        call: ExchangePass,
    ) -> tuple[Tensor, ...]:
        ctx.handle, ctx.scaled = handle, scales is not None
        if scales is not None:
            ctx.save_for_backward(rows, scales)

        def sums() -> tuple[list[Tensor], None]:
            widened = None if scales is None else widened_scales(scales, rows)
            return handle.reduce(call, rows, weights, widened), None

        return tuple(run_as_op("combine", (rows, weights, scales), sums)[0])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # may recompute a checkpoint, so do it before we issue anything
        handle, call = ctx.handle, ExchangePass("combine_backward")
        handle.check_order(call)
        tokens, weights = grads[0], grads[1] if len(grads) > 1 else None
        *copies, _ = Dispatch.apply(
            tokens, weights, None, lambda: (handle.scatter(call, tokens, weights), handle)
        )
        call.wait()
        of_rows, of_weights, of_scales = copies[0], None if weights is None else copies[1], None
        if ctx.scaled and torch.is_grad_enabled():  # these gradients are to be differentiated too
            of_rows, of_scales = weighted_grads(of_rows, *saved)
        elif ctx.scaled:
            rows, scales = saved
            dots = handle.kernels.weight_grads(
                of_rows, aligned(materialized(rows)), widened_scales(scales, rows)
            )
            of_scales = dots.to(scales.dtype)
        return of_rows, of_weights, of_scales, None, None


def weighted_grads(grads: Tensor, rows: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Given the gradient of `rows * scales`, those of the two, in ops that autograd can follow."""
    wide = grads.to(accumulator(rows.dtype))
    of_scales = (wide * rows.to(wide.dtype)).sum(1).to(scales.dtype)
    return (wide * scales.to(wide.dtype)[:, None]).to(rows.dtype), of_scales


def widened_scales(scales: Tensor, rows: Tensor) -> Tensor:
    return aligned(materialized(scales).to(accumulator(rows.dtype)))
