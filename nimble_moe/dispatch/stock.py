"""The stock path: a dispatch as the frameworks do it, in plain torch, with every copy sent.

It is the "direct" baseline of the benchmarks, and the rival that `Config.measure` times. The tests
use it as the oracle for exact mode, so it shares no code with the Dispatcher but the transport. It
needs the transport to be a fair baseline: that reaches line rate on gloo, and gloo's own all-to-all
does not. It is also as accurate as a stock path gets, since weights and sums are in fp32, as in
Transformer Engine's fused unpermute.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nimble_kernels.reduce_rows import accumulator_dtype
from nimble_kernels.views import as_bytes, bytes_per_row, rows_in_cache
from nimble_moe.group.registry import transport_for
from nimble_moe.transport.collectives import Transport


def direct_all_to_all(
    transport: Transport, input: Tensor, output_splits: list[int], input_splits: list[int]
) -> Tensor:
    """Send rows straight to their ranks, in one collective, and return the rows received."""
    output = input.new_empty(sum(output_splits), *input.shape[1:])
    row_bytes = bytes_per_row(input)
    output_bytes = as_bytes(output).view(-1, row_bytes)
    input_bytes = as_bytes(input.contiguous()).view(-1, row_bytes)
    transport.exchange(output_bytes, input_bytes, output_splits, input_splits)
    return output


class _AllToAll(torch.autograd.Function):
    """`direct_all_to_all` with autograd. Its backward pass swaps the two lists of splits."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        transport: Transport,
        output_splits: list[int],
        input_splits: list[int],
    ) -> Tensor:
        ctx.backward_arguments = (transport, input_splits, output_splits)
        return direct_all_to_all(transport, input, output_splits, input_splits)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grads[0], *ctx.backward_arguments), None, None, None


class _Permute(torch.autograd.Function):
    """Copies tokens to rows, or with `unpermute` sums each token's rows in fp32.

    Each direction is the other's backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, token_of_row: Tensor, num_tokens: int, unpermute: bool
    ) -> Tensor:
        ctx.backward_arguments = (token_of_row, num_tokens, not unpermute)
        if not unpermute:
            return input.index_select(0, token_of_row)
        sums = input.new_zeros(num_tokens, input.shape[1], dtype=accumulator_dtype(input.dtype))
        for rows in _row_slices(input):
            sums.index_add_(0, token_of_row[rows], input[rows].to(sums.dtype))
        return sums.to(input.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _Permute.apply(grads[0], *ctx.backward_arguments), None, None, None


def _row_slices(rows: Tensor) -> list[slice]:
    """Cut rows into the slices that sum fastest: one for a GPU, and cache-sized ones for a CPU."""
    length = max(len(rows), 1) if rows.is_cuda else rows_in_cache(4 * rows.shape[1])
    return [slice(first, first + length) for first in range(0, len(rows), length)]


@dataclass(frozen=True)
class StockRouted:
    """What the local experts received, and what `StockDispatcher.combine` needs to return it.

    Attributes:
        tokens: The received rows [R, H], by local expert, then source rank, then position.
        weights: Each row's router weight, [R].
        tokens_per_expert: An int64 count for each local expert, on the CPU.
        num_tokens: How many tokens this rank dispatched.
        token_of_row: The index of the token behind each row that this rank sent, as int64.
        expert_order: The int64 permutation [R] that sorted the received rows by expert.
        input_splits: The rows that this rank sent to each rank.
        output_splits: The rows that this rank received from each rank.
    """

    tokens: Tensor
    weights: Tensor
    tokens_per_expert: Tensor
    num_tokens: int
    token_of_row: Tensor
    expert_order: Tensor
    input_splits: list[int]
    output_splits: list[int]


class StockDispatcher:
    """The stock path behind Dispatcher's interface: permute, one all-to-all, sort by expert.

    Args:
        num_experts: The experts of the whole group, which the ranks share equally and in order.
        group: The process group, or None for the default group.
    """

    def __init__(self, num_experts: int, group: dist.ProcessGroup | None = None) -> None:
        self.num_experts = num_experts
        self._transport = transport_for(group)

    def dispatch(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> StockRouted:
        """Send a copy of each token to each of its experts. This call is collective.

        Args:
            tokens: [T, H], of any floating dtype.
            expert_ids: Integers [T, K]. An id of -1 means no expert.
            weights: The router's weights, [T, K].

        Returns:
            The rows of this rank's experts. Their tokens and weights are differentiable.
        """
        transport = self._transport
        ids = expert_ids.flatten().long()
        # Ids are shifted by one, so that bin 0 takes those of -1.
        counts = ids.new_zeros(self.num_experts + 1).index_add_(0, ids + 1, torch.ones_like(ids))
        # [source ranks, target ranks, local experts]
        counts = transport.gather(counts[1:]).view(transport.size, transport.size, -1)
        host_counts = counts.cpu()
        incoming = host_counts[:, transport.rank]
        input_splits = host_counts[transport.rank].sum(1).tolist()
        output_splits = incoming.sum(1).tolist()

        # Ids of -1 sort first, and are cut off.
        choices = ids.argsort(stable=True)[len(ids) - sum(input_splits) :]
        token_of_row = choices // expert_ids.shape[1]
        rows = _Permute.apply(tokens, token_of_row, len(tokens), False)
        rows = _AllToAll.apply(rows, transport, output_splits, input_splits)
        row_weights = _AllToAll.apply(
            weights.flatten()[choices], transport, output_splits, input_splits
        )

        # Rows arrive by source rank, and the experts need them by expert.
        local_experts = torch.arange(incoming.shape[1], device=ids.device).repeat(transport.size)
        expert_of_row = local_experts.repeat_interleave(
            counts[:, transport.rank].flatten(), output_size=len(rows)
        )
        expert_order = expert_of_row.argsort(stable=True)
        return StockRouted(
            tokens=rows.index_select(0, expert_order),
            weights=row_weights[expert_order],
            tokens_per_expert=incoming.sum(0),
            num_tokens=len(tokens),
            token_of_row=token_of_row,
            expert_order=expert_order,
            input_splits=input_splits,
            output_splits=output_splits,
        )

    def combine(self, rows: Tensor, routed: StockRouted, weighted: bool = False) -> Tensor:
        """Return the experts' rows to their tokens, and sum them. This call is collective.

        Args:
            rows: The experts' outputs [R, H], in the order of `routed.tokens`.
            routed: What `dispatch` returned.
            weighted: Whether to multiply each row by its router weight first.

        Returns:
            The sums [T, H], in the dtype of `rows`.
        """
        if weighted:
            wide = accumulator_dtype(rows.dtype)
            rows = (rows.to(wide) * routed.weights.to(wide)[:, None]).to(rows.dtype)
        rows = rows.index_select(0, routed.expert_order.argsort())
        rows = _AllToAll.apply(rows, self._transport, routed.input_splits, routed.output_splits)
        return _Permute.apply(rows, routed.token_of_row, routed.num_tokens, True)
