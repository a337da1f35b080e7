"""Dispatch and combine as autograd functions. Each one's backward pass is the other's movement.

Dispatch saves no tensor, so a framework may free its inputs as soon as it has run.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nimble_kernels.reduce_rows import accumulator
from nimble_kernels.tables import aligned
from nimble_moe.exchange.phases import phase
from nimble_moe.exchange.steering import Lap
from nimble_moe.exchange.streams import Flight
from nimble_moe.exchange.trip import Trip


class Dispatch(torch.autograd.Function):
    """One node for tokens and weights, so that their collectives keep one order on every rank."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weights: Tensor, trip: Trip, flight: Flight, fp8: bool,
        lap: Lap | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        ctx.trip = trip
        with phase(trip.transport, "dispatch_forward", flight, lap):
            routed_weights = trip.send_weights(flight, weights)
            rows = trip.spread(flight, tokens.detach(), fp8)
        outputs = zip((rows, routed_weights), ctx.needs_input_grad, strict=False)
        ctx.mark_non_differentiable(*(output for output, needed in outputs if not needed))
        return rows, routed_weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, row_grads: Tensor, weight_grads: Tensor) -> tuple[Tensor | None, ...]:
        flight = Flight(row_grads.device)
        of_tokens, of_weights = ctx.needs_input_grad[:2]
        with phase(ctx.trip.transport, "dispatch_backward", flight):
            weights = ctx.trip.return_weights(flight, weight_grads) if of_weights else None
            tokens = ctx.trip.collect(flight, row_grads) if of_tokens else None
        flight.wait()
        return tokens, weights, None, None, None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor | None, trip: Trip, flight: Flight
    ) -> Tensor:
        ctx.trip, ctx.weighted = trip, weights is not None
        if weights is not None:
            ctx.save_for_backward(rows, weights)
        with phase(trip.transport, "combine_forward", flight):
            return trip.collect(flight, rows, None if weights is None else _widened(weights, rows))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, token_grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # may recompute a checkpoint, so do it before we issue anything
        flight = Flight(token_grads.device)
        with phase(ctx.trip.transport, "combine_backward", flight):
            grads = ctx.trip.spread(flight, token_grads)
        flight.wait()
        if not ctx.weighted:
            return grads, None, None, None
        rows, weights = saved
        of_weights = ctx.trip.kernels.weight_grads(grads, aligned(rows), _widened(weights, rows))
        return grads, of_weights.to(weights.dtype), None, None


def _widened(weights: Tensor, rows: Tensor) -> Tensor:
    return aligned(weights.to(accumulator(rows.dtype)))
