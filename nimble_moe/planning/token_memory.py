"""How many chunks a dispatch needs for its buffers to fit, from the sources' summaries alone.

Every rank has all summaries, so all get the same answer without knowing the whole traffic.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nimble_moe.planning.jit import compiled
from nimble_moe.planning.pipeline import MOST_ROUNDS
from nimble_moe.planning.token_split import (
    DESTINATION_RAIL,
    EXPERTS,
    IN_USE,
    LOCAL_PEERS,
    LONGEST,
    ONE_HOP,
    OTHER_GPUS,
    OTHER_NODES,
    OUT_OF_RANGE,
    ROWS,
    SOURCE_RAIL,
    WINDOWS,
    chunk_edges,
)


class TokenVolume(NamedTuple):
    """One dispatch's rows. All but the first three are the most for any GPU or node."""

    copies: int  # that the stock path would send, over all ranks
    out_of_range: int
    pairs: int  # of a source and another GPU, that have any rows
    from_gpu: int  # with a row for each GPU
    to_gpu: int  # an upper bound, like `to_node`
    from_gpu_by_node: int  # with a row for each mate and each other node
    from_node: int
    to_node: int
    most_on_a_line: int  # from one source to one other node
    least_leaving: int  # the fewest rows that any source has for other nodes
    fan_out: float  # the GPUs that want a row that has crossed the network, on average


class BufferRows(NamedTuple):
    """The most rows that any rank is expected to send and to receive, over all rounds."""

    sent: float
    received: float


def volume_of(summary: np.ndarray, node_of: np.ndarray) -> TokenVolume:
    return TokenVolume._make(_volume(summary, node_of))


@compiled
def _volume(summary: np.ndarray, node_of: np.ndarray) -> tuple:
    leaving, most_for_a_node = np.zeros((2, node_of.max() + 1), np.int64)
    copies = bad = pairs = from_gpu = to_gpu = by_node = line = delivered = 0
    least = least_for_a_gpu = 1 << 62
    for source in range(len(summary)):
        rows, longest = summary[source, ROWS], summary[source, LONGEST]
        copies, bad = copies + rows[EXPERTS], bad + rows[OUT_OF_RANGE]
        pairs += summary[source, IN_USE, OTHER_GPUS]
        from_gpu, to_gpu = max(from_gpu, rows[OTHER_GPUS]), to_gpu + longest[OTHER_GPUS]
        by_node, line = (
            max(by_node, rows[LOCAL_PEERS] + rows[OTHER_NODES]),
            max(line, longest[OTHER_NODES]),
        )
        least = min(least, rows[OTHER_NODES])
        least_for_a_gpu = min(least_for_a_gpu, longest[OTHER_GPUS])
        delivered += rows[OTHER_GPUS] - rows[LOCAL_PEERS]
        leaving[node_of[source]] += rows[OTHER_NODES]
        most_for_a_node[node_of[source]] += longest[OTHER_NODES]
    to_gpu -= least_for_a_gpu  # no GPU and no node sends to itself
    to_node, fan_out = (
        most_for_a_node.sum() - most_for_a_node.min(),
        delivered / max(leaving.sum(), 1),
    )
    return (
        copies,
        bad,
        pairs,
        from_gpu,
        to_gpu,
        by_node,
        leaving.max(),
        to_node,
        line,
        least,
        fan_out,
    )


def buffer_rows(
    volume: TokenVolume, route: str, shape: tuple[int, int], widest: float
) -> BufferRows:
    """For a group of `shape` (nodes, GPUs of a node), whose `widest_share` is `widest`."""
    nodes, gpus = shape
    if route == ONE_HOP:
        return BufferRows(volume.from_gpu, volume.to_gpu)
    if route == DESTINATION_RAIL:
        relayed = max(volume.from_gpu, min(volume.to_gpu, volume.from_node * volume.fan_out))
        return BufferRows(volume.from_gpu + relayed, volume.to_gpu + relayed)
    if route == SOURCE_RAIL:
        relayed, through = 0.0, float(min(volume.to_node, (nodes - 1) * volume.most_on_a_line))
    else:
        relayed = max(volume.from_node * widest - volume.least_leaving, 0)
        through = volume.to_node * widest
    delivered = through * volume.fan_out * (gpus - 1) / gpus
    from_local_peers = 0.0 if route == WINDOWS else volume.to_gpu + relayed  # read where they lie
    return BufferRows(volume.from_gpu_by_node + relayed + delivered, from_local_peers + through)


def arena_rows(rows: BufferRows, ranks: int, blocks: int, chunks: int) -> float:
    """One chunk is packed and another delivered while a third travels, so buffers come in pairs."""
    of_one, of_all = _largest_chunk(ranks, blocks, chunks)
    return rows.sent * min(2 * of_one, 1) + rows.received * min(2 * of_all, 1)


def fewest_chunks(rows: BufferRows, ranks: int, blocks: int, room: float) -> int:
    """The fewest whose arena has at most `room` rows, or else the most that there can be."""
    if rows.sent + rows.received <= room:
        return 1
    most = min(MOST_ROUNDS, ranks * blocks)
    chunks = min(int(2 * (rows.sent + rows.received) / max(room, 1)) + 1, most)
    while chunks < most and arena_rows(rows, ranks, blocks, chunks) > room:
        chunks = min(chunks + 1 + chunks // 16, most)
    return chunks


@lru_cache(maxsize=1024)
def _largest_chunk(ranks: int, blocks: int, chunks: int) -> tuple[float, float]:
    """As a share of one source's blocks, and of all sources' blocks."""
    sizes = np.diff(chunk_edges.__wrapped__(ranks, blocks, chunks))
    return int(sizes.max()) / blocks, int(sizes.sum(0).max()) / (ranks * blocks)
