"""A running job's cost model: the time of a dispatch on one route, for any number of chunks.

The model only ranks the candidates, which the job then times, so it takes links at their full
rate. It needs all ranks' pieces, and therefore runs only in calls that gather every count.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from nimble_moe.planning.costs import Costs
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.jit import compiled, inner
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.rails import Rails
from nimble_moe.planning.round_costs import (
    DELIVERY_HOP,
    HOP_TO_RAIL,
    MAX_HOPS,
    count_window_syncs,
    round_durations,
    slower_plan,
    stock_buffer_rows,
    stock_plans,
    window_duration,
)
from nimble_moe.planning.token_blocks import EXPERTS, ROWS, BlockCounts, chunk_shares, rows_in
from nimble_moe.planning.token_split import EGRESS, END_BLOCK, FIRST_BLOCK, INGRESS, SOURCE, TARGET

_DISPATCH, _COMBINE = range(2)
_OWN_SENT, _RELAY_SENT, _RELAY_RECEIVED = range(3)


class RowBytes(NamedTuple):
    """The sizes of a dispatch's rows, in bytes.

    Attributes:
        widest: The widest row of any pass, with its expert ids and weights. Buffers are sized, and
            the dispatch is costed, at this size. fp8 does not lower it.
        token: One token's vector in its own dtype, as stock sends it and a combine returns it.
    """

    widest: int
    token: int


class PredictedTimes(NamedTuple):
    """A route's predicted times, without the count gather and the host's work before round one.

    Attributes:
        dispatch_seconds: the time of the dispatch.
        combine_seconds: the time of its combine.
    """

    dispatch_seconds: float
    combine_seconds: float

    @property
    def total(self) -> float:
        """The seconds of the dispatch and the combine together."""
        return self.dispatch_seconds + self.combine_seconds


class _RowTotals(NamedTuple):
    """The rows of all pieces, added up in three ways."""

    sent: np.ndarray  # [hops kept apart, senders, receivers] int64. The last has all later hops.
    copied: np.ndarray  # [3, ranks] int64, indexed by _OWN_SENT, _RELAY_SENT and _RELAY_RECEIVED
    on_links: np.ndarray  # [2 directions, MAX_HOPS, links + 1] float64


@dataclass(frozen=True, eq=False)
class RouteLoad:
    """What one dispatch puts on the links and through memory, on a route of collectives.

    Attributes:
        sent: [senders, receivers] int64 rows, over all hops.
        link_seconds: [dispatch and combine, hops, links + 1] float64, for rows of one byte. The
            last column is zero, so that a group with no links still has a maximum.
        relayed: the rows that are sent by a rank other than their source, over all ranks.
        forwarded: the rows that the busiest rank copies between two rounds.
        overlapped: the rows that the busiest rank packs and delivers while rounds are in flight.
    """

    sent: np.ndarray
    link_seconds: np.ndarray
    relayed: int
    forwarded: float
    overlapped: float
    windows: ClassVar[bool] = False

    @classmethod
    def from_pieces(
        cls,
        pieces: np.ndarray,
        counts: BlockCounts,
        rails: Rails,
        fabric: Fabric,
        rates: np.ndarray,
    ) -> Self:
        """Add up all ranks' pieces, for links that deliver `rates` bytes a second."""
        totals = _total_rows(pieces, counts, rails, fabric, 1, cls.windows)
        sent, forwarded = totals.sent[0], totals.copied[_RELAY_SENT]
        link_seconds = totals.on_links
        link_seconds[:, :, :-1] /= rates
        if not cls.windows:
            hops = max(np.count_nonzero(link_seconds.any(axis=(0, 2))), 1)
            link_seconds = link_seconds[:, :hops]
        # Kernels read or write each row that is sent or received, and each expert's row. One read
        # and one write make a copy.
        touched = totals.copied[_OWN_SENT] + sent.sum(0) + counts.summary[:, ROWS, EXPERTS].mean()
        return cls(sent, link_seconds, int(forwarded.sum()), forwarded.max(), touched.max() / 2)

    def predict(self, chunks: int, row_bytes: RowBytes, costs: Costs) -> PredictedTimes:
        """Predict both directions."""
        shares = chunk_shares(chunks)
        copying = self.overlapped / costs.copy_rate
        exposed = float(shares[0])  # nothing overlaps the first packing and the last delivery
        durations = round_durations(self.link_seconds, shares).tolist()
        seconds = []
        for rounds, size in zip(durations, row_bytes, strict=True):
            per_byte = max(sum(rounds), (1 - exposed) * copying) + exposed * copying
            per_byte += self.forwarded / costs.copy_rate
            seconds.append(per_byte * size + len(rounds) * costs.round_seconds)
        return PredictedTimes(*seconds)


class WindowLoad(RouteLoad):
    """The window route's load. Kernels deliver as they read, and forward during rounds."""

    windows = True

    def predict(self, chunks: int, row_bytes: RowBytes, costs: Costs) -> PredictedTimes:
        """Predict both directions."""
        shares = chunk_shares(chunks)
        copying = (self.overlapped + self.forwarded) / costs.copy_rate
        exposed = float(shares[0]) * copying / 2  # the first packing and the last forwarding
        on_links = window_duration(self.link_seconds, shares)
        per_byte = np.maximum(on_links, copying - exposed) + exposed
        fences, collectives = count_window_syncs(chunks, bool(self.link_seconds[:, 1:].any()))
        latency = fences * costs.fence_seconds + collectives * costs.round_seconds
        return PredictedTimes(*(per_byte * row_bytes + latency).tolist())


def stock_round_trip(
    planner: Planner,
    rows: np.ndarray,
    row_bytes: int,
    costs: Costs,
    rates: np.ndarray | None = None,
) -> tuple[float, Plan]:
    """Predict a stock dispatch and its combine, for comparison in the metrics.

    Args:
        planner: the group's planner.
        rows: [senders, receivers] integers, with every copy of a token counted.
        row_bytes: the bytes of a row.
        costs: the overheads to assume.
        rates: [links] float64, the links' present rates, or None for the topology's.

    Returns:
        The seconds of both together, and the plan of the slower direction.
    """
    dispatch, combine = stock_plans(planner, rows, row_bytes, rates)
    # Each direction permutes its rows before and after, and the weights take a third collective.
    permuting = stock_buffer_rows(rows) * row_bytes / costs.copy_rate
    overhead = costs.gather_seconds + 3 * costs.round_seconds + 2 * permuting
    return overhead + dispatch.seconds + combine.seconds, slower_plan(dispatch, combine)


def rows_by_hop(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, fabric: Fabric, windows: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return [hops, senders, receivers] rows, and [ranks] the rows that relays read or write."""
    sent, copied, _ = _total_rows(pieces, counts, rails, fabric, MAX_HOPS, windows)
    hops = MAX_HOPS if windows else max(np.count_nonzero(sent.any(axis=(1, 2))), 1)
    return sent[:hops], copied[_RELAY_SENT] + copied[_RELAY_RECEIVED]


def _total_rows(
    pieces: np.ndarray, counts: BlockCounts, rails: Rails, fabric: Fabric, hops: int, windows: bool
) -> _RowTotals:
    """Add up the pieces' rows, keeping `hops` hops apart in `sent`."""
    totals = _RowTotals(
        np.zeros((hops, fabric.size, fabric.size), np.int64),
        np.zeros((3, fabric.size), np.int64),
        np.zeros((2, MAX_HOPS, len(fabric.rates) + 1)),
    )
    _add_up(pieces, counts, rails.members, fabric.crossed, totals, windows)
    return totals


@compiled
def _add_up(
    pieces: np.ndarray,
    counts: BlockCounts,
    members: np.ndarray,
    crossed: np.ndarray,
    totals: _RowTotals,
    windows: bool,
) -> None:
    """Follow each piece from its source to its GPUs, and add every hop to `totals`."""
    size, copied = len(crossed), totals.copied
    for i in range(len(pieces)):
        source, target = pieces[i, SOURCE], pieces[i, TARGET]
        first, end = pieces[i, FIRST_BLOCK], pieces[i, END_BLOCK]
        rows = rows_in(counts, source, target, first, end)
        holder, hop = source, 0
        # The stops are the three waypoints, and then the target if it is a GPU.
        for column in range(EGRESS, INGRESS + 1 + (target < size)):
            stop = pieces[i, column] if column <= INGRESS else target
            if stop != holder:
                window_hop = HOP_TO_RAIL if column == EGRESS else 0
                _add_hop(crossed, totals, window_hop if windows else hop, holder, stop, rows)
                copied[_RELAY_SENT if hop else _OWN_SENT, holder] += rows
                if stop != target:
                    copied[_RELAY_RECEIVED, stop] += rows
                holder = stop
                hop += 1
        if target >= size:  # the holder is now the gateway, and delivers to its local peers
            for position in range(members.shape[1]):
                gpu = members[target - size, position]
                if gpu >= 0 and gpu != holder:
                    rows = rows_in(counts, source, gpu, first, end)
                    _add_hop(crossed, totals, DELIVERY_HOP if windows else hop, holder, gpu, rows)
                    copied[_RELAY_SENT, holder] += rows


@inner
def _add_hop(
    crossed: np.ndarray, totals: _RowTotals, hop: int, sender: int, receiver: int, rows: int
) -> None:
    """Add one hop of a dispatch, and the opposite hop of its combine."""
    sent, _, on_links = totals
    sent[min(hop, len(sent) - 1), sender, receiver] += rows
    for k in range(crossed.shape[2]):
        if crossed[sender, receiver, k] >= 0:
            on_links[_DISPATCH, hop, crossed[sender, receiver, k]] += rows
        if crossed[receiver, sender, k] >= 0:
            on_links[_COMBINE, hop, crossed[receiver, sender, k]] += rows
