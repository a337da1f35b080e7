"""Splits one dispatch into *pieces*: which blocks of which list take which path.

token_blocks.py explains lists, blocks and chunks. A piece is a range of blocks of one list, within
one chunk, together with its path's egress, transit and ingress ranks (see paths.py). A piece of
chunk c takes its first hop in round c, and one hop in each round after that. If its target is a
node, the ingress rank is the gateway, which finally delivers the rows to their GPUs.

Pieces come in the same order on every rank. A rank works out only those that start or end on its
node, from counts that both ends have, so no sizes or tables have to travel ahead of the rows.

The closed form
---------------
For each two nodes and each chunk, every rail pair is due its share of the rows. What it has yet to
be given is its *deficit*. Each source first fills its own rail pair, which needs no relay. The
remaining blocks go to the pair with the largest deficit. A pair takes a block if its deficit is at
least half of the block's rows, and the rounding error carries over to the next chunk.

For example, ranks 0 and 1 send one chunk of 8 blocks to the node of ranks 2 and 3. The rail pairs
0→2 and 1→3 are equally fast. Rank 0 has 100 rows in each block and rank 1 has 25, so each pair is
due 500 of the 1,000 rows.

    piece   source   blocks   rows   path        deficits afterwards
                                                 0→2    1→3
    first   0        0 to 4   500    0 → 2       0      500
    second  1        0 to 7   200    1 → 3       0      300
    third   0        5 to 7   300    0 → 1 → 3   0      0

Both NICs carry 500 rows, where the source's rail would put 800 on one of them.

A user's first dispatch waits for this file to compile. So it keeps to plain loops, and writes
`int64(0)` where a plain constant would make numba compile the called function a second time.
"""

# numba compiles a helper function for each `x in (a, b)`, but not for a chain of comparisons.
# ruff: noqa: SIM109

import math

import numpy as np
from numba import int64

from nimble_moe.planning.bundles import BundleTable, get_waypoints
from nimble_moe.planning.jit import compiled, inlined, inner
from nimble_moe.planning.rails import FAR_END, NEAR_END, Rails
from nimble_moe.planning.route_names import DESTINATION_RAIL, ONE_HOP, RAILS, ROUTES, WINDOWS
from nimble_moe.planning.schedule import ALL_RANKS
from nimble_moe.planning.token_blocks import OTHER_NODES, ROWS, BlockCounts, rows_before, rows_in

# The columns of a piece. Its blocks are FIRST_BLOCK to END_BLOCK - 1.
_NUM_COLUMNS = 8
CHUNK, SOURCE, TARGET, FIRST_BLOCK, END_BLOCK, EGRESS, TRANSIT, INGRESS = range(_NUM_COLUMNS)

_ONE_HOP, _DESTINATION_RAIL, _RAILS, _WINDOWS = map(
    ROUTES.index, (ONE_HOP, DESTINATION_RAIL, RAILS, WINDOWS)
)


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
    """List a dispatch's pieces, on any route but the planner's.

    Args:
        rails: the group's nodes and rail pairs.
        counts: must include the lists that concern `rank`'s node.
        edges: [ranks, chunks + 1] int64, from `chunk_edges`.
        route: an index into ROUTES.
        shares: [from node, to node, rail pairs] float64, from `rail_pair_shares`.
        slack: the fraction by which a source may exceed its share before its rows are spread.
        rank: the rank whose pieces are wanted, or ALL_RANKS. The result may include a few that do
            not pass the rank. On the window route, it has all that pass the rank's node.

    Returns:
        [pieces, 8] int64, with the columns CHUNK to INGRESS.
    """
    scratch = np.empty(shares.shape[2]), np.empty(rails.members.shape[1], np.int64)
    count = 4 * len(edges) * edges.shape[1]  # a guess. If it is too low, a second try is exact.
    while True:
        pieces = np.empty((count, _NUM_COLUMNS), np.int64)
        count = _write_pieces(pieces, rails, counts, edges, route, shares, slack, rank, scratch)
        if count <= len(pieces):
            return pieces[:count]


@compiled
def split_by_plan(
    table: BundleTable, shares: np.ndarray, counts: BlockCounts, edges: np.ndarray
) -> np.ndarray:
    """List all ranks' pieces on the planner's route.

    Args:
        table: a Plan's `routes`.
        shares: [bundles, paths] float64, the Plan's shares.
        counts: must include all lists.
        edges: [ranks, chunks + 1] int64, from `chunk_edges`.

    Returns:
        [pieces, 8] int64, as `split` does.
    """
    deficit = np.empty(shares.shape[1])
    count = 32 * len(edges) * edges.shape[1]
    while True:
        pieces = np.empty((count, _NUM_COLUMNS), np.int64)
        count = _write_planned_pieces(pieces, table, shares, counts, edges, deficit)
        if count <= len(pieces):
            return pieces[:count]


# The functions below that take `pieces` and `count` append after the first `count` pieces, and
# return the new count. Pieces that do not fit are counted but not written.


@inner
def _write_pieces(
    pieces: np.ndarray,
    rails: Rails,
    counts: BlockCounts,
    edges: np.ndarray,
    route: int,
    shares: np.ndarray,
    slack: float,
    rank: int,
    scratch: tuple[np.ndarray, np.ndarray],
) -> int:
    """Apply the route to each two nodes that concern `rank`. Return the number of pieces."""
    num_nodes = len(rails.members)
    may_spread = route == _RAILS or route == _WINDOWS
    by_gpu = route == _ONE_HOP or route == _DESTINATION_RAIL
    # On the window route, a rank lays out its local peers' windows too, and needs their pieces.
    wanted = ALL_RANKS if route == _WINDOWS else rank
    count = int64(0)
    for src_node in range(num_nodes):
        is_sending = rank == ALL_RANKS or rails.node_of[rank] == src_node
        wants_all_sources = wanted == ALL_RANKS or not is_sending
        first = 0 if is_sending else rails.node_of[rank]
        for dst_node in range(first, num_nodes if is_sending else first + 1):
            nodes, pair_shares = (src_node, dst_node), shares[src_node, dst_node]
            if src_node == dst_node or by_gpu:
                relayed = src_node != dst_node and route == _DESTINATION_RAIL
                count = _add_gpu_lists(pieces, count, rails, counts, edges, nodes, relayed, wanted)
            elif may_spread and not _is_balanced(rails, counts, nodes, pair_shares, slack):
                count = _spread(pieces, count, rails, counts, edges, nodes, pair_shares, scratch)
            else:  # each source's list stays on the source's rail
                target = rails.target_of[dst_node]
                for source in rails.members[src_node]:
                    if source >= 0 and (wants_all_sources or source == wanted):
                        pair = rails.own_pair[source, dst_node]
                        path = _rail_pair_path(rails, source, dst_node, pair)
                        count = _add_whole_list(pieces, count, counts, edges, source, target, path)
    return count


@inner
def _add_gpu_lists(
    pieces: np.ndarray,
    count: int,
    rails: Rails,
    counts: BlockCounts,
    edges: np.ndarray,
    nodes: tuple[int, int],
    by_destination_rail: bool,
    rank: int,
) -> int:
    """Append one node's lists for a node's GPUs: direct, or relayed to the receiver's rail."""
    src_node, dst_node = nodes
    for target in rails.members[dst_node]:
        if target < 0:
            continue
        relay = -1
        if by_destination_rail:
            for pair in range(rails.pairs.shape[2]):
                if relay < 0 and rails.pairs[src_node, dst_node, pair, FAR_END] == target:
                    relay = rails.pairs[src_node, dst_node, pair, NEAR_END]
        for source in rails.members[src_node]:
            if source < 0 or source == target:
                continue
            egress = source if relay < 0 or rails.nic_of[relay] == rails.nic_of[source] else relay
            if rank == ALL_RANKS or rank == source or rank == egress or rank == target:
                path = egress, egress, egress
                count = _add_whole_list(pieces, count, counts, edges, source, target, path)
    return count


@inner
def _is_balanced(
    rails: Rails, counts: BlockCounts, nodes: tuple[int, int], shares: np.ndarray, slack: float
) -> bool:
    """Return whether one node's rows for another may all stay on their sources' rails.

    No source may exceed its rail pair's share of all that its node sends. The same holds for the
    rows between these two nodes, but with three standard deviations allowed for sampling noise,
    which evens out over the destinations.
    """
    src_node, dst_node = nodes
    target = rails.target_of[dst_node]
    to_this_node = to_all_nodes = 0
    for source in rails.members[src_node]:
        if source >= 0:
            to_this_node += rows_before(counts, source, target, counts.blocks)
            to_all_nodes += counts.summary[source, ROWS, OTHER_NODES]
    for source in rails.members[src_node]:
        if source >= 0:
            share = shares[rails.own_pair[source, dst_node]] * (1 + slack)
            due = share * to_this_node
            if rows_before(counts, source, target, counts.blocks) > due + 3 * math.sqrt(due):
                return False
            if counts.summary[source, ROWS, OTHER_NODES] > share * to_all_nodes:
                return False
    return True


@inner
def _spread(
    pieces: np.ndarray,
    count: int,
    rails: Rails,
    counts: BlockCounts,
    edges: np.ndarray,
    nodes: tuple[int, int],
    shares: np.ndarray,
    scratch: tuple[np.ndarray, np.ndarray],
) -> int:
    """Append one node's rows for another by the closed form, as in the module's example."""
    src_node, dst_node = nodes
    deficit, next_block = scratch  # for each rail pair, and for each source of the node
    target, sources = rails.target_of[dst_node], rails.members[src_node]
    for pair in range(len(shares)):
        deficit[pair] = 0.0
    for chunk in range(edges.shape[1] - 1):
        # Each rail pair is due its share of the chunk.
        rows = 0
        for source in sources:
            if source >= 0:
                first, end = edges[source, chunk], edges[source, chunk + 1]
                rows += rows_in(counts, source, target, first, end)
        for pair in range(len(shares)):
            deficit[pair] += rows * shares[pair]

        # Each source fills its own rail pair.
        for i in range(len(sources)):
            source = sources[i]
            if source >= 0:
                first, end = edges[source, chunk], edges[source, chunk + 1]
                pair = rails.own_pair[source, dst_node]
                stop = _take_blocks(counts, source, target, first, end, deficit, pair)
                next_block[i] = stop
                if rows_in(counts, source, target, first, stop):
                    path = _rail_pair_path(rails, source, dst_node, pair)
                    count = _add_piece(pieces, count, (chunk, source, target, first, stop), path)

        # The remaining blocks fill the other pairs.
        for i in range(len(sources)):
            source = sources[i]
            if source >= 0:
                first, end = next_block[i], edges[source, chunk + 1]
                while first < end:
                    pair, stop = _assign_blocks(counts, source, target, first, end, shares, deficit)
                    path = _rail_pair_path(rails, source, dst_node, pair)
                    count = _add_piece(pieces, count, (chunk, source, target, first, stop), path)
                    first = stop
    return count


@inner
def _write_planned_pieces(
    pieces: np.ndarray,
    table: BundleTable,
    shares: np.ndarray,
    counts: BlockCounts,
    edges: np.ndarray,
    deficit: np.ndarray,
) -> int:
    """Divide each list among its bundle's paths, by their deficits. Return the number of pieces."""
    size = len(edges)
    count = int64(0)
    for source in range(size):
        for target in range(table.bundle_of.shape[1]):
            bundle = int64(table.bundle_of[source, target])
            if bundle < 0:
                continue
            due = shares[bundle]
            for path in range(len(deficit)):
                deficit[path] = 0.0
            for chunk in range(edges.shape[1] - 1):
                first, end = edges[source, chunk], edges[source, chunk + 1]
                rows = rows_in(counts, source, target, first, end)
                for path in range(len(deficit)):
                    deficit[path] += rows * due[path]
                while rows_in(counts, source, target, first, end):
                    path, stop = _assign_blocks(counts, source, target, first, end, due, deficit)
                    if rows_in(counts, source, target, first, stop):
                        blocks = chunk, source, target, first, stop
                        ranks = get_waypoints(table, bundle, path, target if target < size else -1)
                        count = _add_piece(pieces, count, blocks, ranks)
                    first = stop
    return count


@inner
def _assign_blocks(
    counts: BlockCounts,
    source: int,
    target: int,
    first: int,
    end: int,
    shares: np.ndarray,
    deficit: np.ndarray,
) -> tuple[int, int]:
    """Give the path with the largest deficit at least one block, starting with `first`.

    Returns that path, and the index after the last block that it took.
    """
    best = int64(-1)
    for path in range(len(shares)):
        if shares[path] > 0 and (best < 0 or deficit[path] > deficit[best]):
            best = path
    deficit[best] -= rows_in(counts, source, target, first, first + 1)
    return best, _take_blocks(counts, source, target, first + 1, end, deficit, best)


@inlined
def _take_blocks(
    counts: BlockCounts,
    source: int,
    target: int,
    first: int,
    end: int,
    deficit: np.ndarray,
    path: int,
) -> int:
    """Give a path blocks from `first` on, while its deficit is at least half of the next block.

    Returns the index after the last block that it took.
    """
    while first < end:
        rows = rows_in(counts, source, target, first, first + 1)
        if rows and 2 * deficit[path] < rows:
            break
        deficit[path] -= rows
        first += 1
    return first


@inlined
def _rail_pair_path(rails: Rails, source: int, dst_node: int, pair: int) -> tuple[int, int, int]:
    """Return a rail pair's waypoints. A source that shares the near end's NIC needs no relay."""
    src_node = rails.node_of[source]
    near = rails.pairs[src_node, dst_node, pair, NEAR_END]
    egress = source if rails.nic_of[near] == rails.nic_of[source] else near
    return egress, egress, rails.pairs[src_node, dst_node, pair, FAR_END]


@inlined
def _add_whole_list(
    pieces: np.ndarray,
    count: int,
    counts: BlockCounts,
    edges: np.ndarray,
    source: int,
    target: int,
    waypoints: tuple[int, int, int],
) -> int:
    """Append a list that takes a single path, as one piece for each chunk that has rows."""
    for chunk in range(edges.shape[1] - 1):
        first, end = edges[source, chunk], edges[source, chunk + 1]
        if rows_in(counts, source, target, first, end):
            count = _add_piece(pieces, count, (chunk, source, target, first, end), waypoints)
    return count


@inlined
def _add_piece(
    pieces: np.ndarray,
    count: int,
    blocks: tuple[int, int, int, int, int],
    waypoints: tuple[int, int, int],
) -> int:
    """Append one piece. `blocks` are its columns CHUNK to END_BLOCK."""
    if count < len(pieces):
        piece = pieces[count]
        piece[CHUNK], piece[SOURCE], piece[TARGET], piece[FIRST_BLOCK], piece[END_BLOCK] = blocks
        piece[EGRESS], piece[TRANSIT], piece[INGRESS] = waypoints
    return count + 1
