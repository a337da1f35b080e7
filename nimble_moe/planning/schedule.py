"""Turns a plan for plain bytes into hops: who sends which rows to whom in each round.

Every flow is a list of rows on its source, and a hop carries a contiguous range of one flow. The
rows come from the source's input, or from the hop's *parent*, which arrived one round earlier.
All ranks compute the same schedule, so no sizes have to be exchanged.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import int64

from nimble_moe.planning.bundles import BundleTable, get_waypoints
from nimble_moe.planning.costs import Costs
from nimble_moe.planning.jit import compiled, inlined, inner
from nimble_moe.planning.pipeline import Pipeline
from nimble_moe.planning.planner import Plan

# In `round`, `sender` sends `receiver` the `rows` rows from `start` on of the flow from `source` to
# `target`. `parent` is the index of the hop that brought them to the sender, or FROM_INPUT.
HOP_FIELDS = ("round", "sender", "receiver", "source", "target", "start", "rows", "parent")
HOP = np.dtype([(name, np.int64) for name in HOP_FIELDS])
# Compiled code sees the hops as an int64 matrix with these columns.
ROUND, SENDER, RECEIVER, SOURCE, TARGET, START, NUM_ROWS, PARENT = range(len(HOP_FIELDS))
FROM_INPUT = -1
ALL_RANKS = -1  # in place of a rank: keep the hops of every rank
SEND, RECEIVE = range(2)  # the first axis of arrays that cover both directions


@dataclass(frozen=True, eq=False)
class Schedule:
    """The hops that carry out a plan.

    Attributes:
        plan: the split of each flow over paths.
        pipeline: the split of each flow over rounds.
        hops: [hops] of dtype HOP. It may be limited to the hops that concern one rank.
        rows: [2, rounds, ranks] int64, the rows that each rank sends and receives in each round.
            It always covers all ranks.
    """

    plan: Plan
    pipeline: Pipeline
    hops: np.ndarray
    rows: np.ndarray

    @property
    def rounds(self) -> int:
        """The number of rounds."""
        return self.pipeline.rounds

    @cached_property
    def buffer_sizes(self) -> np.ndarray:
        """[2, ranks] int64: the rows of the send and receive buffers, which all rounds reuse."""
        return self.rows.max(axis=1)

    @cached_property
    def buffer_rows(self) -> int:
        """The rows of the largest arena of any rank."""
        return int(self.buffer_sizes.sum(axis=0).max())

    def sent(self) -> np.ndarray:
        """Return [senders, receivers] int64: the rows in `hops`, summed over all rounds."""
        sent = np.zeros((self.plan.fabric.size,) * 2, np.int64)
        np.add.at(sent, (self.hops["sender"], self.hops["receiver"]), self.hops["rows"])
        return sent

    def copy_seconds(self, row_bytes: int, costs: Costs) -> float:
        """Return the busiest rank's predicted time to copy rows into and out of its arena."""
        return self.rows.sum(axis=(0, 1)).max() * row_bytes / costs.copy_rate


class _Output(NamedTuple):
    """The schedule that is being written."""

    hops: np.ndarray  # [capacity, 8] int64. Hops beyond the capacity are only counted.
    rows: np.ndarray  # as in Schedule
    rank: int  # whose hops are kept, or ALL_RANKS


class _FlowPaths(NamedTuple):
    """Scratch arrays with an entry for each path that the current flow uses."""

    ranks: np.ndarray  # [paths, 5] int64: source, egress, transit, ingress and target
    open_rounds: np.ndarray  # [paths, 2] int64: the range of rounds that can have its main hop
    share: np.ndarray  # [paths] float64
    deficit: np.ndarray  # [paths] float64: the rows by which rounding has left it short so far


def build_byte_schedule(
    plan: Plan, pipeline: Pipeline, units: np.ndarray, rank: int = ALL_RANKS
) -> Schedule:
    """Assign every row of an all-to-all to a path and a round.

    Args:
        plan: each flow's shares on its paths.
        pipeline: the rounds and their weights.
        units: [sources, destinations] integers, the rows of each flow.
        rank: keep only the chunks that pass this rank, with all their hops. ALL_RANKS keeps all.

    Returns:
        The schedule.
    """
    size, rounds = plan.fabric.size, pipeline.rounds
    units = np.ascontiguousarray(units, np.int64)
    capacity = 64 * size * rounds  # a generous guess is free, as unused pages are never touched
    while True:
        hops = np.empty((capacity, len(HOP_FIELDS)), np.int64)
        rows = np.zeros((2, rounds, size), np.int64)
        count = _write_schedule(plan.routes, plan.shares, units, pipeline.weights, hops, rows, rank)
        if count <= capacity:
            return Schedule(plan, pipeline, hops[:count].view(HOP)[:, 0], rows)
        capacity = count


@compiled
def _write_schedule(
    table: BundleTable,
    shares: np.ndarray,
    units: np.ndarray,
    weights: np.ndarray,
    hops: np.ndarray,
    rows: np.ndarray,
    rank: int,
) -> int:
    """Fill `hops` and `rows`, and return the number of hops.

    This only allocates. In the loops, numba's reference counting would double the time.
    """
    max_paths = shares.shape[1]
    paths = _FlowPaths(
        np.empty((max_paths, 5), np.int64),
        np.empty((max_paths, 2), np.int64),
        np.empty(max_paths),
        np.empty(max_paths),
    )
    return _schedule_flows(table, shares, units, weights, paths, _Output(hops, rows, rank))


@inner
def _schedule_flows(
    table: BundleTable,
    shares: np.ndarray,
    units: np.ndarray,
    weights: np.ndarray,
    paths: _FlowPaths,
    out: _Output,
) -> int:
    count = int64(0)  # with a literal 0, numba would compile the functions below twice
    for source in range(len(units)):
        for target in range(len(units)):
            flow_rows = units[source, target]
            if flow_rows and table.bundle_of[source, target] >= 0:
                num_paths = _list_paths(table, shares, source, target, len(weights), paths)
                count = _schedule_flow(flow_rows, weights, paths, num_paths, out, count)
    return count


@inlined
def _list_paths(
    table: BundleTable, shares: np.ndarray, source: int, target: int, rounds: int, paths: _FlowPaths
) -> int:
    """Fill `paths` for one flow, and return the number of paths that it uses."""
    bundle = int64(table.bundle_of[source, target])
    used = 0
    for path in range(shares.shape[1]):
        share = shares[bundle, path]
        if share > 0:
            egress, transit, ingress = get_waypoints(table, bundle, path, target)
            ranks = paths.ranks[used]
            ranks[0], ranks[4] = source, target
            ranks[1], ranks[2], ranks[3] = egress, transit, ingress
            hops_after_main = (transit != egress) + (ingress != transit) + (target != ingress) - 1
            paths.open_rounds[used, 0] = int(egress != source)
            paths.open_rounds[used, 1] = rounds - hops_after_main
            paths.share[used] = share
            paths.deficit[used] = 0.0
            used += 1
            if share == 1:
                break
    return used


@inlined
def _schedule_flow(
    flow_rows: int, weights: np.ndarray, paths: _FlowPaths, num_paths: int, out: _Output, count: int
) -> int:
    """Divide one flow's rows among the rounds, and each round's among the paths open in it.

    A path that rounding leaves short gets more in the next round. Returns the new count of hops.
    """
    open_rounds, share, deficit = paths.open_rounds, paths.share, paths.deficit
    total_weight = 0.0
    for t in range(len(weights)):
        for path in range(num_paths):
            if open_rounds[path, 0] <= t < open_rounds[path, 1]:
                total_weight += weights[t] * share[path]

    weight_so_far = 0.0
    start = int64(0)
    for t in range(len(weights)):
        open_share, last_open = 0.0, -1
        for path in range(num_paths):
            if open_rounds[path, 0] <= t < open_rounds[path, 1]:
                weight_so_far += weights[t] * share[path]
                open_share += share[path]
                last_open = path
        round_end = int(weight_so_far / total_weight * flow_rows + 0.5)
        round_rows = round_end - start
        for path in range(last_open + 1):
            if open_rounds[path, 0] <= t < open_rounds[path, 1]:
                deficit[path] += round_rows * share[path] / open_share
                rows = round_end - start  # the last open path takes all that is left
                if path != last_open:
                    rows = min(rows, max(0, int(deficit[path] + 0.5)))
                if rows > 0:
                    count = _append_hops(paths.ranks[path], t, start, rows, out, count)
                deficit[path] -= rows
                start += rows
    return count


@inner
def _append_hops(
    ranks: np.ndarray, main_round: int, start: int, rows: int, out: _Output, count: int
) -> int:
    """Append the hops of one chunk on one path, and return the new count of hops.

    If the chunk does not pass `out.rank`, its rows are counted but its hops are dropped.
    """
    hops = out.hops
    source, egress, target = ranks[0], ranks[1], ranks[4]
    count_before, parent = count, FROM_INPUT
    keep = out.rank == ALL_RANKS or out.rank == source
    t = main_round - (egress != source)
    for i in range(4):
        sender, receiver = ranks[i], ranks[i + 1]
        if sender != receiver:
            if count < len(hops):
                hops[count, ROUND] = t
                hops[count, SENDER], hops[count, RECEIVER] = sender, receiver
                hops[count, SOURCE], hops[count, TARGET] = source, target
                hops[count, START], hops[count, NUM_ROWS] = start, rows
                hops[count, PARENT] = parent
            out.rows[SEND, t, sender] += rows
            out.rows[RECEIVE, t, receiver] += rows
            keep = keep or receiver == out.rank
            parent = count
            count += 1
            t += 1
    return count if keep else count_before
