"""Computes the counts that a group would gather for a `Routing`, with no ranks and no torch.

The simulator and the warm-up use these in place of the counting kernels and the count gather.
"""

import numpy as np

from nimble_moe.planning.loans import Loans
from nimble_moe.planning.token_blocks import NUM_SETS, BlockCounts
from nimble_moe.planning.token_costs import RowBytes
from nimble_moe.planning.token_memory import summarize_volume
from nimble_moe.planning.token_planner import TokenPlanner, TokenTraffic
from nimble_moe.workloads.routing import Routing

_CHOICE_BYTES = 16  # what a dispatched row carries for each choice: its routing and an fp32 weight


def token_traffic(planner: TokenPlanner, routing: Routing, row_bytes: int) -> TokenTraffic:
    """Describe a dispatch as a call that gathers all counts would see it.

    Args:
        planner: the group's token planner.
        routing: every rank's expert ids.
        row_bytes: the bytes of one token.

    Returns:
        The dispatch's traffic, in the planner's `Config.mode`.
    """
    dedup = planner.config.mode == "dedup"
    counts = count_routing(planner, routing, dedup)
    choices_per_row = routing.expert_ids[0].shape[1] if dedup else 1
    wire_bytes = RowBytes(row_bytes + _CHOICE_BYTES * choices_per_row, row_bytes)
    volume = summarize_volume(counts.summary, planner.rails.node_of)
    return TokenTraffic(planner, counts, volume, wire_bytes)


def routing_with_loans(routing: Routing, loans: Loans, spare_experts: int) -> Routing:
    """Give the rows that each loan takes to its spare slot, as a job would.

    Args:
        routing: every rank's expert ids.
        loans: the loans that were planned for it.
        spare_experts: each rank's spare slots.

    Returns:
        A routing in which each rank's spare slots count as experts after its own, or `routing`
        itself if there are no loans.
    """
    if not len(loans.table):
        return routing
    num_ranks = len(routing.expert_ids)
    num_local = routing.num_experts // num_ranks
    num_slots = num_local + spare_experts
    ids = np.concatenate(routing.expert_ids).astype(np.int64)
    starts = np.cumsum([0, *map(len, routing.expert_ids)])
    ids += ids.clip(min=0) // num_local * spare_experts
    for expert, borrower, slot, num_rows in loans.table.tolist():
        left = np.flatnonzero(ids == expert + expert // num_local * spare_experts)
        # A loan starts with the borrower's own rows.
        left = np.roll(left, -np.searchsorted(left, starts[borrower] * ids.shape[1]))
        ids.flat[left[:num_rows]] = borrower * num_slots + num_local + slot
    return Routing(num_ranks * num_slots, np.split(ids, starts[1:-1]))


def count_routing(planner: TokenPlanner, routing: Routing, dedup: bool) -> BlockCounts:
    """Count a routing's lists. Unlike in the kernels, a block is a run of consecutive tokens.

    Args:
        planner: the group's token planner.
        routing: every rank's expert ids.
        dedup: whether a token is one row of a list, however many of its experts the target has.

    Returns:
        The counts of all lists of all sources.
    """
    size, blocks = planner.fabric.size, planner.blocks
    groupings = [np.arange(size)]
    if planner.by_node:
        groupings.append(planner.fabric.node_of)
    ends = np.hstack([routing.ends(groups, blocks, dedup) for groups in groupings])[:, :, 1:]
    summary = _summarize(planner, routing, ends[:, :, -1])
    offsets = np.arange(size * planner.targets).reshape(size, -1) * blocks
    return BlockCounts(
        ends.ravel().astype(np.int32), offsets.astype(np.int32), summary.astype(np.int32), blocks
    )


def _summarize(planner: TokenPlanner, routing: Routing, list_rows: np.ndarray) -> np.ndarray:
    """Return the sources' summaries, as if there were a single expert and no invalid ids."""
    copies = routing.copies().sum(axis=1, keepdims=True)
    rows = np.hstack([copies, np.zeros_like(copies), list_rows])
    masks = np.stack([planner.summary_masks(rank, 1) for rank in range(planner.fabric.size)])
    is_in_set = (masks[:, None] >> np.arange(NUM_SETS)[:, None]) & 1  # [sources, sets, lists]
    rows_by_set = rows[:, None] * is_in_set
    return np.stack([rows_by_set.sum(2), rows_by_set.max(2), (rows_by_set > 0).sum(2)], axis=1)
