"""Where one rank's hops lie in its send and receive buffers, the two parts of one arena of rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nimble_moe.planning.jit import compiled
from nimble_moe.planning.schedule import Schedule


class Round(NamedTuple):
    """One uneven exchange between two stretches of the arena."""

    send_at: int
    send_splits: list[int]
    receive_at: int
    receive_splits: list[int]

    def transposed(self) -> "Round":
        return Round(self.receive_at, self.receive_splits, self.send_at, self.send_splits)


@dataclass(frozen=True, eq=False)
class Layout:
    arena_rows: int
    rounds: list[Round | None]  # None where no rank of the group sends anything
    leaves_from: np.ndarray  # [hops]: the arena row of a hop that this rank sends
    arrives_at: np.ndarray  # [hops]: the arena row of a hop that it receives
    direct: bool  # no flow of any rank is off its first route
    relayed_rows: tuple[int, int]  # what this rank sends for others: forward, and transposed
    totals: np.ndarray  # [2, ranks]: the rows that it sends to each, and receives


def build_layout(schedule: Schedule, rank: int) -> Layout:
    sending, receiving = schedule.regions[:, rank].tolist()
    hops = schedule.hops.view(np.int64).reshape(-1, 8)
    splits, places, totals, out, back = _place(hops, rank, schedule.rows, sending)
    rounds = [
        Round(0, sends, sending, receives) if in_use else None
        for sends, receives, in_use in zip(
            *splits.tolist(), schedule.rows[0].any(axis=1).tolist(), strict=True
        )
    ]
    direct = schedule.plan.direct
    return Layout(sending + receiving, rounds, places[0], places[1], direct, (out, back), totals)


@compiled
def _place(
    hops: np.ndarray, rank: int, all_rows: np.ndarray, receive_at: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, int]:
    """Messages lie in the order of their peers, and hops within one in the schedule's order."""
    _, rounds, size = all_rows.shape
    totals, out, back = np.zeros((2, size), np.int64), 0, 0
    splits = np.zeros((2, rounds, size), np.int64)
    places = np.zeros((2, len(hops)), np.int64)
    for n in range(len(hops)):
        t, sender, receiver, rows = hops[n, 0], hops[n, 1], hops[n, 2], hops[n, 6]
        if sender == rank:
            places[0, n] = splits[0, t, receiver]
            splits[0, t, receiver] += rows
            out += rows * (hops[n, 3] != rank)
        elif receiver == rank:
            places[1, n] = splits[1, t, sender]
            splits[1, t, sender] += rows
            back += rows * (hops[n, 4] != rank)

    message_at = np.empty((2, rounds, size), np.int64)
    for t in range(rounds):
        for way, at in ((0, 0), (1, receive_at)):
            for peer in range(size):
                message_at[way, t, peer] = at
                at += splits[way, t, peer]
                totals[way, peer] += splits[way, t, peer]
    for n in range(len(hops)):
        t, sender, receiver = hops[n, 0], hops[n, 1], hops[n, 2]
        if sender == rank:
            places[0, n] += message_at[0, t, receiver]
        elif receiver == rank:
            places[1, n] += message_at[1, t, sender]
    return splits, places, totals, out, back
