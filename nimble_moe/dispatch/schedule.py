"""Builds one rank's messages and kernel launches from the pieces, on the routes without windows.

Read schedule_tables.py first: it defines the terms, and explains the two walks over the pieces.

Each round is one collective, and has two steps. The step before it forwards the rows that the
previous round brought. The step that overlaps it delivers the previous round's rows to the experts,
and packs the next chunk. So the arena has two send buffers and two receive buffers, which the
rounds alternate between. If those would exceed a rank's memory budget, the rank does all of its
work before each round instead, in one buffer of each kind. That does not affect its peers.

Within a buffer, messages are ordered by peer. Within a message, pieces keep the split's order.

Example: ranks 0 and 1 are one node, and ranks 2 and 3 are another. There is one piece: 5 rows of
rank 0 for the other node, on the rail of ranks 1 and 3. Rank 2's experts want 3 of these rows.

              what happens                                                        segment kind
    step 0    rank 0 packs the 5 rows into its send buffer                        TOKENS
    round 0   rank 0 sends them to rank 1, over NVLink
    step 2    rank 1 copies them from its receive buffer to its send buffer       RELAY
    round 1   rank 1 sends them to rank 3, over the network
    step 4    rank 3 copies rows to its experts, and 3 rows to its send buffer    FAN_OUT
    round 2   rank 3 sends the 3 rows to rank 2, over NVLink
    step 6    rank 2 copies them to its experts                                   DELIVER

Rank 1 then has an arena of 10 rows, and these two messages:

    receives[0] == Messages(start=5, end=10, splits=[5, 0, 0, 0])
    sends[1] == Messages(start=0, end=5, splits=[0, 0, 0, 5])
"""

import numpy as np
from numba import int64

from nimble_kernels.fill_slots import DELIVER, FAN_OUT, RELAY, SEGMENT_HEAD, TOKENS
from nimble_moe.dispatch.schedule_tables import (
    RECEIVE,
    SEND,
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
    TRANSIT,
)

# Each round has three tasks: to pack the tokens that it sends, to forward the rows that it brings
# for other ranks, and to deliver the rows that it brings for this rank's experts alone.
_TASKS_PER_ROUND = 3
_PACK, _FORWARD, _DELIVER = range(_TASKS_PER_ROUND)


def build_schedule(
    pieces: np.ndarray,
    counts: BlockCounts,
    rails: Rails,
    first_rows: np.ndarray,
    spec: ScheduleSpec,
) -> tuple[TokenSchedule, np.ndarray]:
    """Build one rank's schedule. It does not communicate.

    Args:
        pieces: [pieces, 8] int64, from the split. All pieces that pass the rank must be included.
        counts: the counts that the rank received in the count gather.
        rails: the group's nodes and rail pairs.
        first_rows: [ranks * local experts] int32, as in a TokenCounts.
        spec: the rank, its tokens, its chunks and its memory budget.

    Returns:
        The schedule, and the flat int32 array to upload as `SlotInputs.table`.
    """
    fields, table = _build(pieces, counts, rails, first_rows, spec)
    return as_schedule(*fields), table


@compiled
def _build(
    pieces: np.ndarray,
    counts: BlockCounts,
    rails: Rails,
    first_rows: np.ndarray,
    spec: ScheduleSpec,
) -> tuple:
    """Return the arguments of `as_schedule`, and the kernels' table."""
    num_ranks, num_rounds = len(rails.node_of), spec.rounds

    # The first walk finds the size of every message and task.
    messages = np.zeros((2, num_rounds, num_ranks), np.int64)
    tasks = np.zeros((_TASKS_PER_ROUND * num_rounds, TASK_COLUMNS), np.int64)
    no_table = np.empty((0, 0), np.int32)
    cursors = Cursors(messages, tasks, no_table, no_table)
    relayed_rows, is_spread = _walk(pieces, counts, rails, spec, cursors)

    # The sizes become start positions.
    splits = messages.copy()
    bounds = np.empty((2, num_rounds, 2), np.int64)
    peer_rows = np.zeros((2, num_ranks), np.int64)
    arena_rows, can_overlap = place_messages(messages, bounds, peer_rows, 0, spec.max_arena_rows)
    _assign_steps(tasks, num_rounds, can_overlap)
    steps = np.zeros((2 * num_rounds + 1, STEP_COLUMNS), np.int64)
    num_segments, num_items = number_tasks(tasks, steps)

    # The second walk writes the table.
    table, block_addresses, segments = make_table(first_rows, counts, rails, num_segments)
    _walk(pieces, counts, rails, spec, Cursors(messages, tasks, block_addresses, segments))
    return (splits, bounds, steps, arena_rows, num_items, peer_rows, relayed_rows, is_spread), table


@inner
def _assign_steps(tasks: np.ndarray, num_rounds: int, can_overlap: bool) -> None:
    """Choose the step in which each task runs."""
    for t in range(num_rounds):
        before, after = 2 * t, 2 * t + 2  # the steps just before round t and just after it
        overlaps_previous = can_overlap and t > 0
        overlaps_next = can_overlap and t + 1 < num_rounds
        first_task = _TASKS_PER_ROUND * t
        tasks[first_task + _PACK, TASK_STEP] = before - 1 if overlaps_previous else before
        tasks[first_task + _FORWARD, TASK_STEP] = after  # the next round sends these rows
        tasks[first_task + _DELIVER, TASK_STEP] = after + 1 if overlaps_next else after


@inner
def _walk(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, spec: ScheduleSpec, cursors: Cursors
) -> tuple[tuple[int, int], bool]:
    """Add this rank's tokens and all pieces. Return the schedule's `relayed_rows`, `is_spread`."""
    for chunk in range(len(spec.chunk_edges) - 1):
        start, end = chunk_tokens(spec, chunk, counts.blocks)
        task = _TASKS_PER_ROUND * chunk + _PACK
        add_segment(cursors, task, end - start, start, spec.rank, int64(TOKENS))
    relayed_in_dispatch = relayed_in_combine = 0
    is_spread = False
    for i in range(len(pieces)):
        piece = pieces[i]
        is_spread |= piece[EGRESS] != piece[SOURCE] or piece[TRANSIT] != piece[EGRESS]
        in_dispatch, in_combine = _add_piece(piece, counts, rails, spec.rank, cursors)
        relayed_in_dispatch += in_dispatch
        relayed_in_combine += in_combine
    return (relayed_in_dispatch, relayed_in_combine), is_spread


@inlined
def _add_piece(
    piece: np.ndarray, counts: BlockCounts, rails: Rails, rank: int, cursors: Cursors
) -> tuple[int, int]:
    """Follow a piece along its path, and add each hop that `rank` sends or receives.

    Returns the piece's rows that `rank` relays in a dispatch, and in a combine.
    """
    source, target, num_ranks = piece[SOURCE], piece[TARGET], len(rails.node_of)
    num_rows = rows_in(counts, source, target, piece[FIRST_BLOCK], piece[END_BLOCK])
    is_for_node = target >= num_ranks
    is_second_walk = len(cursors.segments) > 0
    relayed_in_dispatch = relayed_in_combine = 0
    # The segment in which `rank` has received the piece, if it has. A literal 0 would make numba
    # compile the callees twice.
    segment = int64(0)
    sender, t = source, piece[CHUNK]

    # The path's ranks are in consecutive columns. A piece for one GPU then goes on to that GPU.
    for column in range(EGRESS, INGRESS + (1 if is_for_node else 2)):
        receiver = piece[column] if column <= INGRESS else target
        if receiver == sender:
            continue
        if sender == rank:
            address = reserve(cursors.messages, SEND, t, receiver, num_rows)
            if rank != source:
                relayed_in_dispatch = num_rows
                if is_second_walk:
                    cursors.segments[segment, SEGMENT_HEAD] = address
            elif is_second_walk:
                place_blocks(cursors, piece, counts, address)
        elif receiver == rank:
            address = reserve(cursors.messages, RECEIVE, t, sender, num_rows)
            if rank == target:
                kind, task = DELIVER, _DELIVER
            else:
                is_gateway = is_for_node and rank == piece[INGRESS]
                kind, task = FAN_OUT if is_gateway else RELAY, _FORWARD
                relayed_in_combine = num_rows
            task += _TASKS_PER_ROUND * t
            segment = add_segment(cursors, task, num_rows, address, source, kind)
        sender = receiver
        t += 1

    if is_for_node and target - num_ranks == rails.node_of[rank]:
        relayed_in_dispatch += _add_fan_out(piece, counts, rails, rank, cursors, t, segment)
    return relayed_in_dispatch, relayed_in_combine


@inlined
def _add_fan_out(
    piece: np.ndarray,
    counts: BlockCounts,
    rails: Rails,
    rank: int,
    cursors: Cursors,
    t: int,
    segment: int,
) -> int:
    """Add the last hop of a piece for `rank`'s node: in round `t`, from the gateway to its peers.

    If `rank` is the gateway, `segment` is the piece's FAN_OUT segment. Returns the rows that
    `rank` sends.
    """
    source, gateway = piece[SOURCE], piece[INGRESS]
    rows_sent = 0
    for local_rank, gpu in enumerate(rails.members[rails.node_of[rank]]):
        if gpu < 0 or gpu == gateway or rank not in (gateway, gpu):
            continue
        # The piece's part of the source's list for this GPU.
        list_offset = rows_before(counts, source, gpu, piece[FIRST_BLOCK])
        num_rows = rows_before(counts, source, gpu, piece[END_BLOCK]) - list_offset
        if rank == gateway:
            address = reserve(cursors.messages, SEND, t, gpu, num_rows)
            rows_sent += num_rows
            if len(cursors.segments):  # the second walk
                cursors.segments[segment, SEGMENT_HEAD + local_rank] = address - list_offset
        elif num_rows:
            address = reserve(cursors.messages, RECEIVE, t, gateway, num_rows)
            add_segment(
                cursors, _TASKS_PER_ROUND * t + _DELIVER, num_rows, address, source, int64(DELIVER)
            )
    return rows_sent
