"""Where one rank's hops lie in its round buffers. All buffers are parts of one arena of rows."""

from dataclasses import dataclass

import numpy as np

from nimble_moe.planning.jit import compiled
from nimble_moe.planning.schedule import Schedule


@dataclass(frozen=True)
class Round:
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


def lay_out(schedule: Schedule, rank: int) -> Layout:
    base = np.append(0, schedule.regions[:, rank].cumsum())
    ring = schedule.send_ring
    hops = schedule.hops.view(np.int64).reshape(-1, 8)
    size = schedule.plan.fabric.size
    splits, places = _place(hops, rank, size, schedule.rounds, base, ring)
    sends, receives = splits.tolist()
    starts, in_use = base.tolist(), schedule.rows[0].any(axis=1)
    rounds = [
        Round(starts[t % ring], sends[t], starts[2], receives[t]) if in_use[t] else None
        for t in range(schedule.rounds)
    ]
    moves = schedule.hops[schedule.hops["sender"] != schedule.hops["receiver"]]
    out = moves["rows"] @ ((moves["sender"] == rank) & (moves["source"] != rank))
    back = moves["rows"] @ ((moves["receiver"] == rank) & (moves["target"] != rank))
    relayed = (int(out), int(back))
    return Layout(starts[-1], rounds, places[0], places[1], schedule.plan.direct, relayed)


@compiled
def _place(
    hops: np.ndarray, rank: int, size: int, rounds: int, base: np.ndarray, ring: int
) -> tuple[np.ndarray, np.ndarray]:
    """Messages lie in the order of their peers, and hops within one in the schedule's order."""
    splits = np.zeros((2, rounds, size), np.int64)
    places = np.zeros((2, len(hops)), np.int64)
    kept = np.zeros(rounds, np.int64)
    for n in range(len(hops)):
        t, sender, receiver, rows = hops[n, 0], hops[n, 1], hops[n, 2], hops[n, 6]
        if sender == rank and receiver == rank:
            places[0, n] = places[1, n] = base[3 + t % 2] + kept[t]
            kept[t] += rows
        elif sender == rank:
            places[0, n] = splits[0, t, receiver]
            splits[0, t, receiver] += rows
        elif receiver == rank:
            places[1, n] = splits[1, t, sender]
            splits[1, t, sender] += rows

    message_at = np.empty((2, rounds, size), np.int64)
    for t in range(rounds):
        for way, at in ((0, base[t % ring]), (1, base[2])):
            for peer in range(size):
                message_at[way, t, peer] = at
                at += splits[way, t, peer]
    for n in range(len(hops)):
        t, sender, receiver = hops[n, 0], hops[n, 1], hops[n, 2]
        if sender == rank and receiver != rank:
            places[0, n] += message_at[0, t, receiver]
        elif receiver == rank and sender != rank:
            places[1, n] += message_at[1, t, sender]
    return splits, places
