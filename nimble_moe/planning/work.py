"""Counts what a dispatch or a combine asks of the links, the GPU's memory and the host.

The stock path and all of nimble-moe's routes are described by the same counts, so that
machine_model.py can time them by one formula. tests/planning/test_work.py checks the counts
against the running code.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nimble_moe.planning.rails import Rails
from nimble_moe.planning.round_costs import HOP_TO_RAIL, count_rounds, count_window_syncs
from nimble_moe.planning.route_names import WINDOWS
from nimble_moe.planning.schedule import ALL_RANKS
from nimble_moe.planning.token_costs import rows_by_hop
from nimble_moe.planning.token_planner import TokenTraffic

# In a combine through windows, a rank writes its stamp and collects those of its local peers.
_STAMP_LAUNCHES = 2


@dataclass(frozen=True, eq=False)
class OperationCounts:
    """The operations of one dispatch or one combine, without the count gather.

    Single numbers are those of the busiest rank.

    Attributes:
        sent: [hops, senders, receivers] rows.
        row_bytes: the bytes of a row on the wire.
        chunks: the number of chunks.
        collectives: the number of collectives.
        launches: the launches of kernels that move rows or stamp windows.
        slices: the tensor slices that the host takes: one for each expert on the stock path, and
            otherwise one for each peer and round.
        touched: [ranks], the rows that the kernels read plus the rows that they write.
        forwarded: [ranks], the part of `touched` that the next round must wait for.
        fences: the number of fences. Only the window route has any.
        fused: [ranks], the part of `touched` that happens as rows cross NVLink through windows.
    """

    sent: np.ndarray
    row_bytes: int
    chunks: int
    collectives: int
    launches: int
    slices: int
    touched: np.ndarray
    forwarded: np.ndarray
    fences: int = 0
    fused: np.ndarray | int = 0


class RoundTrip(NamedTuple):
    """The operations of a dispatch and of its combine."""

    dispatch: OperationCounts
    combine: OperationCounts


def stock_counts(ranks: int, experts: int) -> tuple[int, int]:
    """Return the stock path's launches and slices in one direction.

    With one expert on each rank, Megatron skips its second sort.
    """
    return (2, experts) if experts > ranks else (1, 0)


def route_counts(ranks: int, hops: int, chunks: int) -> tuple[int, int]:
    """Return the launches and slices in one direction, for dispatch/schedule.py's schedule."""
    rounds = count_rounds(chunks, hops)
    first_and_last = 2  # the first packing and the last delivery
    during_rounds = rounds - 1 if chunks == 1 else rounds
    forwarding = rounds - 1 if hops > 1 else 0
    return first_and_last + during_rounds + forwarding, rounds * ranks


def stock_work(rows: np.ndarray, tokens: np.ndarray, experts: int, row_bytes: int) -> RoundTrip:
    """Count the operations of Megatron's all-to-all dispatcher, with fused permutations.

    Args:
        rows: [senders, receivers], with every copy of a token counted.
        tokens: [ranks], the tokens that each rank holds.
        experts: the number of experts in the whole group.
        row_bytes: the bytes of one token.
    """
    launches, slices = stock_counts(len(rows), experts)
    touched = tokens + rows.sum(1) + 2 * rows.sum(0) * (launches - 1)
    dispatch = OperationCounts(
        sent=rows[None],
        row_bytes=row_bytes,
        chunks=1,
        collectives=2,  # one for the rows, and one for their weights
        launches=launches,
        slices=slices,
        touched=touched,
        forwarded=np.zeros_like(touched),
    )
    return RoundTrip(dispatch, replace(dispatch, sent=rows.T[None], collectives=1))


def route_work(
    traffic: TokenTraffic,
    route: str,
    chunk_counts: list[int],
    tokens: np.ndarray,
    copies: np.ndarray,
) -> list[RoundTrip]:
    """Count the operations of one of nimble-moe's routes.

    Args:
        traffic: the dispatch, with all counts.
        route: one of ROUTES.
        chunk_counts: the numbers of chunks to count for.
        tokens: [ranks], the tokens that each rank holds.
        copies: [ranks], the rows that each rank's experts get.

    Returns:
        One round trip for each of `chunk_counts`.
    """
    rails, fabric = traffic.planner.rails, traffic.planner.fabric
    dispatch_bytes, combine_bytes = traffic.row_bytes
    pieces = traffic.pieces(route, 1, ALL_RANKS)
    sent, forwarded = rows_by_hop(pieces, traffic.counts, rails, fabric, route == WINDOWS)
    touched = tokens + copies + sent.sum(axis=(0, 1)) + sent.sum(axis=(0, 2))
    trips = []
    for chunks in chunk_counts:
        collectives = count_rounds(chunks, len(sent))
        launches, slices = route_counts(len(tokens), len(sent), chunks)
        dispatch = OperationCounts(
            sent, dispatch_bytes, chunks, collectives, launches, slices, touched, forwarded
        )
        if route == WINDOWS:
            dispatch = _through_windows(dispatch, rails, copies)
            launches = dispatch.launches + _STAMP_LAUNCHES
        combine = replace(
            dispatch, sent=sent.transpose(0, 2, 1), row_bytes=combine_bytes, launches=launches
        )
        trips.append(RoundTrip(dispatch, combine))
    return trips


def _through_windows(work: OperationCounts, rails: Rails, copies: np.ndarray) -> OperationCounts:
    """Recount the same rows for dispatch/window_schedule.py's schedule."""
    nodes, gpus = rails.members.shape
    fences, collectives = count_window_syncs(work.chunks, nodes > 1)
    launches_to_rail = work.chunks if work.sent[HOP_TO_RAIL].any() else 0
    from_local_peers = (work.sent.sum(0) * (rails.node_of[:, None] == rails.node_of)).sum(0)
    return replace(
        work,
        collectives=collectives,
        launches=fences + launches_to_rail,
        slices=collectives * nodes * gpus,
        forwarded=np.zeros_like(work.forwarded),
        fences=fences,
        fused=from_local_peers + copies * (gpus - 1) // gpus,
    )
