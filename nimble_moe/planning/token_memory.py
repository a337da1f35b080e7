"""Estimates a dispatch's arena, and finds the number of chunks that keeps it within its budget.

The estimate uses only the sources' summaries. Every rank has all of those, so all ranks reach the
same number of chunks without knowing the whole traffic.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nimble_moe.planning.jit import compiled
from nimble_moe.planning.pipeline import MAX_ROUNDS
from nimble_moe.planning.route_names import DESTINATION_RAIL, ONE_HOP, SOURCE_RAIL, WINDOWS
from nimble_moe.planning.token_blocks import (
    EXPERTS,
    LOCAL_PEERS,
    LONGEST,
    NONEMPTY,
    OTHER_GPUS,
    OTHER_NODES,
    OUT_OF_RANGE,
    ROWS,
    chunk_edges,
)

_HUGE = 1 << 62  # above any count, as the start of a minimum


class TokenVolume(NamedTuple):
    """The size of one dispatch, in rows, as far as the summaries tell.

    Attributes:
        copies: the rows that the stock path would send, over all ranks.
        out_of_range: the invalid expert ids, over all ranks.
        pairs: how many pairs of a source and another GPU have any rows.
        max_from_gpu: the most that a GPU sends, with one row for each other GPU.
        max_to_gpu: an upper bound on what a GPU receives from other GPUs.
        max_from_gpu_by_node: the most that a GPU sends, with one row for each local peer and one
            for each other node.
        max_from_node: the most that a node sends to other nodes.
        max_to_node: an upper bound on what a node receives from other nodes.
        max_gpu_to_one_node: the most that one GPU sends to one other node.
        min_gpu_to_other_nodes: the least that any GPU sends to all other nodes together.
        fan_out: the mean number of GPUs that want a row which has crossed the network.
    """

    copies: int
    out_of_range: int
    pairs: int
    max_from_gpu: int
    max_to_gpu: int
    max_from_gpu_by_node: int
    max_from_node: int
    max_to_node: int
    max_gpu_to_one_node: int
    min_gpu_to_other_nodes: int
    fan_out: float


class BufferRows(NamedTuple):
    """The most rows that any rank is expected to send and to receive, over all rounds."""

    sent: float
    received: float


def summarize_volume(summary: np.ndarray, node_of: np.ndarray) -> TokenVolume:
    """Reduce the sources' summaries to the size of the whole dispatch.

    Args:
        summary: [sources, 3, 5] int32, as in `BlockCounts`.
        node_of: [ranks] int64, each rank's node.

    Returns:
        The volume, which is the same on every rank.
    """
    return TokenVolume._make(_volume(summary, node_of))


@compiled
def _volume(summary: np.ndarray, node_of: np.ndarray) -> tuple:
    """Return the fields of a TokenVolume. Plain loops compile much faster than array methods."""
    # For each node: its rows for other nodes, and an upper bound on its rows for any one of them.
    by_node = np.zeros((2, len(node_of)), np.int64)
    node_rows, node_longest = by_node[0], by_node[1]
    copies = out_of_range = pairs = remote_copies = sum_longest = num_nodes = 0
    max_from_gpu = max_from_gpu_by_node = max_gpu_to_one_node = 0
    min_gpu_to_other_nodes = min_longest = _HUGE
    for source in range(len(summary)):
        rows, longest, node = summary[source, ROWS], summary[source, LONGEST], node_of[source]
        copies += rows[EXPERTS]
        out_of_range += rows[OUT_OF_RANGE]
        pairs += summary[source, NONEMPTY, OTHER_GPUS]
        remote_copies += rows[OTHER_GPUS] - rows[LOCAL_PEERS]
        max_from_gpu = max(max_from_gpu, rows[OTHER_GPUS])
        max_from_gpu_by_node = max(max_from_gpu_by_node, rows[LOCAL_PEERS] + rows[OTHER_NODES])
        max_gpu_to_one_node = max(max_gpu_to_one_node, longest[OTHER_NODES])
        min_gpu_to_other_nodes = min(min_gpu_to_other_nodes, rows[OTHER_NODES])
        sum_longest += longest[OTHER_GPUS]
        min_longest = min(min_longest, longest[OTHER_GPUS])
        node_rows[node] += rows[OTHER_NODES]
        node_longest[node] += longest[OTHER_NODES]
        num_nodes = max(num_nodes, node + 1)

    network_rows = max_from_node = sum_node_longest = 0
    min_node_longest = _HUGE
    for node in range(num_nodes):
        network_rows += node_rows[node]
        max_from_node = max(max_from_node, node_rows[node])
        sum_node_longest += node_longest[node]
        min_node_longest = min(min_node_longest, node_longest[node])

    # At worst every sender's longest list is for one receiver, which sends nothing to itself.
    max_to_gpu = sum_longest - min_longest
    max_to_node = sum_node_longest - min_node_longest
    return (
        copies,
        out_of_range,
        pairs,
        max_from_gpu,
        max_to_gpu,
        max_from_gpu_by_node,
        max_from_node,
        max_to_node,
        max_gpu_to_one_node,
        min_gpu_to_other_nodes,
        remote_copies / max(network_rows, 1),
    )


def buffer_rows(
    volume: TokenVolume, route: str, shape: tuple[int, int], relay_share: float
) -> BufferRows:
    """Estimate the busiest rank's rows on a route, including those that it relays.

    Args:
        volume: the dispatch's size.
        route: one of ROUTES.
        shape: the group's nodes, and the GPUs of its largest node.
        relay_share: from `max_relay_share`. Only the routes that spread use it.
    """
    nodes, gpus = shape
    if route == ONE_HOP:
        return BufferRows(volume.max_from_gpu, volume.max_to_gpu)
    if route == DESTINATION_RAIL:
        for_one_rail = min(volume.max_to_gpu, volume.max_from_node * volume.fan_out)
        relayed = max(volume.max_from_gpu, for_one_rail)
        return BufferRows(volume.max_from_gpu + relayed, volume.max_to_gpu + relayed)

    # A rank sends `relayed` rows for its local peers, and receives `incoming` rows as a gateway.
    if route == SOURCE_RAIL:
        relayed = 0.0
        incoming = float(min(volume.max_to_node, (nodes - 1) * volume.max_gpu_to_one_node))
    else:
        relayed = max(volume.max_from_node * relay_share - volume.min_gpu_to_other_nodes, 0)
        incoming = volume.max_to_node * relay_share
    delivered = incoming * volume.fan_out * (gpus - 1) / gpus
    # On the window route, a rank reads its local peers' rows in place, with no receive buffer.
    from_local_peers = 0.0 if route == WINDOWS else volume.max_to_gpu + relayed
    sent = volume.max_from_gpu_by_node + relayed + delivered
    return BufferRows(sent, from_local_peers + incoming)


def arena_rows(rows: BufferRows, ranks: int, blocks: int, chunks: int) -> float:
    """Estimate the arena of a dispatch in chunks.

    One chunk is packed and another delivered while a third travels, so the arena holds two send
    buffers and two receive buffers.

    Args:
        rows: the busiest rank's rows over all rounds.
        ranks: the group's size.
        blocks: the number of blocks of each source.
        chunks: the number of chunks.

    Returns:
        The arena's size in rows.
    """
    send_share, receive_share = _largest_chunk(ranks, blocks, chunks)
    return rows.sent * min(2 * send_share, 1) + rows.received * min(2 * receive_share, 1)


def min_chunks(rows: BufferRows, ranks: int, blocks: int, budget: float) -> int:
    """Return the fewest chunks whose arena has at most `budget` rows, or else the most possible."""
    if rows.sent + rows.received <= budget:
        return 1
    max_chunks = min(MAX_ROUNDS, ranks * blocks)
    chunks = min(int(2 * (rows.sent + rows.received) / max(budget, 1)) + 1, max_chunks)
    while chunks < max_chunks and arena_rows(rows, ranks, blocks, chunks) > budget:
        chunks = min(chunks + 1 + chunks // 16, max_chunks)
    return chunks


@lru_cache(maxsize=1024)
def _largest_chunk(ranks: int, blocks: int, chunks: int) -> tuple[float, float]:
    """Return the largest chunk as a share of one source's blocks, and of all sources' blocks."""
    # Bypass the cache of `chunk_edges`, which a search over chunk counts would flush.
    sizes = np.diff(chunk_edges.__wrapped__(ranks, blocks, chunks))
    return int(sizes.max()) / blocks, int(sizes.sum(0).max()) / (ranks * blocks)
