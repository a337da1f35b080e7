"""From a schedule to this rank's row tree: for each row that it handles, where its copies go.

The host knows only counts, so it describes the tables in runs, and the device fills in the rows.
Which token is in which row is known to its source alone. So each source sends a *manifest* ahead of
the tokens: the parents (see link_routes) of all the copies of its tokens that a peer will make.

The tree has an entry for each of our tokens, then for each row that ends its trip on this GPU, by
source, and then for each row that only passes through.
"""

from dataclasses import dataclass

import numpy as np

from nimble_kernels.copy_segments import SEGMENT
from nimble_kernels.fill_runs import NO_INDEX, RUN
from nimble_kernels.tables import Step, as_matrix
from nimble_moe.exchange.lists import Census
from nimble_moe.planning.jit import compiled, inner
from nimble_moe.planning.layout import Layout
from nimble_moe.planning.schedule import FROM_INPUT, Schedule

_WORD = 4  # bytes of a parent
_TOKEN, _RELAY, _LANDING = range(3)
_ROUND, _SENDER, _RECEIVER, _SOURCE, _TARGET, _START, _ROWS, _PARENT = range(8)  # of HOP


@dataclass(frozen=True, eq=False)
class Blueprint:
    """How to build the tables, which share one int32 tensor."""

    manifest: np.ndarray  # of SEGMENT: copies our parents into the manifests that we send
    manifest_sent: list[int]
    manifest_received: list[int]
    runs: np.ndarray  # of RUN, with the received manifests as indices
    # The tree's slots, addresses and entries, and each expert row's place when ordered by source.
    sections: list[slice]
    steps: list[Step]


def draw_up(
    schedule: Schedule, layout: Layout, census: Census, rank: int, tokens: int, top_k: int
) -> Blueprint:
    hops, lengths, experts = as_matrix(schedule.hops), census.lengths, census.experts
    edges = schedule.waves[rank, schedule.pipeline.lead :] * tokens // (census.ends.shape[2] - 1)
    manifest, sent = _manifests(hops, lengths, experts, rank)
    entry, first_landing, entries = _entries(hops, lengths[:, experts + rank].copy(), rank, tokens)
    local = experts // len(lengths)
    choices = lengths[:, rank * local : (rank + 1) * local].copy()
    sections = _sections(entries * top_k, entries, entries, int(choices.sum()))
    _, addresses_at, entries_at, by_source_at = (section.start for section in sections)
    items, bounds = _items(
        hops, layout.arrives_at, entry, edges, schedule.rounds, rank, addresses_at, entries_at
    )
    copies, received = _copies(
        hops, layout.leaves_from, entry, first_landing, lengths, choices, experts, rank, top_k,
        by_source_at,
    )  # fmt: skip
    edge = bounds.tolist()
    steps = [Step(*edge[3 * t : 3 * t + 4]) for t in range(schedule.rounds + 1)]
    runs = np.concatenate([items, copies]).view(RUN)[:, 0]
    segments = manifest.view(SEGMENT)[:, 0]
    return Blueprint(segments, sent.tolist(), received.tolist(), runs, sections, steps)


def _sections(*lengths: int) -> list[slice]:
    """Stretches of one tensor, each on a 16-byte boundary."""
    sections, at = [], 0
    for length in lengths:
        sections.append(slice(at, at + length))
        at += length + -length % 4
    return sections


@inner
def _branches(hops: np.ndarray, n: int) -> bool:
    """Whether the hop's rows are picked from its parent's, and not passed on whole."""
    return hops[n, _PARENT] == FROM_INPUT or hops[hops[n, _PARENT], _TARGET] != hops[n, _TARGET]


@inner
def _put(
    runs: np.ndarray, n: int, length: int, value: int, at: int, stride: int, index: int
) -> int:
    runs[n, 0], runs[n, 1], runs[n, 2], runs[n, 3], runs[n, 4] = length, value, at, stride, index
    return n + (length > 0)


@compiled
def _starts(lengths: np.ndarray) -> np.ndarray:
    starts, total = np.empty(len(lengths), np.int64), 0
    for i in range(len(lengths)):
        starts[i], total = total, total + lengths[i]
    return starts


@compiled
def _manifests(
    hops: np.ndarray, lengths: np.ndarray, experts: int, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each peer: the parents of its experts' rows, then of the hops that it starts."""
    size, list_at = len(lengths), _starts(lengths[rank])
    stretches, count = np.empty((size + len(hops), 3), np.int64), size  # peer, read, length
    for peer in range(size):
        first, end = list_at[peer * experts // size], list_at[(peer + 1) * experts // size]
        stretches[peer, 0], stretches[peer, 1], stretches[peer, 2] = peer, first, end - first
    for n in range(len(hops)):
        if hops[n, _SOURCE] == rank and _branches(hops, n):
            stretches[count, 0], stretches[count, 2] = hops[n, _SENDER], hops[n, _ROWS]
            stretches[count, 1] = list_at[experts + hops[n, _TARGET]] + hops[n, _START]
            count += 1
    totals, segments = np.zeros(size, np.int64), np.zeros((count, 6), np.int64)
    for i in range(count):
        totals[stretches[i, 0]] += stretches[i, 2]
    write = _starts(totals)
    for i in range(count):
        peer, read, length = stretches[i, 0], stretches[i, 1], stretches[i, 2]
        segments[i, 1], segments[i, 2], segments[i, 3] = 1, read * _WORD, 1
        segments[i, 4], segments[i, 5] = write[peer] * _WORD, length * _WORD
        write[peer] += length
    return segments, totals


@compiled
def _entries(
    hops: np.ndarray, landing: np.ndarray, rank: int, tokens: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """The first entry of each hop that we receive, of each source's rows here, and their count."""
    first_landing, entry, count = _starts(landing), np.zeros(len(hops), np.int64), tokens
    for source in range(len(landing)):
        first_landing[source] += tokens
        count += landing[source]
    for n in range(len(hops)):
        if hops[n, _RECEIVER] == rank and hops[n, _TARGET] == rank:
            entry[n] = first_landing[hops[n, _SOURCE]] + hops[n, _START]
        elif hops[n, _RECEIVER] == rank:
            entry[n], count = count, count + hops[n, _ROWS]
    return entry, first_landing, count


@compiled
def _items(
    hops: np.ndarray, arrives_at: np.ndarray, entry: np.ndarray, edges: np.ndarray, rounds: int,
    rank: int, addresses_at: int, entries_at: int,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """A work item for each entry, by step and then by kind. Returns runs, and where kinds begin."""
    stretches, count = np.empty((len(edges) + len(hops), 5), np.int64), 0
    for t in range(len(edges) - 1):
        rows = edges[t + 1] - edges[t]
        count = _put(stretches, count, rows, 3 * t + _TOKEN, edges[t], edges[t], 0)
    for n in range(len(hops)):
        if hops[n, _RECEIVER] == rank:
            order = 3 * hops[n, _ROUND] + 3 + (_LANDING if hops[n, _TARGET] == rank else _RELAY)
            count = _put(stretches, count, hops[n, _ROWS], order, arrives_at[n], entry[n], 0)
    totals, runs = np.zeros(3 * rounds + 4, np.int64), np.empty((2 * count, 5), np.int64)
    for i in range(count):
        totals[stretches[i, 1]] += stretches[i, 0]
    at = _starts(totals)
    for i in range(count):
        rows, order = stretches[i, 0], stretches[i, 1]
        _put(runs, 2 * i, rows, stretches[i, 2], addresses_at + at[order], 1, NO_INDEX)
        _put(runs, 2 * i + 1, rows, stretches[i, 3], entries_at + at[order], 1, NO_INDEX)
        at[order] += rows
    return runs, _starts(totals)


@compiled
def _copies(
    hops: np.ndarray, leaves_from: np.ndarray, entry: np.ndarray, first_landing: np.ndarray,
    lengths: np.ndarray, choices: np.ndarray, experts: int, rank: int, top_k: int,
    by_source_at: int,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """The runs that fill the slots, and the length of each source's manifest.

    A parent counts rows from the start of its source's lists. A shift makes it an entry.
    """
    size, local = choices.shape
    list_at, totals = np.empty(lengths.shape, np.int64), np.zeros(size, np.int64)
    per_expert = np.zeros(local, np.int64)
    for source in range(size):
        total = 0
        for i in range(lengths.shape[1]):
            list_at[source, i], total = total, total + lengths[source, i]
        for expert in range(local):
            totals[source] += choices[source, expert]
            per_expert[expert] += choices[source, expert]
    for n in range(len(hops)):
        if hops[n, _SENDER] == rank and _branches(hops, n):
            totals[hops[n, _SOURCE]] += hops[n, _ROWS]

    read, by_expert, by_source = _starts(totals), _starts(per_expert), 0
    runs, count = np.empty((2 * choices.size + len(hops) + 1, 5), np.int64), 0
    for source in range(size):
        shift = first_landing[source] - list_at[source, experts + rank]
        for expert in range(local):
            rows, row = choices[source, expert], by_expert[expert]
            count = _put(runs, count, rows, row, shift * top_k, 0, read[source])
            count = _put(runs, count, rows, by_source, by_source_at + row, 1, NO_INDEX)
            read[source] += rows
            by_expert[expert] += rows
            by_source += rows
    for n in range(len(hops)):
        source, rows, parent = hops[n, _SOURCE], hops[n, _ROWS], hops[n, _PARENT]
        if hops[n, _SENDER] == rank and _branches(hops, n):
            place = list_at[source, experts + hops[parent, _TARGET]] + hops[parent, _START]
            shift = 0 if parent == FROM_INPUT else entry[parent] - place
            count = _put(runs, count, rows, leaves_from[n], shift * top_k, 0, read[source])
            read[source] += rows
        elif hops[n, _SENDER] == rank:
            count = _put(runs, count, rows, leaves_from[n], entry[parent] * top_k, top_k, NO_INDEX)
    return runs[:count], totals
