"""Dispatch and combine as autograd functions. Each one's backward pass is the other function.

That makes both differentiable to any order. Dispatch saves no tensor, so a framework may free its
inputs as soon as it has run. Tokens and weights share one autograd node, because they travel in the
same rounds.

The router's weights appear in two roles. As `weights` they are data that travels with the rows. As
`scales` they multiply the rows, in a combine with `weighted=True`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nimble_kernels import Kernels
from nimble_kernels.reduce_rows import accumulator_dtype
from nimble_kernels.views import aligned
from nimble_moe.dispatch.borrowing import empty_gradient
from nimble_moe.dispatch.handle import DispatchHandle, ExchangePass
from nimble_moe.dispatch.weight_transfer import BorrowedWeights
from nimble_moe.transport.custom_ops import hidden_from_modes, run_as_op
from nimble_moe.transport.tensor_forms import materialized

# Issues an exchange, and returns its output tensors and its handle.
SendFunction = Callable[[], tuple[Sequence[Tensor], DispatchHandle]]


class Dispatch(torch.autograd.Function):
    """Copies tokens to their experts. It also serves as the backward pass of a Combine."""

    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        weights: Tensor | None,
        expert_ids: Tensor | None,
        send: SendFunction,
    ) -> tuple:
        """Call `send`, which does the work. The tensors are passed only for torch to see them.

        Returns the experts' rows [R, H], their weights [R] if there are any, `tokens_per_expert`
        if this is a forward dispatch, and last the handle.
        """
        outputs, ctx.handle = run_as_op("dispatch", (tokens, expert_ids, weights), send)
        needs_grad = (*ctx.needs_input_grad[:2], False)  # for rows, weights and counts
        ctx.mark_non_differentiable(*[each for i, each in enumerate(outputs) if not needs_grad[i]])
        return *outputs, ctx.handle

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Sum the rows' gradients for each token, and send the weights' gradients back."""
        tokens_need_grad, weights_need_grad = ctx.needs_input_grad[:2]
        # Weights travel only inside rows, so one column is sent even if tokens need no gradient.
        grad_rows = grads[0] if tokens_need_grad else grads[0][:, :1]
        grad_row_weights = grads[1] if weights_need_grad else None
        call = ExchangePass("dispatch_backward")
        ctx.handle.check_order(call)
        sums = Combine.apply(grad_rows, grad_row_weights, None, ctx.handle, call, ())
        call.wait()
        grad_tokens = sums[0] if tokens_need_grad else None
        grad_weights = sums[1] if weights_need_grad else None
        return grad_tokens, grad_weights, None, None


class Combine(torch.autograd.Function):
    """Sums each token's rows at its source. It also serves as the backward pass of a Dispatch."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        handle: DispatchHandle,
        call: ExchangePass,
        borrowed: Sequence[BorrowedWeights],
        *anchors: Tensor,
    ) -> tuple[Tensor, ...]:
        """Return the sums [T, H] of `rows * scales`, and `weights` [R] as [T, K] if given.

        The backward pass refills `borrowed`, and leads to the `anchors`, as borrowing.py explains.
        """
        ctx.handle, ctx.num_anchors = handle, len(anchors)
        ctx.borrowed = [each for each in borrowed if each.is_refilled_by_combine]
        ctx.is_scaled = scales is not None
        if scales is not None:
            ctx.save_for_backward(rows, scales)
        elif handle.loans.any_in_group:
            # A checkpoint ends its recompute at the last saved tensor. Without this one, a lender
            # could stop before a borrow for which its borrower waits.
            with hidden_from_modes():
                ctx.save_for_backward(rows.new_empty(0))

        def reduce() -> tuple[list[Tensor], None]:
            wide_scales = None if scales is None else widen_scales(scales, rows)
            return handle.reduce(call, rows, weights, wide_scales), None

        outputs, _ = run_as_op("combine", (rows, weights, scales), reduce)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Copy each token's gradient to its rows, and then differentiate the scaling."""
        # Reading these may recompute a checkpoint, so it must precede this pass's collectives.
        saved = ctx.saved_tensors
        handle, call = ctx.handle, ExchangePass("combine_backward")
        handle.check_order(call)
        borrowed, ctx.borrowed = ctx.borrowed, ()  # from here on, only autograd keeps them alive
        call.extra_messages = [message for each in borrowed for message in each.refill()]
        grad_sums = grads[0]
        grad_token_weights = grads[1] if len(grads) > 1 else None

        def send() -> tuple[list[Tensor], DispatchHandle]:
            return handle.scatter(call, grad_sums, grad_token_weights), handle

        outputs = Dispatch.apply(grad_sums, grad_token_weights, None, send)
        call.wait()
        grad_rows = outputs[0]
        grad_weights = None if grad_token_weights is None else outputs[1]
        grad_scales = None
        if ctx.is_scaled and torch.is_grad_enabled():  # create_graph=True
            grad_rows, grad_scales = scaling_grads(grad_rows, *saved)
        elif ctx.is_scaled:
            grad_rows, grad_scales = fused_scaling_grads(handle.kernels, grad_rows, *saved)
        grad_anchors = [empty_gradient(handle.device) for _ in range(ctx.num_anchors)]
        return grad_rows, grad_weights, grad_scales, None, None, None, *grad_anchors


def scaling_grads(grad: Tensor, rows: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Given the gradient of `rows * scales`, return the gradients of `rows` and of `scales`.

    `grad` and `rows` are [R, H], and `scales` is [R]. The results can be differentiated again.
    """
    wide_grad = grad.to(accumulator_dtype(rows.dtype))
    grad_scales = (wide_grad * rows.to(wide_grad.dtype)).sum(1).to(scales.dtype)
    grad_rows = (wide_grad * scales.to(wide_grad.dtype)[:, None]).to(rows.dtype)
    return grad_rows, grad_scales


def fused_scaling_grads(
    kernels: Kernels, grad: Tensor, rows: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `scaling_grads` in one kernel, with no fp32 copy of the rows.

    It overwrites `grad` with the rows' gradient, and autograd cannot differentiate it.
    """
    wide_grad_scales = kernels.weight_grads(
        grad, aligned(materialized(rows)), widen_scales(scales, rows)
    )
    return grad, wide_grad_scales.to(scales.dtype)


def widen_scales(scales: Tensor, rows: Tensor) -> Tensor:
    """Return `scales` as the kernels take them: aligned, in the dtype in which `rows` are added."""
    return aligned(materialized(scales).to(accumulator_dtype(rows.dtype)))
