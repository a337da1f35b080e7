"""Exact mode for a framework that has sorted its rows by expert, and knows only its own counts.

Such a framework would exchange its counts before its all-to-all. The count gather replaces that
exchange and also yields the traffic matrix to plan on, so planning adds no collective.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nimble_moe.alltoall.autograd import AllToAllRoute
from nimble_moe.alltoall.plan import plan_transfer
from nimble_moe.config import Config
from nimble_moe.group.binding import GroupBinding
from nimble_moe.group.layers import is_recomputing, next_layer_name
from nimble_moe.group.registry import joining_group, transport_for
from nimble_moe.planning.scheduler import warm_up
from nimble_moe.transport.custom_ops import graph_break, hidden_from_modes


class GatheredCounts(NamedTuple):
    """The result of a count gather for permuted tokens.

    Attributes:
        route: The planned all-to-all, for the rows and for their return.
        sent: [destinations, local experts] int64: the rows that this rank sends.
        received: [sources, local experts] int64: the rows that this rank receives.
        capacity: The largest `capacity` that any rank gave.
    """

    route: AllToAllRoute
    sent: np.ndarray
    received: np.ndarray
    capacity: int


class PermutedTokenExchange:
    """Plans the all-to-alls of one MoE layer from its counts. Building one is collective.

    Args:
        num_experts: The number of experts over all ranks.
        group: The expert-parallel group.
        config: The settings.
        name: The layer's name in metrics and recordings. The default is "layer<n>".

    Raises:
        NimbleError: On every rank, if the settings are invalid or the ranks disagree.
    """

    def __init__(
        self, num_experts: int, group: dist.ProcessGroup, config: Config, name: str = ""
    ) -> None:
        self.name = name or next_layer_name()
        with joining_group(transport_for(group), config, "building an MoE layer") as facts:
            facts["num_experts"] = str(num_experts)
        self._binding = GroupBinding(group, config)
        warm_up()  # compile the planner now, and not in the first step

    @graph_break
    def gather_counts(self, tokens: Tensor, counts: Tensor, capacity: int = 0) -> GatheredCounts:
        """Gather all ranks' counts and plan the all-to-all. Collective, with one host sync.

        Args:
            tokens: [..., hidden]. It is not sent: it only shows the rows' size, dtype and device,
                and whether they need a gradient.
            counts: [experts] integers on the same device: this rank's rows for each expert.
            capacity: A number of which all ranks need the maximum, such as the slots per expert.

        Returns:
            The route, this rank's counts in both directions, and that maximum.

        Raises:
            NimbleError: On every rank, if the ranks disagree on the rows.
        """
        with hidden_from_modes():
            return self._gather_and_plan(tokens, counts, capacity)

    def _gather_and_plan(self, tokens: Tensor, counts: Tensor, capacity: int) -> GatheredCounts:
        context = self._binding.context
        size, rank = context.transport.size, context.transport.rank
        metadata = context.dispatch_metadata(tokens.device, context.steering)
        with metadata.checking() as facts:
            context.kernels(tokens.device)  # if they cannot run, all ranks raise now
            needs_grad = tokens.requires_grad and torch.is_grad_enabled()
            facts["the hidden size"] = str(tokens.shape[-1])
            facts["the dtype of tokens"] = str(tokens.dtype)
            facts["whether tokens need a gradient"] = str(needs_grad)
        records = metadata.gather(np.array([capacity], np.int64), counts.long())
        max_capacity = int(records[:, 0].max())
        rows = records[:, 1:].reshape(size, size, -1)  # [sources, destinations, local experts]

        row_bytes = tokens.shape[-1] * tokens.element_size()
        traffic = rows.sum(2) * row_bytes
        transfer = plan_transfer(
            context, traffic, tokens.device, round_trip=True, layer=self.name, stock_gathers=True
        )
        if not is_recomputing():
            context.stats.add_dispatch(self.name, rows.sum(0).ravel())
        return GatheredCounts(
            AllToAllRoute(transfer, row_bytes), rows[rank], rows[:, rank], max_capacity
        )
