"""The counts that a group would gather for a Routing, worked out with no ranks and no torch."""

import numpy as np

from nimble_moe.planning.token_memory import volume_of
from nimble_moe.planning.token_planner import TokenPlanner, TokenTraffic
from nimble_moe.planning.token_split import BlockCounts
from nimble_moe.workloads.routing import Routing

_CHOICE_BYTES = 16  # in a dispatched row, for each choice: its routes and an fp32 weight


def token_traffic(planner: TokenPlanner, routing: Routing, row_bytes: int) -> TokenTraffic:
    """A dispatch of that routing, as a call that gathers all counts would see it."""
    dedup = planner.config.mode == "dedup"
    counts, choices = count_routing(planner, routing, dedup), routing.expert_ids[0].shape[1]
    wire = row_bytes + _CHOICE_BYTES * (choices if dedup else 1), row_bytes
    return TokenTraffic(planner, counts, volume_of(counts.summary, planner.rails.node_of), wire)


def count_routing(planner: TokenPlanner, routing: Routing, dedup: bool) -> BlockCounts:
    """The counts that the ranks would gather, with each source's tokens taken in their order."""
    fabric, size, blocks = planner.fabric, planner.fabric.size, planner.blocks
    groupings = [np.arange(size), fabric.node_of][: 1 + planner.by_node]
    ends = np.hstack([routing.ends(groups, blocks, dedup) for groups in groupings])[:, :, 1:]
    copies = routing.copies().sum(axis=1, keepdims=True)
    totals = np.hstack([copies, 0 * copies, ends[:, :, -1]])  # as if there were one expert
    sets = np.stack([planner.sets_of(rank, 1) for rank in range(size)])
    lengths = totals[:, None] * (sets[:, None] >> np.arange(5)[:, None] & 1)
    summary = np.stack([lengths.sum(2), lengths.max(2), (lengths > 0).sum(2)], axis=1)
    at = np.arange(size * planner.targets).reshape(size, -1) * blocks
    return BlockCounts._make(
        [*(each.astype(np.int32) for each in (ends.ravel(), at, summary)), blocks]
    )
