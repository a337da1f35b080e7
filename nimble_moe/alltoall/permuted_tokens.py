"""Exact mode for a framework that has sorted its rows by expert, and knows only its own counts.

One gather takes the place of the framework's count exchange and yields the plan too.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nimble_moe.alltoall.drop_in import Route
from nimble_moe.alltoall.transfer import Transfer
from nimble_moe.config import Config
from nimble_moe.group.accounts import next_layer_name
from nimble_moe.group.binding import GroupBinding
from nimble_moe.group.context import joining_group, transport_for
from nimble_moe.group.metadata_exchange import MetadataExchange, check_same_call
from nimble_moe.transport.custom_ops import graph_break, hidden_from_modes


class Counted(NamedTuple):
    route: Route
    sent: np.ndarray  # [destinations, their experts] rows
    received: np.ndarray  # [sources, our experts] rows
    capacity: int  # the largest of any rank


class PermutedTokenExchange:
    """Building one is collective, and so is `count`."""

    def __init__(
        self, num_experts: int, group: dist.ProcessGroup, config: Config, name: str = ""
    ) -> None:
        self.name = name or next_layer_name()
        with joining_group(transport_for(group), config, "building an MoE layer") as facts:
            facts["num_experts"] = str(num_experts)
        self._binding = GroupBinding(group, config)

    @graph_break
    def count(self, tokens: Tensor, counts: Tensor, capacity: int = 0) -> Counted:
        """Plan for `counts[e]` rows like those of `tokens` [..., H] to each expert e."""
        with hidden_from_modes():
            return self._count(tokens, counts, capacity)

    def _count(self, tokens: Tensor, counts: Tensor, capacity: int) -> Counted:
        context = self._binding.context
        size, rank = context.transport.size, context.transport.rank
        if context.config.debug:
            check_same_call(context.transport, "a dispatch", tokens.device)
        metadata = MetadataExchange(
            context.transport, "a dispatch", tokens.device, context.steering
        )
        with metadata.checking() as facts:
            context.kernels(tokens.device)
            needs_grad = tokens.requires_grad and torch.is_grad_enabled()
            facts["the hidden size"] = str(tokens.shape[-1])
            facts["the dtype of tokens"] = str(tokens.dtype)
            facts["whether tokens need a gradient"] = str(needs_grad)
        records = metadata.gather(np.array([capacity], np.int64), counts.long())
        rows = records[:, 1:].reshape(size, size, -1)
        row_bytes = tokens.shape[-1] * tokens.element_size()
        traffic = rows.sum(2) * row_bytes
        transfer = Transfer.planned(context, traffic, tokens.device, True, self.name)
        context.accounts.add_load(self.name, rows.sum(0).ravel())
        route = Route(transfer, row_bytes)
        return Counted(route, rows[rank], rows[:, rank], int(records[:, 0].max()))
