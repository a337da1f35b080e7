"""The predicted time of a dispatch on one route, for any number of chunks.

It needs all ranks' pieces, so it runs only in calls that gather every count.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.jit import compiled, inner
from nimble_moe.planning.pipeline import Costs
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.rails import Rails
from nimble_moe.planning.token_split import (
    END_BLOCK,
    ENTER,
    FIRST_BLOCK,
    LEAVE,
    SOURCE,
    TARGET,
    BlockCounts,
    chunk_shares,
    rows_in,
)

MOST_HOPS = 4


class Prediction(NamedTuple):
    """Seconds, without the count exchange and the host's work before the first round."""

    there: float  # a dispatch
    back: float  # its combine

    @property
    def total(self) -> float:
        return self.there + self.back


@dataclass(frozen=True, eq=False)
class RouteLoad:
    """What one dispatch puts on the links and through memory."""

    sent: np.ndarray  # [senders, receivers] rows, over all hops
    busy: np.ndarray  # [there and back, hops, links] seconds for a row of one byte
    relayed: int  # rows that are sent by another rank than their source
    forwarded: float  # rows that the busiest rank copies between two rounds
    overlapped: float  # rows that it packs and delivers, beside the rounds

    @classmethod
    def of(
        cls,
        pieces: np.ndarray,
        counts: BlockCounts,
        rails: Rails,
        fabric: Fabric,
        rates: np.ndarray,
    ) -> "RouteLoad":
        size = fabric.size
        sent, copied = np.zeros((size, size), np.int64), np.zeros((2, size), np.int64)
        loads = np.zeros((2, MOST_HOPS, len(rates) + 1))
        _add_up(pieces, counts, rails, fabric.crossed, (sent, copied, loads))
        loads[:, :, :-1] /= rates
        hops = max(np.count_nonzero(loads.any(axis=(0, 2))), 1)
        own, forwarded = copied
        # A kernel reads or writes each row that is sent or received, each token and each copy.
        overlapped = own + sent.sum(0) + counts.summary[:, 0, 0].mean()
        return cls(
            sent, loads[:, :hops], int(forwarded.sum()), forwarded.max(), overlapped.max() / 2
        )

    def predict(self, chunks: int, row_bytes: tuple[int, int], costs: Costs) -> Prediction:
        """`row_bytes` are those of a dispatch and of a combine."""
        hops, shares = self.busy.shape[1], chunk_shares(chunks)
        rounds = chunks + hops - 1
        longest = np.zeros((2, rounds))
        for t in range(rounds):
            if hops < t < chunks - 1:  # full chunks on every hop, as in the round before
                longest[:, t] = longest[:, t - 1]
                continue
            on_hops = range(max(t - chunks + 1, 0), min(t + 1, hops))
            longest[:, t] = sum(shares[t - h] * self.busy[:, h] for h in on_hops).max(axis=1)  # type: ignore[union-attr]
        seconds = []
        for links, size in zip(longest.tolist(), row_bytes, strict=True):
            copying, outer = self.overlapped / costs.copy_rate, float(shares[0])
            moving = max(sum(links), (1 - outer) * copying) + outer * copying
            moving += self.forwarded / costs.copy_rate
            seconds.append(moving * size + rounds * costs.round_seconds)
        return Prediction(*seconds)


def stock_round_trip(
    planner: Planner,
    rows: np.ndarray,
    row_bytes: int,
    costs: Costs,
    rates: np.ndarray | None = None,
) -> tuple[float, Plan]:
    """The seconds of a stock dispatch and combine of `rows[s, d]`, and the slower one's plan."""
    there, back = (planner.direct(each * row_bytes, rates=rates) for each in (rows, rows.T))
    # Each way sorts its rows before and after, and the weights take a round of their own.
    sorting = (rows.sum(0) + rows.sum(1)).max() * row_bytes / costs.copy_rate
    host = costs.gather_seconds + 3 * costs.round_seconds + 2 * sorting
    return host + there.seconds + back.seconds, max(there, back, key=lambda plan: plan.seconds)


@inner
def _add_hop(crossed: np.ndarray, totals: tuple, hop: int, a: int, b: int, rows: int) -> None:
    sent, copied, loads = totals
    sent[a, b] += rows
    copied[min(hop, 1), a] += rows
    for k in range(crossed.shape[2]):
        if crossed[a, b, k] >= 0:
            loads[0, hop, crossed[a, b, k]] += rows
        if crossed[b, a, k] >= 0:
            loads[1, hop, crossed[b, a, k]] += rows


@compiled
def _add_up(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, crossed: np.ndarray, totals: tuple
) -> None:
    size = len(crossed)
    for piece in pieces:
        source, target, first, end = (
            piece[SOURCE],
            piece[TARGET],
            piece[FIRST_BLOCK],
            piece[END_BLOCK],
        )
        rows, holder, hop = rows_in(counts, source, target, first, end), source, 0
        for column in range(LEAVE, ENTER + 1 + (target < size)):
            stop = piece[column] if column <= ENTER else target
            if stop != holder:
                _add_hop(crossed, totals, hop, holder, stop, rows)
                holder, hop = stop, hop + 1
        if target >= size:
            for gpu in rails.members[target - size]:
                if gpu >= 0 and gpu != holder:
                    rows = rows_in(counts, source, gpu, first, end)
                    _add_hop(crossed, totals, hop, holder, gpu, rows)
