"""Builds one rank's schedule on the window route, where only the rail hop is a collective.

Read schedule_tables.py and schedule.py first. Here a hop over NVLink needs no message: a rank
writes the rows for its local peers into a *shared buffer* in its window, and after a fence the
peers' kernels read them from there. Chunk c crosses the network in round t = c + 1:

    step 2t - 1   sources pack the chunk: into the send buffer if the rows take the source's NIC,
                  and otherwise into the shared buffer
    step 2t       relays copy the rows that take their NIC into their send buffer
    round t       the rows cross the network
    step 2t + 1   meanwhile, ranks copy the rows from their local peers to their experts
    step 2t + 3   gateways copy the rows that arrived to their experts and their shared buffer
    step 2t + 5   the gateways' local peers copy those rows to their experts

A fence precedes every round. A window holds two shared buffers, two send buffers and two receive
buffers, which the rounds alternate between. Rows lie in a shared buffer in the order of the node's
pieces, so every rank can compute the addresses in its local peers' windows without asking them.

The example of schedule.py, with 5 rows from rank 0 by way of ranks 1 and 3, becomes:

    step 1    rank 0 packs the 5 rows into its shared buffer
    step 2    rank 1 copies them from rank 0's window to its send buffer
    round 1   rank 1 sends them to rank 3
    step 5    rank 3 copies rows to its experts, and 3 rows to its shared buffer
    step 7    rank 2 copies the 3 rows from rank 3's window to its experts
"""

from typing import NamedTuple

import numpy as np

from nimble_kernels.fill_slots import DELIVER, FAN_OUT, RELAY, SEGMENT_HEAD, TOKENS
from nimble_kernels.windows import ROW_BITS
from nimble_moe.dispatch.schedule_tables import (
    END,
    RECEIVE,
    SEND,
    START,
    STEP_COLUMNS,
    TASK_COLUMNS,
    TASK_STEP,
    Cursors,
    ScheduleSpec,
    TokenSchedule,
    add_segment,
    as_schedule,
    chunk_tokens,
    make_table,
    number_tasks,
    place_blocks,
    place_messages,
    reserve,
)
from nimble_moe.planning.jit import compiled, inlined, inner
from nimble_moe.planning.rails import Rails
from nimble_moe.planning.token_blocks import BlockCounts, rows_before, rows_in
from nimble_moe.planning.token_split import (
    CHUNK,
    EGRESS,
    END_BLOCK,
    FIRST_BLOCK,
    INGRESS,
    SOURCE,
    TARGET,
)

_SHARED = 2  # the third kind of buffer in a window, after SEND and RECEIVE
_NO_LIMIT = 1 << 62  # a window always has two buffers of each kind, and grows if they do not fit


class WindowSchedule(NamedTuple):
    """A TokenSchedule, and what the window route needs besides."""

    base: TokenSchedule  # its `arena_rows` are the rows of the node's fullest window
    # [rounds, 2] int64: the range of this rank's shared rows that its peers read in steps 2t and
    # 2t + 1.
    shared_bounds: np.ndarray
    # [steps, 2, GPUs of a node] int64: the rows that each local peer reads from this rank's window
    # (SEND), and that this rank reads from that peer's window (RECEIVE).
    local_peer_rows: np.ndarray


class _NodeState(NamedTuple):
    """What a walk updates. It follows the buffers of all windows on this rank's node."""

    rank: int
    local_rank_of: np.ndarray  # [ranks]: each rank's index in this node, or -1 if it is in another
    # [GPUs of a node, 3, rounds], by window, kind of buffer and round. In the first walk it holds
    # the buffer's rows so far, and in the second walk a shared buffer's next free address.
    buffers: np.ndarray
    local_peer_rows: np.ndarray  # as in a WindowSchedule
    cursors: Cursors  # for this rank alone. Each step is one task.


def build_window_schedule(
    pieces: np.ndarray,
    counts: BlockCounts,
    rails: Rails,
    first_rows: np.ndarray,
    spec: ScheduleSpec,
) -> tuple[WindowSchedule, np.ndarray]:
    """Build one rank's schedule, and the table for `SlotInputs`, as `build_schedule` does.

    Here `pieces` must be all that pass the rank's node, and `spec.max_arena_rows` is ignored.
    """
    fields, shared_bounds, local_peer_rows, table = _build(pieces, counts, rails, first_rows, spec)
    return WindowSchedule(as_schedule(*fields), shared_bounds, local_peer_rows), table


@compiled
def _build(
    pieces: np.ndarray,
    counts: BlockCounts,
    rails: Rails,
    first_rows: np.ndarray,
    spec: ScheduleSpec,
) -> tuple:
    """Return the arguments of `as_schedule`, the WindowSchedule's arrays and the kernels' table."""
    rank, num_ranks, num_rounds = spec.rank, len(rails.node_of), spec.rounds
    num_steps = 2 * num_rounds + 1
    members = rails.members[rails.node_of[rank]]
    local_rank_of = np.full(num_ranks, -1)
    for local_rank, gpu in enumerate(members):
        if gpu >= 0:
            local_rank_of[gpu] = local_rank

    # The first walk finds the size of every buffer, message and task.
    buffers = np.zeros((len(members), 3, num_rounds), np.int64)
    local_peer_rows = np.zeros((num_steps, 2, len(members)), np.int64)
    messages = np.zeros((2, num_rounds, num_ranks), np.int64)
    tasks = np.zeros((num_steps, TASK_COLUMNS), np.int64)
    no_table = np.empty((0, 0), np.int32)
    cursors = Cursors(messages, tasks, no_table, no_table)
    state = _NodeState(rank, local_rank_of, buffers, local_peer_rows, cursors)
    relayed_rows, is_spread = _walk(pieces, counts, rails, spec, state)
    splits = messages.copy()

    # The sizes become start positions.
    shared_bounds = np.empty((num_rounds, 2), np.int64)
    window_rows, shared_end = _place_buffers(buffers, local_rank_of[rank], shared_bounds)
    bounds = np.empty((2, num_rounds, 2), np.int64)
    peer_rows = np.zeros((2, num_ranks), np.int64)
    place_messages(messages, bounds, peer_rows, shared_end, _NO_LIMIT)
    for step in range(num_steps):
        tasks[step, TASK_STEP] = step
        for local_rank, gpu in enumerate(members):
            if gpu >= 0:
                peer_rows[SEND, gpu] += local_peer_rows[step, SEND, local_rank]
                peer_rows[RECEIVE, gpu] += local_peer_rows[step, RECEIVE, local_rank]
    steps = np.zeros((num_steps, STEP_COLUMNS), np.int64)
    num_segments, num_items = number_tasks(tasks, steps)

    # The second walk writes the table.
    table, block_addresses, segments = make_table(first_rows, counts, rails, num_segments)
    cursors = Cursors(messages, tasks, block_addresses, segments)
    state = _NodeState(rank, local_rank_of, buffers, local_peer_rows, cursors)
    _walk(pieces, counts, rails, spec, state)
    fields = splits, bounds, steps, window_rows, num_items, peer_rows, relayed_rows, is_spread
    return fields, shared_bounds, local_peer_rows, table


@inner
def _place_buffers(
    buffers: np.ndarray, own_local_rank: int, shared_bounds: np.ndarray
) -> tuple[int, int]:
    """Lay out all windows of the node: replace each buffer's rows by its address.

    It also fills this rank's `shared_bounds`. Returns the rows of the fullest window, and the
    address at which this rank's shared buffers end.
    """
    max_window_rows = own_shared_end = 0
    for local_rank in range(len(buffers)):
        end = 0
        for kind in (_SHARED, SEND, RECEIVE):
            for parity in range(2):
                start = end
                for t in range(parity, buffers.shape[2], 2):
                    num_rows = buffers[local_rank, kind, t]
                    buffers[local_rank, kind, t] = start
                    end = max(end, start + num_rows)
                    if kind == _SHARED and local_rank == own_local_rank:
                        shared_bounds[t, START] = start
                        shared_bounds[t, END] = start + num_rows
                        own_shared_end = end
        max_window_rows = max(max_window_rows, end)
    return max_window_rows, own_shared_end


@inner
def _walk(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, spec: ScheduleSpec, state: _NodeState
) -> tuple[tuple[int, int], bool]:
    """Add this rank's tokens and all pieces. Return the schedule's `relayed_rows`, `is_spread`."""
    for chunk in range(len(spec.chunk_edges) - 1):
        start, end = chunk_tokens(spec, chunk, counts.blocks)
        add_segment(state.cursors, 2 * chunk + 1, end - start, start, spec.rank, TOKENS)
    relayed_in_dispatch = relayed_in_combine = 0
    is_spread = False
    for i in range(len(pieces)):
        piece = pieces[i]
        is_spread |= piece[EGRESS] != piece[SOURCE]
        if state.local_rank_of[piece[SOURCE]] >= 0:
            in_dispatch = in_combine = _add_outgoing_piece(piece, counts, state)
        else:
            in_dispatch, in_combine = _add_incoming_piece(piece, counts, rails, state)
        relayed_in_dispatch += in_dispatch
        relayed_in_combine += in_combine
    return (relayed_in_dispatch, relayed_in_combine), is_spread


@inlined
def _add_outgoing_piece(piece: np.ndarray, counts: BlockCounts, state: _NodeState) -> int:
    """Add a piece whose source is on this node. Return its rows that this rank relays."""
    source, target, sender = piece[SOURCE], piece[TARGET], piece[EGRESS]
    t = piece[CHUNK] + 1
    num_rows = rows_in(counts, source, target, piece[FIRST_BLOCK], piece[END_BLOCK])
    is_second_walk = len(state.cursors.segments) > 0
    is_relay = state.rank == sender and sender != source

    # `address` is where the source packs the rows.
    if target < len(state.local_rank_of) and state.local_rank_of[target] >= 0:
        address, _ = _add_nvlink_hop(state, (source, target), 2 * t + 1, num_rows, source, DELIVER)
    else:
        address = send_address = _add_rail_hop(state, SEND, t, (sender, piece[INGRESS]), num_rows)
        if sender != source:
            hop = source, sender
            address, segment = _add_nvlink_hop(state, hop, 2 * t, num_rows, source, RELAY)
            if is_relay and is_second_walk:
                state.cursors.segments[segment, SEGMENT_HEAD] = send_address
    if state.rank == source and is_second_walk:
        place_blocks(state.cursors, piece, counts, address)
    return num_rows if is_relay else 0


@inlined
def _add_incoming_piece(
    piece: np.ndarray, counts: BlockCounts, rails: Rails, state: _NodeState
) -> tuple[int, int]:
    """Add a piece from another node. Return the rows that this rank relays in dispatch, combine."""
    source, target, gateway = piece[SOURCE], piece[TARGET], piece[INGRESS]
    first_block, end_block = piece[FIRST_BLOCK], piece[END_BLOCK]
    t = piece[CHUNK] + 1
    num_ranks = len(state.local_rank_of)
    num_rows = rows_in(counts, source, target, first_block, end_block)
    is_for_node = target >= num_ranks
    is_gateway = state.rank == gateway

    address = _add_rail_hop(state, RECEIVE, t, (gateway, piece[EGRESS]), num_rows)
    segment = 0
    if is_gateway:
        kind = FAN_OUT if is_for_node else DELIVER
        segment = add_segment(state.cursors, 2 * t + 3, num_rows, address, source, kind)
    if not is_for_node:
        return 0, 0

    fanned_out = 0
    for local_rank, gpu in enumerate(rails.members[target - num_ranks]):
        if gpu < 0 or gpu == gateway:
            continue
        gpu_rows = rows_in(counts, source, gpu, first_block, end_block)
        if gpu_rows:
            address, _ = _add_nvlink_hop(
                state, (gateway, gpu), 2 * t + 5, gpu_rows, source, DELIVER
            )
            fanned_out += gpu_rows
            if is_gateway and len(state.cursors.segments):  # the second walk
                list_offset = rows_before(counts, source, gpu, first_block)
                state.cursors.segments[segment, SEGMENT_HEAD + local_rank] = address - list_offset
    if not is_gateway:
        return 0, 0
    return fanned_out, num_rows


@inlined
def _add_nvlink_hop(
    state: _NodeState, hop: tuple[int, int], step: int, num_rows: int, source: int, kind: int
) -> tuple[int, int]:
    """Reserve shared rows for a `hop` of (writer, reader), which the reader reads in `step`.

    Returns their address in the writer's window and, if this rank is the reader, their segment.
    """
    writer, reader = hop
    writer_index = state.local_rank_of[writer]
    address = reserve(state.buffers, writer_index, _SHARED, step // 2, num_rows)
    is_first_walk = len(state.cursors.segments) == 0
    segment = 0
    if state.rank == reader:
        # The kernels number the windows with this rank's first, and then its local peers' in order.
        window = writer_index + 1 if writer_index < state.local_rank_of[reader] else writer_index
        window_address = window << ROW_BITS | address
        segment = add_segment(state.cursors, step, num_rows, window_address, source, kind)
        if is_first_walk:
            state.local_peer_rows[step, RECEIVE, writer_index] += num_rows
    elif state.rank == writer and is_first_walk:
        state.local_peer_rows[step, SEND, state.local_rank_of[reader]] += num_rows
    return address, segment


@inlined
def _add_rail_hop(state: _NodeState, side: int, t: int, hop: tuple[int, int], num_rows: int) -> int:
    """Add a message of round `t`, for a `hop` of (a GPU of this node, its peer on another node).

    Returns the rows' address if that GPU is this rank, and otherwise 0.
    """
    gpu, peer = hop
    state.buffers[state.local_rank_of[gpu], side, t] += num_rows
    return reserve(state.cursors.messages, side, t, peer, num_rows) if gpu == state.rank else 0
