"""The predicted time of a dispatch on one route, for any number of chunks.

It needs all ranks' pieces, so it runs only in calls that gather every count.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from nimble_moe.planning.costs import Costs
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.jit import compiled, inner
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
# On the window route, hops are numbered by the round in which a chunk takes them. The hop to the
# rail is kept apart, since it overlaps nothing.
_FROM_THE_GATEWAY, TO_THE_RAIL = 2, 3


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
    windows: ClassVar[bool] = False

    @classmethod
    def of(
        cls,
        pieces: np.ndarray,
        counts: BlockCounts,
        rails: Rails,
        fabric: Fabric,
        rates: np.ndarray,
    ) -> Self:
        (sent,), (own, forwarded, _), loads = _totals(pieces, counts, rails, fabric, 1, cls.windows)
        loads[:, :, :-1] /= rates
        hops = MOST_HOPS if cls.windows else max(np.count_nonzero(loads.any(axis=(0, 2))), 1)
        # A kernel reads or writes each row that is sent or received, each token and each copy.
        overlapped = own + sent.sum(0) + counts.summary[:, 0, 0].mean()
        return cls(
            sent, loads[:, :hops], int(forwarded.sum()), forwarded.max(), overlapped.max() / 2
        )

    def predict(self, chunks: int, row_bytes: tuple[int, int], costs: Costs) -> Prediction:
        """`row_bytes` are those of a dispatch and of a combine."""
        shares = chunk_shares(chunks)
        longest, seconds = longest_rounds(self.busy, shares), []
        for links, size in zip(longest.tolist(), row_bytes, strict=True):
            copying, outer = self.overlapped / costs.copy_rate, float(shares[0])
            moving = max(sum(links), (1 - outer) * copying) + outer * copying
            moving += self.forwarded / costs.copy_rate
            seconds.append(moving * size + len(links) * costs.round_seconds)
        return Prediction(*seconds)


class WindowLoad(RouteLoad):
    """The window route's. Kernels deliver rows as they read them, and forward beside a round."""

    windows = True

    def predict(self, chunks: int, row_bytes: tuple[int, int], costs: Costs) -> Prediction:
        shares, crosses = chunk_shares(chunks), bool(self.busy[:, 1:].any())
        copying = (self.overlapped + self.forwarded) / costs.copy_rate
        exposed = float(shares[0]) * copying / 2  # the first packing, and the last forwarding
        moving = np.maximum(window_links(self.busy, shares), copying - exposed) + exposed
        fixed = window_fences(chunks, crosses) * costs.fence_seconds
        fixed += chunks * crosses * costs.round_seconds
        return Prediction(*(moving * row_bytes + fixed).tolist())


def window_fences(chunks: int, crosses: bool) -> int:
    """In one pass. `crosses` says whether the group spans nodes."""
    return 1 + chunks + _FROM_THE_GATEWAY * crosses


def window_links(busy: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """[ways]: the time on the links, for `busy[ways, MOST_HOPS, links]` cut into chunks."""
    return longest_rounds(busy[:, :TO_THE_RAIL], shares).sum(1) + busy[:, TO_THE_RAIL].max(1)


def longest_rounds(busy: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """[ways, rounds]: the busiest link's time, for `busy[ways, hops, links]` cut into chunks."""
    hops, chunks = busy.shape[1], len(shares)
    longest = np.zeros((len(busy), chunks + hops - 1))
    for t in range(chunks + hops - 1):
        if hops < t < chunks - 1:  # full chunks on every hop, as in the round before
            longest[:, t] = longest[:, t - 1]
            continue
        on_hops = range(max(t - chunks + 1, 0), min(t + 1, hops))
        longest[:, t] = sum(shares[t - h] * busy[:, h] for h in on_hops).max(axis=1, initial=0)  # type: ignore[union-attr]
    return longest


def rows_by_hop(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, fabric: Fabric, windows: bool
) -> tuple[np.ndarray, np.ndarray]:
    """[hops, senders, receivers] rows, and [ranks] the rows that each reads or writes to relay."""
    sent, copied, _ = _totals(pieces, counts, rails, fabric, MOST_HOPS, windows)
    hops = MOST_HOPS if windows else max(np.count_nonzero(sent.any(axis=(1, 2))), 1)
    return sent[:hops], copied[1:].sum(axis=0)


def _totals(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, fabric: Fabric, hops: int, windows: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows `sent`, with so many hops kept apart, rows `copied`, and the links' `loads`.

    `copied` has each rank's own rows that it sends, those that it sends for others, and those that
    it receives for others.
    """
    size = fabric.size
    sent, copied = np.zeros((hops, size, size), np.int64), np.zeros((3, size), np.int64)
    totals = sent, copied, np.zeros((2, MOST_HOPS, len(fabric.rates) + 1))
    _add_up(pieces, counts, rails, fabric.crossed, totals, windows)
    return totals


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
    sent, _, loads = totals
    sent[min(hop, len(sent) - 1), a, b] += rows
    for k in range(crossed.shape[2]):
        if crossed[a, b, k] >= 0:
            loads[0, hop, crossed[a, b, k]] += rows
        if crossed[b, a, k] >= 0:
            loads[1, hop, crossed[b, a, k]] += rows


@compiled
def _add_up(
    pieces: np.ndarray,
    counts: BlockCounts,
    rails: Rails,
    crossed: np.ndarray,
    totals: tuple,
    windows: bool,
) -> None:
    size, copied = len(crossed), totals[1]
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
                number = TO_THE_RAIL * (column == LEAVE) if windows else hop
                _add_hop(crossed, totals, number, holder, stop, rows)
                copied[min(hop, 1), holder] += rows
                holder, hop = stop, hop + 1
                if stop != target:
                    copied[2, stop] += rows
        if target >= size:
            for gpu in rails.members[target - size]:
                if gpu >= 0 and gpu != holder:
                    rows = rows_in(counts, source, gpu, first, end)
                    number = _FROM_THE_GATEWAY if windows else hop
                    _add_hop(crossed, totals, number, holder, gpu, rows)
                    copied[1, holder] += rows
