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
from nimble_kernels.tables import Step, stack_records
from nimble_moe.exchange.lists import Census
from nimble_moe.planning.layout import Layout
from nimble_moe.planning.schedule import FROM_INPUT, Schedule

_WORD = 4  # bytes of a parent
_TOKEN, _RELAY, _LANDING = range(3)
_ITEMS = np.dtype([(name, np.int64) for name in ("order", "rows", "address", "entry")])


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
    hops = schedule.hops
    parents = hops[hops["parent"]]
    from_token = hops["parent"] == FROM_INPUT
    branches = from_token | (parents["target"] != hops["target"])
    sent, received = hops["sender"] == rank, hops["receiver"] == rank
    lands = received & (hops["target"] == rank)

    # Entries.
    landing = census.ends[:, rank, -1]
    first_landing = tokens + _starts(landing)
    passing = hops["rows"] * (received & ~lands)
    entry = np.where(
        lands,
        first_landing[hops["source"]] + hops["start"],
        tokens + landing.sum() + _starts(passing),
    )
    entries = tokens + int(landing.sum() + passing.sum())

    # Work items: one for each entry, in the order of steps and, within a step, of kinds.
    edges = schedule.waves[rank, schedule.pipeline.lead :] * tokens // (census.ends.shape[2] - 1)
    arrivals = (hops["round"] + 1) * 3 + np.where(lands, _LANDING, _RELAY)
    items = stack_records(
        _ITEMS,
        [
            (np.arange(len(edges) - 1) * 3 + _TOKEN, np.diff(edges), edges[:-1], edges[:-1]),
            tuple(each[received] for each in (arrivals, hops["rows"], layout.arrives_at, entry)),
        ],
    )
    items = items[np.argsort(items["order"], kind="stable")]
    item_at = np.append(0, items["rows"].cumsum())
    bounds = item_at[np.searchsorted(items["order"], np.arange(3 * schedule.rounds + 4))].tolist()
    steps = [Step(*bounds[3 * t : 3 * t + 4]) for t in range(schedule.rounds + 1)]

    # Manifests. For each peer: the parents of its experts' rows, then of the hops that it starts.
    ours, choices = hops[branches & (hops["source"] == rank)], census.choices[:, rank]
    to_peers = census.choices[rank].sum(axis=1)
    out_at, manifest_sent = _by_peer(to_peers, ours["sender"], ours["rows"])
    read = np.append(_starts(to_peers), census.target_at[rank, ours["target"]] + ours["start"])
    lengths = np.append(to_peers, ours["rows"])
    manifest = stack_records(SEGMENT, [(0, 1, read * _WORD, 1, out_at * _WORD, lengths * _WORD)])
    made, forwarded = sent & branches, sent & ~branches
    in_at, manifest_received = _by_peer(
        choices.sum(axis=1), hops["source"][made], hops["rows"][made]
    )
    choices_at, made_at = np.split(in_at, [len(choices)])

    # A parent counts rows from the start of its source's lists. These shifts make it an entry.
    parent_entry = entry[hops["parent"]]
    parent_place = census.target_at[hops["source"], parents["target"]] + parents["start"]
    made_shift = np.where(from_token, 0, parent_entry - parent_place)[made]
    landing_shift = first_landing - census.target_at[:, rank]

    rows = int(choices.sum())
    sections = _sections(entries * top_k, entries, entries, rows)
    _, addresses_at, entries_at, by_source_at = (section.start for section in sections)
    by_expert = _starts(choices.T.ravel()).reshape(choices.T.shape).T  # [sources, local experts]
    by_source = _starts(choices.ravel()).reshape(choices.shape)
    in_manifest = choices_at[:, None] + by_source - by_source[:, :1]
    leaves_from = layout.leaves_from
    runs = stack_records(
        RUN,
        [
            (hops["rows"][made], leaves_from[made], made_shift * top_k, 0, made_at),
            (
                hops["rows"][forwarded],
                leaves_from[forwarded],
                parent_entry[forwarded] * top_k,
                top_k,
                NO_INDEX,
            ),
            (choices, by_expert, landing_shift[:, None] * top_k, 0, in_manifest),
            (items["rows"], items["address"], addresses_at + item_at[:-1], 1, NO_INDEX),
            (items["rows"], items["entry"], entries_at + item_at[:-1], 1, NO_INDEX),
            (choices, by_source, by_source_at + by_expert, 1, NO_INDEX),
        ],
    )
    return Blueprint(manifest, manifest_sent, manifest_received, runs, sections, steps)


def _starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def _by_peer(
    first: np.ndarray, peers: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """Group stretches by peer: one of length `first[p]` for each, then the others in order.

    Returns where each stretch begins, and each peer's total.
    """
    peers, lengths = np.append(np.arange(len(first)), peers), np.append(first, lengths)
    order = np.argsort(peers, kind="stable")
    at = np.empty_like(lengths)
    at[order] = _starts(lengths[order])
    return at, np.diff(at[: len(first)], append=lengths.sum()).tolist()


def _sections(*lengths: int) -> list[slice]:
    """Stretches of one tensor, each on a 16-byte boundary."""
    sections, at = [], 0
    for length in lengths:
        sections.append(slice(at, at + length))
        at += length + -length % 4
    return sections
