"""The "direct" baseline: dispatch as the frameworks do it, in plain torch, with every copy sent.

It is the oracle for exact mode too, so it shares no code with the Dispatcher but the transport.
That runs at line rate, which gloo's own all-to-all does not. It is as accurate as a stock path
gets: weights and sums are in fp32, as in Transformer Engine's fused unpermute.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nimble_kernels.reduce_rows import accumulator
from nimble_kernels.tables import as_bytes, bytes_per_row, rows_in_cache
from nimble_moe.group.context import transport_for
from nimble_moe.transport.collectives import Transport


def direct_all_to_all(
    transport: Transport, input: Tensor, received: list[int], sent: list[int]
) -> Tensor:
    output = input.new_empty(sum(received), *input.shape[1:])
    row_bytes = bytes_per_row(input)
    into, out_of = (as_bytes(each).view(-1, row_bytes) for each in (output, input.contiguous()))
    transport.exchange(into, out_of, received, sent)
    return output


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, transport: Transport, received: list[int], sent: list[int]
    ) -> Tensor:
        ctx.back = (transport, sent, received)
        return direct_all_to_all(transport, input, received, sent)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grads[0], *ctx.back), None, None, None


class _Permute(torch.autograd.Function):
    """rows = tokens[token], or with `back` its transpose, which sums in fp32."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, token: Tensor, tokens: int, back: bool) -> Tensor:
        ctx.back = (token, tokens, not back)
        if not back:
            return input.index_select(0, token)
        sums = input.new_zeros(tokens, input.shape[1], dtype=accumulator(input.dtype))
        for part in _parts(input):
            sums.index_add_(0, token[part], input[part].to(sums.dtype))
        return sums.to(input.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _Permute.apply(grads[0], *ctx.back), None, None, None


def _parts(rows: Tensor) -> list[slice]:
    """A CPU is quicker on stretches that stay in its cache, and a GPU on all rows at once."""
    step = max(len(rows), 1) if rows.is_cuda else rows_in_cache(4 * rows.shape[1])
    return [slice(first, first + step) for first in range(0, len(rows), step)]


@dataclass(frozen=True)
class StockRouted:
    tokens: Tensor
    weights: Tensor
    tokens_per_expert: Tensor
    count: int
    token: Tensor  # the token behind each row that we sent
    by_expert: Tensor
    sent: list[int]
    received: list[int]


class StockDispatcher:
    """Dispatcher's two calls: sort by expert, one all-to-all, sort by local expert."""

    def __init__(self, num_experts: int, group: dist.ProcessGroup | None = None) -> None:
        self.num_experts, self._transport = num_experts, transport_for(group)

    def dispatch(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> StockRouted:
        transport, ids = self._transport, expert_ids.flatten().long()
        counts = ids.new_zeros(self.num_experts + 1).index_add_(0, ids + 1, torch.ones_like(ids))
        counts = transport.gather(counts[1:]).view(transport.size, transport.size, -1)
        known = counts.cpu()
        ours = known[:, transport.rank]
        sent, received = known[transport.rank].sum(1).tolist(), ours.sum(1).tolist()
        choices = ids.argsort(stable=True)[len(ids) - sum(sent) :]
        token = choices // expert_ids.shape[1]
        rows = _Permute.apply(tokens, token, len(tokens), False)
        rows = _AllToAll.apply(rows, transport, received, sent)
        probabilities = _AllToAll.apply(weights.flatten()[choices], transport, received, sent)
        local = torch.arange(ours.shape[1], device=ids.device).repeat(transport.size)
        expert = local.repeat_interleave(counts[:, transport.rank].flatten(), output_size=len(rows))
        by_expert = expert.argsort(stable=True)
        return StockRouted(
            rows.index_select(0, by_expert), probabilities[by_expert], ours.sum(0),
            len(tokens), token, by_expert, sent, received,
        )  # fmt: skip

    def combine(self, rows: Tensor, routed: StockRouted, weighted: bool = False) -> Tensor:
        if weighted:
            wide = accumulator(rows.dtype)
            rows = (rows.to(wide) * routed.weights.to(wide)[:, None]).to(rows.dtype)
        rows = rows.index_select(0, routed.by_expert.argsort())
        rows = _AllToAll.apply(rows, self._transport, routed.sent, routed.received)
        return _Permute.apply(rows, routed.token, routed.count, True)
