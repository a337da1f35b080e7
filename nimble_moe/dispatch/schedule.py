"""From the split's pieces to this rank's messages, buffers and kernel launches.

Each round is one exchange, and has two launches. The one *before* it forwards what the last round
brought. The one *beside* it runs while it is in flight: it delivers the last round's rows to the
experts, and packs the next chunk. So the arena has two send buffers and two receive buffers, which
the rounds take in turns. A rank on which those would not fit does all of its work before each
round, in one buffer of each kind. Its peers need not know.

Messages lie in a buffer in the order of their peers, and pieces within one in the split's order.
"""

from typing import NamedTuple

import numpy as np

from nimble_kernels.link_rows import FAN_OUT, LAND, RELAY, SEGMENT_HEAD, TOKENS
from nimble_kernels.row_map import Step
from nimble_moe.planning.jit import compiled, inlined, inner
from nimble_moe.planning.rails import Rails
from nimble_moe.planning.token_split import (
    CHUNK,
    END_BLOCK,
    ENTER,
    FIRST_BLOCK,
    LEAVE,
    SOURCE,
    TARGET,
    VIA,
    BlockCounts,
    rows_before,
    rows_in,
)

SEND, RECEIVE = range(2)
_PACK, _FORWARD, _DELIVER = range(3)  # the work that belongs to a round
_SEGMENTS, _ITEMS = range(2)


class Messages(NamedTuple):
    """What one side of a round has for each peer, in one stretch of the arena."""

    start: int
    end: int
    splits: list[int]


class TokenSchedule(NamedTuple):
    sends: list[Messages]  # for each round
    receives: list[Messages]
    steps: list[Step]  # before round 0, beside it, before round 1, and so on to after the last
    arena_rows: int
    items: int
    totals: np.ndarray  # [2, ranks]: the rows that this rank sends to each peer, and receives
    relayed_rows: tuple[int, int]  # what it sends for others, in a dispatch and in a combine
    spread: bool  # some rows that concern its node leave their source's rail or direct path


class RankShare(NamedTuple):
    """One rank's part in a split."""

    rank: int
    tokens: int
    edges: np.ndarray  # [chunks + 1]: its first block of each chunk
    rounds: int
    room: int  # the arena rows that it should keep within


def build_schedule(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, first_rows: np.ndarray, share: RankShare
) -> tuple[TokenSchedule, np.ndarray]:
    """This rank's schedule, and the table for `Links`, which begins with `first_rows`."""
    table, *rest = _build(pieces, counts, rails, first_rows, share)
    return as_schedule(*rest), table


def as_schedule(
    splits: np.ndarray, bounds: np.ndarray, steps: np.ndarray, totals: np.ndarray, numbers: tuple
) -> TokenSchedule:
    """The arrays of compiled code, as the lists that the executor reads quickest."""
    sends, receives = (
        [Messages(start, end, each) for (start, end), each in zip(*side, strict=True)]
        for side in zip(bounds.tolist(), splits.tolist(), strict=True)
    )
    arena_rows, items, out, back, spread = numbers
    launches = list(map(Step._make, steps.tolist()))
    return TokenSchedule(sends, receives, launches, arena_rows, items, totals, (out, back), spread)


@compiled
def _build(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, first_rows: np.ndarray, share: RankShare
) -> tuple:
    """One walk over the pieces finds all sizes, and a second one hands out the places."""
    size = len(rails.node_of)
    rows, work = (
        np.zeros((2, share.rounds, size), np.int64),
        np.zeros((share.rounds, 3, 2), np.int64),
    )
    nothing = np.empty((0, 0), np.int32)
    out, back, spread = _walk(pieces, counts, rails, share, (rows, work, nothing, nothing))
    splits, bounds = rows.copy(), np.empty((2, share.rounds, 2), np.int64)
    totals = np.zeros((2, size), np.int64)
    arena_rows, overlap = place_messages(rows, bounds, totals, 0, share.room)
    steps = np.zeros((2 * share.rounds + 1, 4), np.int64)
    segment_count, items = _place_work(work, steps, overlap)
    table, block_rows, segments = make_table(first_rows, counts, rails, segment_count)
    _walk(pieces, counts, rails, share, (rows, work, block_rows, segments))
    return table, splits, bounds, steps, totals, (arena_rows, items, out, back, spread)


@compiled
def make_table(
    first_rows: np.ndarray, counts: BlockCounts, rails: Rails, segment_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`Links.table`, and views of the two parts that are still to fill."""
    targets, width = counts.at.shape[1], SEGMENT_HEAD + rails.members.shape[1]
    first, second = len(first_rows), len(first_rows) + targets * counts.blocks
    table = np.empty(second + segment_count * width, np.int32)  # what is not set is not used
    for i in range(first):
        table[i] = first_rows[i]
    block_rows = table[first:second].reshape(targets, counts.blocks)
    return table, block_rows, table[second:].reshape(segment_count, width)


@compiled
def place_messages(
    rows: np.ndarray, bounds: np.ndarray, totals: np.ndarray, start: int, room: int
) -> tuple[int, bool]:
    """Turn each message's rows into its address. Returns where they end, and if work overlaps."""
    _, rounds, size = rows.shape
    longest = np.zeros((2, 2), np.int64)  # for each side, of the even and of the odd rounds
    for side in range(2):
        for t in range(rounds):
            length = 0
            for peer in range(size):
                length += rows[side, t, peer]
                totals[side, peer] += rows[side, t, peer]
            longest[side, t % 2] = max(longest[side, t % 2], length)
    overlap = longest[0, 0] + longest[0, 1] + longest[1, 0] + longest[1, 1] <= room
    for side in range(2):
        even, odd = longest[side, 0], longest[side, 1]
        for t in range(rounds):
            at = bounds[side, t, 0] = start + (even if overlap and t % 2 else 0)
            for peer in range(size):
                rows[side, t, peer], at = at, at + rows[side, t, peer]
            bounds[side, t, 1] = at
        start += even + odd if overlap else max(even, odd)
    return start, overlap


@inner
def _place_work(work: np.ndarray, steps: np.ndarray, overlap: bool) -> tuple[int, int]:
    """Turn the segments and items of each round's work into their first numbers, step by step."""
    segment = item = 0
    for step in range(len(steps)):
        steps[step, 0], steps[step, 2] = item, segment
        for t in range(max(step // 2 - 1, 0), min(step // 2 + 2, len(work))):
            for kind in range(3):
                if kind == _PACK:
                    due = 2 * t - (overlap and t > 0)
                else:
                    due = 2 * t + 2 + (overlap and kind == _DELIVER and t + 1 < len(work))
                if due == step:
                    work[t, kind, _SEGMENTS], segment = segment, segment + work[t, kind, _SEGMENTS]
                    work[t, kind, _ITEMS], item = item, item + work[t, kind, _ITEMS]
        steps[step, 1], steps[step, 3] = item - steps[step, 0], segment
    return segment, item


@inlined
def chunk_tokens(share: RankShare, chunk: int, blocks: int) -> tuple[int, int]:
    """The first of this rank's tokens in a chunk, and their end."""
    first, end = share.edges[chunk], share.edges[chunk + 1]
    return first * share.tokens // blocks, end * share.tokens // blocks


@inlined
def reserve(rows: np.ndarray, i: int, j: int, k: int, count: int) -> int:
    """Add `count` to one entry, and return what it was."""
    rows[i, j, k] += count
    return rows[i, j, k] - count


@inlined
def place_blocks(
    block_rows: np.ndarray, piece: np.ndarray, counts: BlockCounts, address: int
) -> None:
    """Note the arena row of each block of one of our own pieces, which begins at `address`."""
    source, target, first = piece[SOURCE], piece[TARGET], piece[FIRST_BLOCK]
    for block in range(first, piece[END_BLOCK]):
        block_rows[target, block] = address + rows_in(counts, source, target, first, block)


@inlined
def _add_segment(state: tuple, t: int, count: int, address: int, source: int, kind: int) -> int:
    _, work, _, segments = state
    task = _PACK if kind == TOKENS else _DELIVER if kind == LAND else _FORWARD
    segment = work[t, task, _SEGMENTS]
    if len(segments):
        segments[segment, 0], segments[segment, 1] = work[t, task, _ITEMS], address
        segments[segment, 2], segments[segment, 3] = source, kind
    work[t, task, _SEGMENTS] += 1
    work[t, task, _ITEMS] += count
    return segment


@inner
def _walk(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, share: RankShare, state: tuple
) -> tuple[int, int, bool]:
    """Returns the rows that are relayed there and back, and whether any piece is spread."""
    for chunk in range(len(share.edges) - 1):
        first, end = chunk_tokens(share, chunk, counts.blocks)
        _add_segment(state, chunk, end - first, first, share.rank, TOKENS)
    out = back = 0
    spread = False
    for n in range(len(pieces)):
        spread |= pieces[n, LEAVE] != pieces[n, SOURCE] or pieces[n, VIA] != pieces[n, LEAVE]
        sent, received = _follow(pieces[n], counts, rails, share.rank, state)
        out, back = out + sent, back + received
    return out, back, spread


@inlined
def _follow(
    piece: np.ndarray, counts: BlockCounts, rails: Rails, rank: int, state: tuple
) -> tuple[int, int]:
    """Enter a piece's hops from and to `rank`. Returns the rows that it relays, there and back."""
    rows, _, block_rows, segments = state
    source, target, first, end = piece[SOURCE], piece[TARGET], piece[FIRST_BLOCK], piece[END_BLOCK]
    size, holder, t, segment, out, back = len(rails.node_of), source, piece[CHUNK], 0, 0, 0
    count = rows_in(counts, source, target, first, end)
    for column in range(LEAVE, ENTER + 1 + (target < size)):
        stop = piece[column] if column <= ENTER else target
        if stop == holder:
            continue
        if holder == rank:
            address, out = reserve(rows, SEND, t, stop, count), count * (source != rank)
            if len(segments) and source != rank:
                segments[segment, SEGMENT_HEAD] = address
            elif len(segments):
                place_blocks(block_rows, piece, counts, address)
        elif stop == rank:
            is_gateway = target >= size and stop == piece[ENTER]
            kind = LAND if target == rank else FAN_OUT if is_gateway else RELAY
            address, back = reserve(rows, RECEIVE, t, holder, count), count * (kind != LAND)
            segment = _add_segment(state, t, count, address, source, kind)
        holder, t = stop, t + 1
    if target < size or target - size != rails.node_of[rank]:
        return out, back
    for place, gpu in enumerate(rails.members[target - size]):
        if gpu >= 0 and gpu != holder and rank in (holder, gpu):
            start = rows_before(counts, source, gpu, first)
            count = rows_before(counts, source, gpu, end) - start
            if holder == rank:
                address, out = reserve(rows, SEND, t, gpu, count), out + count
                if len(segments):
                    segments[segment, SEGMENT_HEAD + place] = address - start
            elif count:
                _add_segment(
                    state, t, count, reserve(rows, RECEIVE, t, holder, count), source, LAND
                )
    return out, back
