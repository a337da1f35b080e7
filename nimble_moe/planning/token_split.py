"""From one dispatch's counts to *pieces*: which blocks of which list take which path.

A source has a list of rows for each target, which is a GPU or a node, and counts it in blocks. A
piece is a range of blocks of one list, with the ranks that it passes: where it leaves its node, a
rank of a third node that it goes via, and where it enters the target's node. One that is not needed
repeats the rank before it. A piece of chunk c takes its first hop in round c, and one hop in each
round after that. A piece for a node ends with its gateway delivering the rows to their GPUs.

Pieces come in one order on every rank. A rank works out only those that start or end on its own
node, from counts that both ends have, so neither sizes nor tables have to travel ahead of the rows.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nimble_moe.planning.jit import compiled, inlined, inner
from nimble_moe.planning.rails import Rails
from nimble_moe.planning.routes import Routes, stops
from nimble_moe.planning.schedule import EVERYONE

ROUTES = ("one hop", "source rail", "destination rail", "rails", "planner", "windows")
ONE_HOP, SOURCE_RAIL, DESTINATION_RAIL, RAILS, PLANNER, WINDOWS = ROUTES
_ONE_HOP, _SOURCE_RAIL, _DESTINATION_RAIL, _RAILS, _PLANNER, _WINDOWS = range(len(ROUTES))
CHUNK, SOURCE, TARGET, FIRST_BLOCK, END_BLOCK, LEAVE, VIA, ENTER = range(8)  # a piece's columns

# The sets of a source's lists that its summary describes, and what it says of each set.
EXPERTS, OUT_OF_RANGE, OTHER_GPUS, LOCAL_PEERS, OTHER_NODES = range(5)
ROWS, LONGEST, IN_USE = range(3)


class BlockCounts(NamedTuple):
    """What one rank knows of the sources' lists."""

    ends: np.ndarray  # flat int32: for each known list, its rows up to the end of each block
    at: np.ndarray  # [sources, targets] int32: where a list starts in `ends`, or -1 if unknown
    summary: np.ndarray  # [sources, 3, 5] int32, of all sources
    blocks: int

    def totals(self) -> np.ndarray:
        """[sources, targets] int64: the rows of each list, if all are known."""
        return self.ends[self.at + self.blocks - 1].astype(np.int64)


def block_count(ranks: int) -> int:
    """Into how many blocks each source cuts its tokens. Finer cuts need more counts."""
    return 128 if ranks <= 16 else min(max(1 << (8192 // ranks).bit_length() - 1, 8), 64)


def chunk_shares(chunks: int) -> np.ndarray:
    """The first and the last chunk are half as large, since nothing overlaps their outer ends."""
    weights = np.full(chunks, 2.0)
    weights[[0, -1]] = 1
    return weights / weights.sum()


@lru_cache(maxsize=64)
def chunk_edges(ranks: int, blocks: int, chunks: int) -> np.ndarray:
    """[ranks, chunks + 1]: each source's first block of each chunk.

    Where chunks are thinner than blocks, the sources take turns, so that no receiver is flooded.
    """
    halves = np.clip(2 * np.arange(chunks + 1) - 1, 0, max(2 * chunks - 2, 1))
    turn = 2 * np.arange(ranks)[:, None] + 1 if chunks > blocks else np.full((ranks, 1), ranks)
    whole = int(halves[-1])
    return (2 * ranks * halves * blocks + turn * whole) // (2 * ranks * whole)


@inlined
def rows_before(counts: BlockCounts, source: int, target: int, block: int) -> int:
    return counts.ends[counts.at[source, target] + block - 1] if block else 0


@inlined
def rows_in(counts: BlockCounts, source: int, target: int, first: int, end: int) -> int:
    return rows_before(counts, source, target, end) - rows_before(counts, source, target, first)


@inlined
def _add(
    pieces: np.ndarray, n: int, flow: tuple[int, int, int], blocks: tuple[int, int], path: tuple
) -> int:
    """Append a piece of `flow`, which is (chunk, source, target), if there is room."""
    if n < len(pieces):
        pieces[n, CHUNK], pieces[n, SOURCE], pieces[n, TARGET] = flow
        pieces[n, FIRST_BLOCK], pieces[n, END_BLOCK] = blocks
        pieces[n, LEAVE], pieces[n, VIA], pieces[n, ENTER] = path
    return n + 1


@inlined
def _add_whole(
    pieces: np.ndarray,
    n: int,
    counts: BlockCounts,
    edges: np.ndarray,
    source: int,
    target: int,
    path: tuple,
) -> int:
    """Append a whole list on one path."""
    for chunk in range(edges.shape[1] - 1):
        first, end = edges[source, chunk], edges[source, chunk + 1]
        if rows_in(counts, source, target, first, end):
            n = _add(pieces, n, (chunk, source, target), (first, end), path)
    return n


@inlined
def _take(
    counts: BlockCounts, source: int, target: int, first: int, end: int, owed: np.ndarray, lane: int
) -> int:
    """Give a lane blocks from `first` on, while it is owed half of the next. Returns the end."""
    while first < end:
        rows = rows_in(counts, source, target, first, first + 1)
        if rows and 2 * owed[lane] < rows:
            break
        owed[lane] -= rows
        first += 1
    return first


@inner
def _deal(
    counts: BlockCounts,
    source: int,
    target: int,
    blocks: tuple[int, int],
    shares: np.ndarray,
    owed: np.ndarray,
) -> tuple[int, int]:
    """The lane that is owed the most takes at least one block. Returns it, and its blocks' end."""
    (first, end), lane = blocks, -1
    for other in range(len(shares)):
        if shares[other] > 0 and (lane < 0 or owed[other] > owed[lane]):
            lane = other
    owed[lane] -= rows_in(counts, source, target, first, first + 1)
    return lane, _take(counts, source, target, first + 1, end, owed, lane)


@inlined
def _lane_path(rails: Rails, source: int, away: int, lane: int) -> tuple[int, int, int]:
    leave, enter = rails.lanes[rails.node_of[source], away, lane]
    start = source if rails.nic_of[leave] == rails.nic_of[source] else leave
    return start, start, enter


@inner
def _is_even(
    rails: Rails, counts: BlockCounts, home: int, away: int, shares: np.ndarray, slack: float
) -> bool:
    """Whether a node's rows for another may all stay on their sources' rails.

    No source may be over its share of all that the node sends. Its share of this one line may be
    off by sampling noise as well, which evens out over the lines.
    """
    target, line, sent = rails.target_of[away], 0, 0
    for source in rails.members[home]:
        if source >= 0:
            line += rows_before(counts, source, target, counts.blocks)
            sent += counts.summary[source, ROWS, OTHER_NODES]
    for source in rails.members[home]:
        if source >= 0:
            share = shares[rails.own_lane[source, away]] * (1 + slack)
            rows = rows_before(counts, source, target, counts.blocks)
            if rows > share * line + 3 * math.sqrt(share * line):
                return False
            if counts.summary[source, ROWS, OTHER_NODES] > share * sent:
                return False
    return True


@inner
def _spread_line(
    pieces: np.ndarray,
    n: int,
    rails: Rails,
    counts: BlockCounts,
    edges: np.ndarray,
    nodes: tuple[int, int],
    shares: np.ndarray,
    room: tuple[np.ndarray, np.ndarray],
) -> int:
    """The closed form: cut one node's rows for another in proportion to the lanes' shares.

    Each source keeps what its own lane can take, and the rest fills the other lanes. What whole
    blocks give or deny a lane is made up in the next chunk.
    """
    (home, away), (owed, kept) = nodes, room
    target, sources = rails.target_of[away], rails.members[home]
    for lane in range(len(shares)):
        owed[lane] = 0
    for chunk in range(edges.shape[1] - 1):
        rows = 0
        for source in sources:
            if source >= 0:
                rows += rows_in(
                    counts, source, target, edges[source, chunk], edges[source, chunk + 1]
                )
        for lane in range(len(shares)):
            owed[lane] += rows * shares[lane]
        for place, source in enumerate(sources):
            if source >= 0:
                first, end = edges[source, chunk], edges[source, chunk + 1]
                lane = rails.own_lane[source, away]
                kept[place] = _take(counts, source, target, first, end, owed, lane)
                if rows_in(counts, source, target, first, kept[place]):
                    path = _lane_path(rails, source, away, lane)
                    n = _add(pieces, n, (chunk, source, target), (first, kept[place]), path)
        for place, source in enumerate(sources):
            while source >= 0 and kept[place] < edges[source, chunk + 1]:
                first, end = kept[place], edges[source, chunk + 1]
                lane, kept[place] = _deal(counts, source, target, (first, end), shares, owed)
                path = _lane_path(rails, source, away, lane)
                n = _add(pieces, n, (chunk, source, target), (first, kept[place]), path)
    return n


@inner
def _add_gpu_lists(
    pieces: np.ndarray,
    n: int,
    rails: Rails,
    counts: BlockCounts,
    edges: np.ndarray,
    nodes: tuple[int, int],
    by_far_rail: bool,
    rank: int,
) -> int:
    """One node's lists for another's GPUs: straight there, or by the receiver's rail."""
    home, away = nodes
    for target in rails.members[away]:
        relay = -1
        for lane in range(rails.lanes.shape[2] if by_far_rail and target >= 0 else 0):
            if relay < 0 and rails.lanes[home, away, lane, 1] == target:
                relay = rails.lanes[home, away, lane, 0]
        for source in rails.members[home]:
            if target < 0 or source < 0 or source == target:
                continue
            leave = source if relay < 0 or rails.nic_of[relay] == rails.nic_of[source] else relay
            if rank in (EVERYONE, source, leave, target):
                n = _add_whole(pieces, n, counts, edges, source, target, (leave, leave, leave))
    return n


@inner
def _split(
    pieces: np.ndarray,
    rails: Rails,
    counts: BlockCounts,
    edges: np.ndarray,
    route: int,
    shares: np.ndarray,
    slack: float,
    rank: int,
    room: tuple[np.ndarray, np.ndarray],
) -> int:
    n, nodes, spreads = 0, len(rails.members), route in (_RAILS, _WINDOWS)
    passing = EVERYONE if route == _WINDOWS else rank  # a rank lays out its mates' windows too
    for home in range(nodes):
        ours = rank == EVERYONE or rails.node_of[rank] == home
        for away in range(nodes) if ours else range(rails.node_of[rank], rails.node_of[rank] + 1):
            pair, of_line = (home, away), shares[home, away]
            if home == away or route in (_ONE_HOP, _DESTINATION_RAIL):
                by_far_rail = home != away and route == _DESTINATION_RAIL
                n = _add_gpu_lists(pieces, n, rails, counts, edges, pair, by_far_rail, passing)
            elif spreads and not _is_even(rails, counts, home, away, of_line, slack):
                n = _spread_line(pieces, n, rails, counts, edges, pair, of_line, room)
            else:
                for source in rails.members[home]:
                    if source >= 0 and (passing in (EVERYONE, source) or not ours):
                        path = _lane_path(rails, source, away, rails.own_lane[source, away])
                        target = rails.target_of[away]
                        n = _add_whole(pieces, n, counts, edges, source, target, path)
    return n


@compiled
def split(
    rails: Rails,
    counts: BlockCounts,
    edges: np.ndarray,
    route: int,
    shares: np.ndarray,
    slack: float,
    rank: int,
) -> np.ndarray:
    """The pieces of any route but the planner's.

    Args:
        rails: the group's nodes and lanes.
        counts: those that concern `rank`'s node.
        edges: from `chunk_edges`.
        route: an index into ROUTES.
        shares: from `lane_shares`.
        slack: how far over its share a source may be before its rows are spread.
        rank: whose pieces are wanted, or EVERYONE. A few that do not pass it may be among them.
            On the window route, they are all that pass its node.

    Returns:
        [pieces, 8] int64.
    """
    room = np.empty(shares.shape[2]), np.empty(rails.members.shape[1], np.int64)
    length = 4 * len(edges) * edges.shape[1]
    while True:
        pieces = np.empty((length, 8), np.int64)
        length = _split(pieces, rails, counts, edges, route, shares, slack, rank, room)
        if length <= len(pieces):
            return pieces[:length]


@inner
def _split_by_plan(
    pieces: np.ndarray,
    routes: Routes,
    shares: np.ndarray,
    counts: BlockCounts,
    edges: np.ndarray,
    owed: np.ndarray,
) -> int:
    n, size = 0, len(edges)
    for source in range(size):
        for target in range(routes.bundle_of.shape[1]):
            bundle = routes.bundle_of[source, target]
            for way in range(len(owed)):
                owed[way] = 0
            for chunk in range(edges.shape[1] - 1 if bundle >= 0 else 0):
                first, end = edges[source, chunk], edges[source, chunk + 1]
                for way in range(len(owed)):
                    owed[way] += rows_in(counts, source, target, first, end) * shares[bundle, way]
                while rows_in(counts, source, target, first, end):
                    way, stop = _deal(counts, source, target, (first, end), shares[bundle], owed)
                    path = stops(routes, bundle, way, target if target < size else -1)
                    if rows_in(counts, source, target, first, stop):
                        n = _add(pieces, n, (chunk, source, target), (first, stop), path)
                    first = stop
    return n


@compiled
def split_by_plan(
    routes: Routes, shares: np.ndarray, counts: BlockCounts, edges: np.ndarray
) -> np.ndarray:
    """All ranks' pieces [pieces, 8], with each list dealt to its ways as a Plan's shares say."""
    length, owed = 32 * len(edges) * edges.shape[1], np.empty(shares.shape[1])
    while True:
        pieces = np.empty((length, 8), np.int64)
        length = _split_by_plan(pieces, routes, shares, counts, edges, owed)
        if length <= len(pieces):
            return pieces[:length]
