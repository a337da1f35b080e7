"""The number and the duration of a dispatch's rounds, and the stock path's single round.

Two models predict a dispatch's time: token_costs.py in a running job, and machine_model.py in the
simulator. What they have in common is here. Chunk c takes its hop h in round c + h, and a round
lasts as long as its busiest link. Plain bytes are chunked differently, so pipeline.py times them.

Arrays named `link_seconds` are [directions, hops, links] float64: the time that each link needs
for each hop if all rows travel as one chunk.
"""

import numpy as np

from nimble_moe.planning.planner import Plan, Planner

MAX_HOPS = 4
# On the window route, a hop's index is the round in which its chunk takes it: 0 for the hop across
# the network or to a local peer, and DELIVERY_HOP for the gateway's delivery. The hop from a source
# to another rail overlaps nothing, and is kept apart as HOP_TO_RAIL.
DELIVERY_HOP, HOP_TO_RAIL = 2, 3


def count_rounds(chunks: int, hops: int) -> int:
    """Return the rounds in which a number of chunks take a number of hops each."""
    return chunks + hops - 1


def count_window_syncs(chunks: int, spans_nodes: bool) -> tuple[int, int]:
    """Return the fences and the collectives of one dispatch or combine on the window route."""
    if spans_nodes:
        return 1 + chunks + DELIVERY_HOP, chunks
    return 1 + chunks, 0


def round_durations(link_seconds: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return [directions, rounds]: the busiest link's time, for chunks of the given shares."""
    hops, chunks = link_seconds.shape[1], len(shares)
    rounds = count_rounds(chunks, hops)
    durations = np.zeros((len(link_seconds), rounds))
    for t in range(rounds):
        if hops < t < chunks - 1:  # every hop has a full-sized chunk, as in the round before
            durations[:, t] = durations[:, t - 1]
            continue
        active_hops = range(max(t - chunks + 1, 0), min(t + 1, hops))
        per_link = sum(shares[t - hop] * link_seconds[:, hop] for hop in active_hops)
        durations[:, t] = per_link.max(axis=1, initial=0)  # type: ignore[union-attr]
    return durations


def window_duration(link_seconds: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return [directions]: the window route's time on the links, over all rounds."""
    overlapping = round_durations(link_seconds[:, :HOP_TO_RAIL], shares).sum(1)
    return overlapping + link_seconds[:, HOP_TO_RAIL].max(1)


def stock_buffer_rows(rows: np.ndarray) -> int:
    """Return the most that any rank sends plus receives, for `rows[senders, receivers]`."""
    return (rows.sum(axis=0) + rows.sum(axis=1)).max()


def stock_plans(
    planner: Planner, rows: np.ndarray, row_bytes: int, rates: np.ndarray | None = None
) -> tuple[Plan, Plan]:
    """Return the direct plans of a stock dispatch of `rows[senders, receivers]` and its combine."""
    dispatch = planner.direct(rows * row_bytes, rates=rates)
    combine = planner.direct(rows.T * row_bytes, rates=rates)
    return dispatch, combine


def slower_plan(dispatch: Plan, combine: Plan) -> Plan:
    """Return the plan whose busiest link needs longer, or the dispatch's if they tie."""
    return combine if combine.seconds > dispatch.seconds else dispatch
