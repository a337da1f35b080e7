"""The window route's schedule: as schedule.py, but NVLink hops are no messages.

A rank writes the rows for its mates into a *shared* buffer of its own window, and after a fence
their kernels read them there. Only the rail hop is a collective. Chunk c has the round t = c + 1:

    beside round t - 1   sources pack it, into their shared buffer or for their own NIC
    before round t       mates copy the rows that are to take their NIC
    round t              it crosses the network, while mates copy their rows to their experts
    beside round t + 1   gateways copy what came to their experts and to their shared buffer
    beside round t + 2   their mates copy it to their experts

A fence precedes every round. A window holds two shared, two send and two receive buffers, which the
rounds take in turns. Rows lie in a shared buffer in the order of the node's pieces, so every rank
can work out where they are in its mates' windows.
"""

from typing import NamedTuple

import numpy as np

from nimble_kernels.link_rows import FAN_OUT, LAND, RELAY, SEGMENT_HEAD, TOKENS
from nimble_kernels.windows import ROW_BITS
from nimble_moe.dispatch.schedule import (
    RECEIVE,
    SEND,
    RankShare,
    TokenSchedule,
    as_schedule,
    chunk_tokens,
    make_table,
    place_blocks,
    place_messages,
    reserve,
)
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
    BlockCounts,
    rows_before,
    rows_in,
)

_SHARED = 2  # beside SEND and RECEIVE
_SEGMENTS, _ITEMS = range(2)


class WindowSchedule(NamedTuple):
    rounds: TokenSchedule  # its `arena_rows` are those of the node's fullest window
    shared: np.ndarray  # [rounds, 2]: the start and the end of this rank's rows for its mates
    local_peer_rows: (
        np.ndarray
    )  # [steps, 2, mates]: those that each mate reads here, and we read there


class _State(NamedTuple):
    rank: int
    place_of: np.ndarray  # [ranks]: in this node, or -1
    buffers: np.ndarray  # [mates, 3, rounds]: the rows so far, and later each one's next address
    messages: np.ndarray  # [2, rounds, ranks]: likewise, for this rank's messages
    work: np.ndarray  # [steps, 2]: likewise, for segments and items
    local_peer_rows: np.ndarray
    block_rows: np.ndarray  # empty in the first walk, like `segments`
    segments: np.ndarray


def build_window_schedule(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, first_rows: np.ndarray, share: RankShare
) -> tuple[WindowSchedule, np.ndarray]:
    """This rank's schedule, and the table for `Links`, from all pieces that pass its node."""
    table, shared, local_peer_rows, *rest = _build(pieces, counts, rails, first_rows, share)
    return WindowSchedule(as_schedule(*rest), shared, local_peer_rows), table


@compiled
def _build(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, first_rows: np.ndarray, share: RankShare
) -> tuple:
    """One walk over the pieces finds all sizes, and a second one hands out the places."""
    size, rounds, rank = len(rails.node_of), share.rounds, share.rank
    members, place_of = rails.members[rails.node_of[rank]], np.full(size, -1)
    for place, gpu in enumerate(members):
        if gpu >= 0:
            place_of[gpu] = place
    buffers, messages = (
        np.zeros((len(members), 3, rounds), np.int64),
        np.zeros((2, rounds, size), np.int64),
    )
    work = np.zeros((2 * rounds + 1, 2), np.int64)
    local_peer_rows, nothing = (
        np.zeros((len(work), 2, len(members)), np.int64),
        np.empty((0, 0), np.int32),
    )
    common = rank, place_of, buffers, messages, work, local_peer_rows
    out, back, spread = _walk(pieces, counts, rails, share, _State(*common, nothing, nothing))

    splits, bounds = messages.copy(), np.empty((2, rounds, 2), np.int64)
    shared, totals = np.empty((rounds, 2), np.int64), np.zeros((2, size), np.int64)
    window_rows, first_message = _place_shared(buffers, place_of[rank], shared)
    place_messages(messages, bounds, totals, first_message, 1 << 62)
    steps = np.empty((len(work), 4), np.int64)
    segment_count = items = 0
    for step in range(len(work)):
        its_segments, its_items = work[step, _SEGMENTS], work[step, _ITEMS]
        work[step, _SEGMENTS], work[step, _ITEMS] = segment_count, items
        steps[step, 0], steps[step, 1], steps[step, 2] = items, its_items, segment_count
        segment_count, items = segment_count + its_segments, items + its_items
        steps[step, 3] = segment_count
        for place, gpu in enumerate(members):
            for side in range(2 if gpu >= 0 else 0):
                totals[side, gpu] += local_peer_rows[step, side, place]

    table, block_rows, segments = make_table(first_rows, counts, rails, segment_count)
    _walk(pieces, counts, rails, share, _State(*common, block_rows, segments))
    numbers = window_rows, items, out, back, spread
    return table, shared, local_peer_rows, splits, bounds, steps, totals, numbers


@inner
def _place_shared(buffers: np.ndarray, own_place: int, bounds: np.ndarray) -> tuple[int, int]:
    """Turn each shared buffer's rows into its address.

    Returns the rows of the node's fullest window, and where this rank's shared buffers end.
    """
    fullest = own_end = 0
    for place in range(len(buffers)):
        end = 0
        for side in (_SHARED, SEND, RECEIVE):
            for parity in range(2):
                start = end
                for t in range(parity, buffers.shape[2], 2):
                    rows, buffers[place, side, t] = buffers[place, side, t], start
                    end = max(end, start + rows)
                    if side == _SHARED and place == own_place:
                        bounds[t, 0], bounds[t, 1], own_end = start, start + rows, end
        fullest = max(fullest, end)
    return fullest, own_end


@inlined
def _add_segment(state: _State, step: int, count: int, address: int, source: int, kind: int) -> int:
    work, segments = state.work, state.segments
    segment = work[step, _SEGMENTS]
    if len(segments):
        segments[segment, 0], segments[segment, 1] = work[step, _ITEMS], address
        segments[segment, 2], segments[segment, 3] = source, kind
    work[step, _SEGMENTS] += 1
    work[step, _ITEMS] += count
    return segment


@inlined
def _share(
    state: _State, ends: tuple[int, int], step: int, count: int, source: int, kind: int
) -> tuple[int, int]:
    """Rows that one mate writes and another reads in `step`. Returns their address and segment."""
    (writer, reader), rank, segment = ends, state.rank, 0
    place, own_place = state.place_of[writer], state.place_of[rank]
    address = reserve(state.buffers, place, _SHARED, step // 2, count)
    if reader == rank:
        window = place + 1 if place < own_place else place  # our own is first
        segment = _add_segment(state, step, count, window << ROW_BITS | address, source, kind)
    if not len(state.segments) and rank in ends:
        side, other = (RECEIVE, place) if reader == rank else (SEND, state.place_of[reader])
        state.local_peer_rows[step, side, other] += count
    return address, segment


@inlined
def _message(state: _State, side: int, t: int, ends: tuple[int, int], count: int) -> int:
    """Rows that a rank of this node sends to a peer or receives. Returns their address, if ours."""
    gpu, peer = ends
    state.buffers[state.place_of[gpu], side, t] += count
    return reserve(state.messages, side, t, peer, count) if gpu == state.rank else 0


@inner
def _walk(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, share: RankShare, state: _State
) -> tuple[int, int, bool]:
    """Returns the rows that are relayed there and back, and whether any piece is spread."""
    for chunk in range(len(share.edges) - 1):
        first, end = chunk_tokens(share, chunk, counts.blocks)
        _add_segment(state, 2 * chunk + 1, end - first, first, share.rank, TOKENS)
    out = back = 0
    spread = False
    for n in range(len(pieces)):
        piece = pieces[n]
        spread |= piece[LEAVE] != piece[SOURCE]
        if state.place_of[piece[SOURCE]] >= 0:
            sent = received = _leave(piece, counts, state)
        else:
            sent, received = _arrive(piece, counts, rails, state)
        out, back = out + sent, back + received
    return out, back, spread


@inlined
def _leave(piece: np.ndarray, counts: BlockCounts, state: _State) -> int:
    """Enter a piece that starts on this node. Returns the rows that this rank relays."""
    source, target, leave, t = piece[SOURCE], piece[TARGET], piece[LEAVE], piece[CHUNK] + 1
    count = rows_in(counts, source, target, piece[FIRST_BLOCK], piece[END_BLOCK])
    if target < len(state.place_of) and state.place_of[target] >= 0:
        address, _ = _share(state, (source, target), 2 * t + 1, count, source, LAND)
    else:
        address = message = _message(state, SEND, t, (leave, piece[ENTER]), count)
        if leave != source:
            address, segment = _share(state, (source, leave), 2 * t, count, source, RELAY)
            if leave == state.rank and len(state.segments):
                state.segments[segment, SEGMENT_HEAD] = message
    if source == state.rank and len(state.segments):
        place_blocks(state.block_rows, piece, counts, address)
    return count * (leave == state.rank != source)


@inlined
def _arrive(piece: np.ndarray, counts: BlockCounts, rails: Rails, state: _State) -> tuple[int, int]:
    """Enter a piece that ends on this node. Returns the rows that this rank relays, both ways."""
    source, target, first, end = piece[SOURCE], piece[TARGET], piece[FIRST_BLOCK], piece[END_BLOCK]
    gateway, t, size = piece[ENTER], piece[CHUNK] + 1, len(state.place_of)
    count, is_ours = rows_in(counts, source, target, first, end), gateway == state.rank
    address, segment, out = _message(state, RECEIVE, t, (gateway, piece[LEAVE]), count), 0, 0
    if is_ours:
        kind = LAND if target < size else FAN_OUT
        segment = _add_segment(state, 2 * t + 3, count, address, source, kind)
    if target < size:
        return 0, 0
    for place, gpu in enumerate(rails.members[target - size]):
        rows = rows_in(counts, source, gpu, first, end) if gpu >= 0 and gpu != gateway else 0
        if rows:
            address, _ = _share(state, (gateway, gpu), 2 * t + 5, rows, source, LAND)
            out += rows
            if is_ours and len(state.segments):
                start = rows_before(counts, source, gpu, first)
                state.segments[segment, SEGMENT_HEAD + place] = address - start
    return out * is_ours, count * is_ours
