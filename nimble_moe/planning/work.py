"""What a dispatch or a combine asks of the links, the GPU's memory and the host.

The stock path and every route of ours are described in the same terms, and pricing.py charges them
by one formula. tests/planning/test_work.py checks these counts against the code as it runs.
"""

from dataclasses import dataclass, replace

import numpy as np

from nimble_moe.planning.rails import Rails
from nimble_moe.planning.schedule import EVERYONE
from nimble_moe.planning.token_costs import TO_THE_RAIL, rows_by_hop, window_fences
from nimble_moe.planning.token_planner import TokenTraffic
from nimble_moe.planning.token_split import WINDOWS

_STAMP_LAUNCHES = 2  # a rank writes its own stamp, and collects its mates'


@dataclass(frozen=True, eq=False)
class Work:
    """One way of a round trip. Counts are the busiest rank's, and leave out the count exchange."""

    sent: np.ndarray  # [hops, senders, receivers] rows
    row_bytes: int
    chunks: int
    collectives: int
    launches: int  # of kernels that move rows or stamp windows
    slices: int  # of a tensor, which the host lists: one for each expert, or each peer and round
    touched: np.ndarray  # [ranks]: the rows that those kernels read, plus those that they write
    forwarded: np.ndarray  # [ranks]: the part of them that the next round must wait for
    fences: int = 0  # only the window route has any
    fused: np.ndarray | int = 0  # [ranks]: the part of `touched` that is done as rows cross NVLink


RoundTrip = tuple[Work, Work]  # a dispatch, and its combine


def stock_counts(ranks: int, experts: int) -> tuple[int, int]:
    """Launches and slices. With one expert on each rank, Megatron skips its second sort."""
    return (2, experts) if experts > ranks else (1, 0)


def route_counts(ranks: int, hops: int, chunks: int) -> tuple[int, int]:
    """Launches and slices, for the schedule of dispatch/schedule.py."""
    rounds = chunks + hops - 1
    beside, forwarding = rounds - (chunks == 1), (rounds - 1) * (hops > 1)
    return 2 + beside + forwarding, rounds * ranks  # the 2 are the first pack and the last delivery


def stock_work(rows: np.ndarray, tokens: np.ndarray, experts: int, row_bytes: int) -> RoundTrip:
    """Megatron's all-to-all dispatcher, with each permutation taken as one fused pass.

    Args:
        rows: [senders, receivers], with every copy of a token counted.
        tokens: [ranks], the tokens that each holds.
        experts: those of the whole group.
        row_bytes: those of a token.
    """
    launches, slices = stock_counts(len(rows), experts)
    touched = tokens + rows.sum(1) + 2 * rows.sum(0) * (launches - 1)
    # The weights have a collective of their own in a dispatch.
    there = Work(rows[None], row_bytes, 1, 2, launches, slices, touched, 0 * touched)
    return there, replace(there, sent=rows.T[None], collectives=1)


def route_work(
    traffic: TokenTraffic, route: str, chunks: list[int], tokens: np.ndarray, copies: np.ndarray
) -> list[RoundTrip]:
    """A route of ours, in each of those numbers of chunks.

    `tokens` [ranks] are those that each rank holds, and `copies` [ranks] the rows of its experts.
    """
    planner, (widest, plain) = traffic.planner, traffic.row_bytes
    pieces, rails = traffic.pieces(route, 1, EVERYONE), planner.rails
    sent, forwarded = rows_by_hop(pieces, traffic.counts, rails, planner.fabric, route == WINDOWS)
    touched, hops = tokens + copies + sent.sum(axis=(0, 1)) + sent.sum(axis=(0, 2)), len(sent)
    trips, back = [], sent.transpose(0, 2, 1)
    for each in chunks:
        counts = each + hops - 1, *route_counts(len(tokens), hops, each)
        there, stamping = Work(sent, widest, each, *counts, touched, forwarded), 0
        if route == WINDOWS:
            there, stamping = _through_windows(there, rails, copies), _STAMP_LAUNCHES
        launches = there.launches + stamping
        trips.append((there, replace(there, sent=back, row_bytes=plain, launches=launches)))
    return trips


def _through_windows(work: Work, rails: Rails, copies: np.ndarray) -> Work:
    """The same rows on the schedule of dispatch/window_schedule.py."""
    nodes, gpus = rails.members.shape
    fences, collectives = window_fences(work.chunks, nodes > 1), work.chunks * (nodes > 1)
    from_local_peers = (work.sent.sum(0) * (rails.node_of[:, None] == rails.node_of)).sum(0)
    return replace(
        work,
        collectives=collectives,
        launches=fences + work.chunks * bool(work.sent[TO_THE_RAIL].any()),
        slices=collectives * nodes * gpus,
        forwarded=0 * work.forwarded,
        fences=fences,
        fused=from_local_peers + copies * (gpus - 1) // gpus,
    )
