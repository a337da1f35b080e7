"""Places one rank's messages in its arena, for an all-to-all of plain bytes.

The arena is the send buffer followed by the receive buffer, and every round reuses both. In each,
a round's messages lie in the order of their peers, as `all_to_all_single` needs them. Within a
message, hops lie in the schedule's order, so sender and receiver agree on their positions.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nimble_moe.planning.jit import compiled, inner
from nimble_moe.planning.schedule import (
    HOP_FIELDS,
    NUM_ROWS,
    RECEIVE,
    RECEIVER,
    ROUND,
    SEND,
    SENDER,
    SOURCE,
    TARGET,
    Schedule,
)


class RoundSplits(NamedTuple):
    """One round's arguments for an uneven all-to-all within the arena. All are in rows."""

    send_at: int  # where the send buffer starts
    send_splits: list[int]  # [ranks]
    receive_at: int  # where the receive buffer starts
    receive_splits: list[int]  # [ranks]

    def transposed(self) -> "RoundSplits":
        """Return the same round with sending and receiving swapped, as in a backward pass."""
        return RoundSplits(self.receive_at, self.receive_splits, self.send_at, self.send_splits)


@dataclass(frozen=True, eq=False)
class ArenaLayout:
    """Where one rank's messages and hops lie in its arena.

    Attributes:
        arena_rows: the size of the arena.
        rounds: each round's splits, or None for a round in which no rank sends anything.
        send_offsets: [hops] int64, the first arena row of each hop that this rank sends.
        receive_offsets: [hops] int64, the first arena row of each hop that this rank receives.
        direct: whether every flow of every rank is on its first path.
        relayed_rows: the rows that this rank sends on behalf of other ranks, in the forward
            direction and in the transposed one.
        totals: [2, ranks] int64, the rows that this rank sends to each rank and receives from it.
    """

    arena_rows: int
    rounds: list[RoundSplits | None]
    send_offsets: np.ndarray
    receive_offsets: np.ndarray
    direct: bool
    relayed_rows: tuple[int, int]
    totals: np.ndarray


def build_layout(schedule: Schedule, rank: int) -> ArenaLayout:
    """Lay out one rank's arena.

    Args:
        schedule: must include all hops that concern `rank`.
        rank: the rank within the group.

    Returns:
        The layout. Its offsets are indexed like `schedule.hops`.
    """
    send_rows, receive_rows = schedule.buffer_sizes[:, rank].tolist()
    hops = schedule.hops.view(np.int64).reshape(-1, len(HOP_FIELDS))
    splits, offsets, totals, relayed = _place_hops(hops, rank, schedule.rows.shape, send_rows)
    in_use = schedule.rows[SEND].any(axis=1).tolist()
    rounds = [
        RoundSplits(0, send_splits, send_rows, receive_splits) if used else None
        for send_splits, receive_splits, used in zip(*splits.tolist(), in_use, strict=True)
    ]
    arena_rows, direct = send_rows + receive_rows, schedule.plan.direct
    return ArenaLayout(arena_rows, rounds, offsets[SEND], offsets[RECEIVE], direct, relayed, totals)


@compiled
def _place_hops(
    hops: np.ndarray, rank: int, shape: tuple[int, int, int], receive_at: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[int, int]]:
    """Return the splits, of `shape` [2, rounds, ranks], the offsets, totals and relayed rows."""
    splits = np.zeros(shape, np.int64)
    offsets = np.zeros((2, len(hops)), np.int64)
    relayed = _place_within_messages(hops, rank, splits, offsets)

    # Place the messages one after another, and move each hop along with its message.
    _, rounds, size = shape
    totals = np.zeros((2, size), np.int64)
    message_at = np.empty(shape, np.int64)
    for t in range(rounds):
        for direction in range(2):
            row = receive_at if direction == RECEIVE else 0
            for peer in range(size):
                message_at[direction, t, peer] = row
                row += splits[direction, t, peer]
                totals[direction, peer] += splits[direction, t, peer]
    for i in range(len(hops)):
        t, sender, receiver = hops[i, ROUND], hops[i, SENDER], hops[i, RECEIVER]
        if sender == rank:
            offsets[SEND, i] += message_at[SEND, t, receiver]
        elif receiver == rank:
            offsets[RECEIVE, i] += message_at[RECEIVE, t, sender]
    return splits, offsets, totals, relayed


@inner
def _place_within_messages(
    hops: np.ndarray, rank: int, splits: np.ndarray, offsets: np.ndarray
) -> tuple[int, int]:
    """Fill in each message's size and each hop's offset within it. Return the relayed rows."""
    relayed_forward = relayed_transposed = 0
    for i in range(len(hops)):
        t, sender, receiver = hops[i, ROUND], hops[i, SENDER], hops[i, RECEIVER]
        rows = hops[i, NUM_ROWS]
        if sender == rank:
            offsets[SEND, i] = splits[SEND, t, receiver]
            splits[SEND, t, receiver] += rows
            if hops[i, SOURCE] != rank:
                relayed_forward += rows
        elif receiver == rank:
            offsets[RECEIVE, i] = splits[RECEIVE, t, sender]
            splits[RECEIVE, t, sender] += rows
            if hops[i, TARGET] != rank:
                relayed_transposed += rows
    return relayed_forward, relayed_transposed
