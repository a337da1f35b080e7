"""What a schedule consists of, and the compiled helpers that both schedule builders use.

The builders are in schedule.py and window_schedule.py. They use these terms:

    address   the index of a row in the arena
    item      a row that this rank's kernels handle: one of its tokens, or a row that has arrived
    segment   consecutive items of one source that the kernels treat alike
    task      consecutive segments that must be handled in the same kernel launch
    step      one kernel launch. Step 2t runs before round t, and step 2t + 1 runs while round t
              is in flight. One more step follows the last round.

A builder walks over the pieces twice, with the same code. The first walk starts all `Cursors` at 0,
so it leaves the size of every message and task in them. `place_messages` and `number_tasks` turn
the sizes into start positions. The second walk then takes each piece's position from the cursors,
and writes it into the table that the kernels read.

This runs on the host in every dispatch, before the first row can leave, so numba compiles it. It
keeps to loops over integers, because array methods and expressions take long to compile.
"""

from typing import NamedTuple

import numpy as np

from nimble_kernels.fill_slots import (
    FIRST_ITEM_COLUMN,
    KIND_COLUMN,
    SEGMENT_HEAD,
    SOURCE_COLUMN,
    START_COLUMN,
)
from nimble_kernels.row_map import ItemRange
from nimble_moe.planning.jit import compiled, inlined, inner
from nimble_moe.planning.rails import Rails
from nimble_moe.planning.token_blocks import BlockCounts, rows_in
from nimble_moe.planning.token_split import END_BLOCK, FIRST_BLOCK, SOURCE, TARGET

SEND, RECEIVE = range(2)  # the sides of a round
START, END = range(2)  # the columns of a range of addresses

TASK_COLUMNS = 3
TASK_STEP, _TASK_SEGMENTS, _TASK_ITEMS = range(TASK_COLUMNS)

STEP_COLUMNS = 4  # the fields of an ItemRange
_STEP_FIRST_ITEM, _STEP_ITEMS, _STEP_FIRST_SEGMENT, _STEP_END_SEGMENT = range(STEP_COLUMNS)


class ScheduleSpec(NamedTuple):
    """What a schedule builder must know about one rank, besides the pieces and the counts."""

    rank: int
    num_tokens: int
    chunk_edges: np.ndarray  # [chunks + 1] int64: the rank's first block of each chunk, and the end
    rounds: int  # the number of chunks, plus the route's hops, minus 1
    max_arena_rows: int  # the rank gives up overlap if that would take a larger arena


class Messages(NamedTuple):
    """What a rank sends, or receives, in one round: the arena's rows from `start` up to `end`."""

    start: int
    end: int
    splits: list[int]  # the rows of each peer, as in all_to_all_single


class TokenSchedule(NamedTuple):
    """One rank's messages and kernel launches in a dispatch. A combine runs them in reverse."""

    sends: list[Messages]  # one for each round
    receives: list[Messages]  # one for each round
    steps: list[ItemRange]  # two for each round, and one after the last round
    arena_rows: int
    items: int  # the number of items in all steps
    peer_rows: np.ndarray  # [2, ranks] int64: all rows sent to each peer, and received from it
    relayed_rows: tuple[int, int]  # rows sent on behalf of other ranks: in dispatch, and in combine
    is_spread: bool  # some rows of this node leave their source's rail or their direct path


class Cursors(NamedTuple):
    """What a walk over the pieces updates."""

    # [2, rounds, ranks] int64, by side, round and peer. In the first walk it holds the message's
    # rows so far, and in the second walk the message's next free address.
    messages: np.ndarray
    # [tasks, TASK_COLUMNS] int64. In the first walk it holds the task's segments and items so far,
    # and in the second walk the numbers of the task's next segment and next item.
    tasks: np.ndarray
    # The two parts of the kernels' table that the second walk writes. In the first, both are empty.
    block_addresses: np.ndarray  # [targets, blocks] int32: where this rank packs each of its blocks
    segments: np.ndarray  # [segments, SEGMENT_HEAD + GPUs of a node] int32


def as_schedule(
    splits: np.ndarray,
    bounds: np.ndarray,
    steps: np.ndarray,
    arena_rows: int,
    num_items: int,
    peer_rows: np.ndarray,
    relayed_rows: tuple[int, int],
    is_spread: bool,
) -> TokenSchedule:
    """Convert a compiled builder's arrays to lists, which Python reads faster.

    `splits` is [2, rounds, ranks], `bounds` is [2, rounds, 2] and `steps` is [steps, STEP_COLUMNS].
    """
    sends, receives = (
        [Messages(start, end, rows) for (start, end), rows in zip(*side, strict=True)]
        for side in zip(bounds.tolist(), splits.tolist(), strict=True)
    )
    step_list = list(map(ItemRange._make, steps.tolist()))
    return TokenSchedule(
        sends, receives, step_list, arena_rows, num_items, peer_rows, relayed_rows, is_spread
    )


@inlined
def chunk_tokens(spec: ScheduleSpec, chunk: int, num_blocks: int) -> tuple[int, int]:
    """Return the start and the end of the range of this rank's tokens that a chunk holds."""
    start = spec.chunk_edges[chunk] * spec.num_tokens // num_blocks
    end = spec.chunk_edges[chunk + 1] * spec.num_tokens // num_blocks
    return start, end


@inlined
def reserve(cursors: np.ndarray, i: int, j: int, k: int, num_rows: int) -> int:
    """Advance `cursors[i, j, k]` by `num_rows`, and return its old value: the rows' address."""
    cursors[i, j, k] += num_rows
    return cursors[i, j, k] - num_rows


@inlined
def add_segment(
    cursors: Cursors, task: int, num_items: int, address: int, source: int, kind: int
) -> int:
    """Append a segment to a task, and return the segment's number."""
    tasks, segments = cursors.tasks, cursors.segments
    segment = tasks[task, _TASK_SEGMENTS]
    if len(segments):  # the second walk
        segments[segment, FIRST_ITEM_COLUMN] = tasks[task, _TASK_ITEMS]
        segments[segment, START_COLUMN] = address
        segments[segment, SOURCE_COLUMN] = source
        segments[segment, KIND_COLUMN] = kind
    tasks[task, _TASK_SEGMENTS] += 1
    tasks[task, _TASK_ITEMS] += num_items
    return segment


@inlined
def place_blocks(cursors: Cursors, piece: np.ndarray, counts: BlockCounts, address: int) -> None:
    """Record the address of each block of a piece that this rank packs from `address` on."""
    source, target, first_block = piece[SOURCE], piece[TARGET], piece[FIRST_BLOCK]
    for block in range(first_block, piece[END_BLOCK]):
        offset = rows_in(counts, source, target, first_block, block)
        cursors.block_addresses[target, block] = address + offset


@compiled
def place_messages(
    messages: np.ndarray, bounds: np.ndarray, peer_rows: np.ndarray, start: int, max_rows: int
) -> tuple[int, bool]:
    """Lay out the send buffers and then the receive buffers, and give each message its address.

    If they fit in `max_rows`, each side gets one buffer for the even rounds and one for the odd
    rounds. Otherwise all rounds of a side use the same buffer.

    Args:
        messages: [2, rounds, ranks], each message's rows. They are replaced by its address.
        bounds: [2, rounds, 2], which is filled with the range of each round's messages.
        peer_rows: [2, ranks], to which each message's rows are added.
        start: the address of the first buffer.
        max_rows: the limit for all buffers together.

    Returns:
        The end of the last buffer, and whether each side has two buffers.
    """
    _, num_rounds, num_ranks = messages.shape
    longest = np.zeros((2, 2), np.int64)  # each side's longest even round, and longest odd round
    for side in range(2):
        for t in range(num_rounds):
            length = 0
            for peer in range(num_ranks):
                length += messages[side, t, peer]
                peer_rows[side, peer] += messages[side, t, peer]
            longest[side, t % 2] = max(longest[side, t % 2], length)
    is_double_buffered = longest[0, 0] + longest[0, 1] + longest[1, 0] + longest[1, 1] <= max_rows

    for side in range(2):
        even_rows, odd_rows = longest[side, 0], longest[side, 1]
        for t in range(num_rounds):
            address = start + (even_rows if is_double_buffered and t % 2 else 0)
            bounds[side, t, START] = address
            for peer in range(num_ranks):
                num_rows = messages[side, t, peer]
                messages[side, t, peer] = address
                address += num_rows
            bounds[side, t, END] = address
        start += even_rows + odd_rows if is_double_buffered else max(even_rows, odd_rows)
    return start, is_double_buffered


@inner
def number_tasks(tasks: np.ndarray, steps: np.ndarray) -> tuple[int, int]:
    """Number all segments and items so that each step covers one range of each.

    Args:
        tasks: [tasks, TASK_COLUMNS], each task's step and its counts of segments and items. The
            counts are replaced by the numbers of its first segment and first item.
        steps: [steps, STEP_COLUMNS] of zeros, which is filled with each step's ItemRange.

    Returns:
        The total numbers of segments and of items.
    """
    # Find each step's size, and each task's offset within its step.
    for task in range(len(tasks)):
        step = tasks[task, TASK_STEP]
        task_segments, task_items = tasks[task, _TASK_SEGMENTS], tasks[task, _TASK_ITEMS]
        tasks[task, _TASK_SEGMENTS] = steps[step, _STEP_END_SEGMENT]
        tasks[task, _TASK_ITEMS] = steps[step, _STEP_ITEMS]
        steps[step, _STEP_END_SEGMENT] += task_segments
        steps[step, _STEP_ITEMS] += task_items

    # Put the steps end to end, and move each task along with its step.
    num_segments = num_items = 0
    for step in range(len(steps)):
        steps[step, _STEP_FIRST_SEGMENT] = num_segments
        steps[step, _STEP_FIRST_ITEM] = num_items
        num_segments += steps[step, _STEP_END_SEGMENT]
        num_items += steps[step, _STEP_ITEMS]
        steps[step, _STEP_END_SEGMENT] = num_segments
    for task in range(len(tasks)):
        step = tasks[task, TASK_STEP]
        tasks[task, _TASK_SEGMENTS] += steps[step, _STEP_FIRST_SEGMENT]
        tasks[task, _TASK_ITEMS] += steps[step, _STEP_FIRST_ITEM]
    return num_segments, num_items


@compiled
def make_table(
    first_rows: np.ndarray, counts: BlockCounts, rails: Rails, num_segments: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Allocate `SlotInputs.table`: `first_rows`, then the blocks' addresses, then the segments.

    Returns the flat table, and views of its last two parts for the second walk to write.
    """
    num_targets = counts.at.shape[1]
    segment_width = SEGMENT_HEAD + rails.members.shape[1]
    blocks_start = len(first_rows)
    segments_start = blocks_start + num_targets * counts.blocks
    # The kernels do not use the entries that the walk leaves unwritten.
    table = np.empty(segments_start + num_segments * segment_width, np.int32)
    for i in range(blocks_start):
        table[i] = first_rows[i]
    block_addresses = table[blocks_start:segments_start].reshape(num_targets, counts.blocks)
    segments = table[segments_start:].reshape(num_segments, segment_width)
    return table, block_addresses, segments
