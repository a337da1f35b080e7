"""The counts from which a dispatch is split, and their division into blocks and chunks.

A source has one *list* of rows for each *target*. The targets are the ranks, followed by the nodes
if tokens are sent once per node. The source divides its tokens into a fixed number of *blocks*,
and counts each list's rows in each block. Any range of blocks therefore has a known number of rows
in every list, without anyone knowing the routing of single tokens. A *chunk* is a range of blocks
that goes through the rounds together.

A rank receives only the lists that concern its node. From every source it also receives a
*summary* of 15 numbers: three statistics for each of five sets of the source's lists.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nimble_moe.planning.jit import inlined

# The sets of a summary. The first two are of the source's lists by expert, and of its invalid
# expert ids. The rest are of its lists for all other GPUs, its local peers, and other nodes.
NUM_SETS = 5
EXPERTS, OUT_OF_RANGE, OTHER_GPUS, LOCAL_PEERS, OTHER_NODES = range(NUM_SETS)
# The statistics of a set: its total rows, its longest list's rows, and its lists that have rows.
ROWS, LONGEST, NONEMPTY = range(3)


class BlockCounts(NamedTuple):
    """What one rank knows of the sources' lists after the count gather.

    Attributes:
        ends: flat int32. For each known list, its cumulative rows at the end of each block.
        at: [sources, targets] int32, the offset of each list in `ends`, or -1 if it is unknown.
        summary: [sources, 3 statistics, 5 sets] int32, known for all sources.
        blocks: the number of blocks.
    """

    ends: np.ndarray
    at: np.ndarray
    summary: np.ndarray
    blocks: int

    def totals(self) -> np.ndarray:
        """Return [sources, targets] int64: the rows of each list. All lists must be known."""
        return self.ends[self.at + self.blocks - 1].astype(np.int64)


def block_count(ranks: int) -> int:
    """Return the number of blocks: 8 to 128, fewer in larger groups to keep the gather small."""
    if ranks <= 16:
        return 128
    power_of_two = 1 << ((8192 // ranks).bit_length() - 1)
    return min(max(power_of_two, 8), 64)


def chunk_shares(chunks: int) -> np.ndarray:
    """Return [chunks] float64: each chunk's share of the tokens.

    The first and last chunks are half as large, since nothing overlaps the first one's packing or
    the last one's delivery.
    """
    weights = np.full(chunks, 2.0)
    weights[[0, -1]] = 1
    return weights / weights.sum()


@lru_cache(maxsize=64)
def chunk_edges(ranks: int, blocks: int, chunks: int) -> np.ndarray:
    """Round `chunk_shares` to whole blocks, in integer arithmetic so that all ranks agree.

    With more chunks than blocks, each source rounds at a different point. The sources then take
    turns to send, and no receiver gets a block from all of them at once.

    Args:
        ranks: the group's size.
        blocks: the number of blocks of each source.
        chunks: the number of chunks.

    Returns:
        [ranks, chunks + 1] int64: each source's first block of each chunk, and then `blocks`.
        The array is cached, so do not change it.
    """
    half_chunks = np.clip(2 * np.arange(chunks + 1) - 1, 0, max(2 * chunks - 2, 1))
    total = int(half_chunks[-1])
    # What is added before rounding down, in units of 1 / (2 * ranks) of a block.
    rounding = 2 * np.arange(ranks)[:, None] + 1 if chunks > blocks else np.full((ranks, 1), ranks)
    return (2 * ranks * half_chunks * blocks + rounding * total) // (2 * ranks * total)


@inlined
def rows_before(counts: BlockCounts, source: int, target: int, block: int) -> int:
    """Return a known list's rows in the blocks before `block`. Only compiled code can call it."""
    return counts.ends[counts.at[source, target] + block - 1] if block else 0


@inlined
def rows_in(counts: BlockCounts, source: int, target: int, first: int, end: int) -> int:
    """Return a known list's rows in blocks `first` to `end` - 1. Only compiled code can call it."""
    return rows_before(counts, source, target, end) - rows_before(counts, source, target, first)
