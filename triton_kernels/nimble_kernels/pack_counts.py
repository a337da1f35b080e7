"""Turn a rank's counts into the records that it sends in the count exchange, one for each peer.

A record is int32: the host's header, a summary, the totals of some experts, and then the running
totals of some target lists, one for each block. The summary describes a few sets of lists. It has
each set's rows, then the rows of each set's longest list, then each set's lists that are not empty.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from nimble_kernels.compiler import tl, triton

SETS = 5
SUMMARY = 3 * SETS
_CELLS = 2048  # counts that a program takes at a time


class Records(NamedTuple):
    """What each record holds. It is the same in every call."""

    # [records + 1, 3] int32: a record's offset, its first entry of `lists`, and its first expert.
    # The last row has the ends of the first two.
    starts: Tensor
    lists: Tensor  # int32: the lists of all records, end to end
    sets: Tensor  # [all lists] int32: bit i says that the list is in set i
    experts: int  # in a record
    length: int  # of all records


@triton.jit
def _load_counts(
    counts: tl.tensor, lists: tl.tensor, inside: tl.tensor, BLOCKS: tl.constexpr
) -> tl.tensor:
    cells = lists[:, None] * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    return tl.load(counts + cells, mask=inside[:, None], other=0)


@triton.jit
def _pack_counts(
    counts: tl.tensor,
    header: tl.tensor,
    starts: tl.tensor,
    lists: tl.tensor,
    sets: tl.tensor,
    packed: tl.tensor,
    before: tl.tensor,
    RECORDS: tl.constexpr,
    HEADER: tl.constexpr,
    SETS: tl.constexpr,
    EXPERTS: tl.constexpr,
    LISTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    record, tile, blocks = tl.program_id(0), tl.arange(0, TILE), tl.arange(0, BLOCKS)[None, :]
    if record < RECORDS:
        out = packed + tl.load(starts + record * 3)
        for first in range(0, HEADER, TILE):
            i = first + tile
            tl.store(out + i, tl.load(header + i, mask=i < HEADER), mask=i < HEADER)
        out += HEADER + 3 * SETS
        first_expert = tl.load(starts + record * 3 + 2)
        for first in range(0, EXPERTS, TILE):
            i = first + tile
            totals = tl.sum(_load_counts(counts, first_expert + i, i < EXPERTS, BLOCKS), axis=1)
            tl.store(out + i, totals, mask=i < EXPERTS)
        out += EXPERTS
        entry, end = tl.load(starts + record * 3 + 1), tl.load(starts + record * 3 + 4)
        while entry < end:
            listed = entry + tile < end
            chosen = tl.load(lists + entry + tile, mask=listed, other=0)
            ends = tl.cumsum(_load_counts(counts, chosen, listed, BLOCKS), axis=1)
            tl.store(out + tile[:, None] * BLOCKS + blocks, ends, mask=listed[:, None])
            entry += TILE
            out += TILE * BLOCKS
    else:  # one more program reads every list, for `before` and for the summary of all records
        bits = tl.arange(0, 8)
        rows, longest, used = bits * 0, bits * 0, bits * 0
        for first in range(0, LISTS, TILE):
            i = first + tile
            added = _load_counts(counts, i, i < LISTS, BLOCKS)
            earlier = tl.cumsum(added, axis=1) - added
            tl.store(before + i[:, None] * BLOCKS + blocks, earlier, mask=(i < LISTS)[:, None])
            member = (tl.load(sets + i, mask=i < LISTS, other=0)[:, None] >> bits[None, :]) & 1
            lengths = tl.sum(added, axis=1)[:, None] * member
            rows += tl.sum(lengths, axis=0)
            longest = tl.maximum(longest, tl.max(lengths, axis=0))
            used += tl.sum((lengths > 0).to(tl.int32), axis=0)
        for first in range(0, RECORDS, TILE):
            i = first + tile
            offsets = tl.load(starts + i * 3, mask=i < RECORDS, other=0)
            summary = packed + offsets[:, None] + HEADER + bits[None, :]
            wanted = (i < RECORDS)[:, None] & (bits < SETS)[None, :]
            tl.store(summary, rows[None, :], mask=wanted)
            tl.store(summary + SETS, longest[None, :], mask=wanted)
            tl.store(summary + 2 * SETS, used[None, :], mask=wanted)


def pack_counts(counts: Tensor, header: Tensor, records: Records) -> tuple[Tensor, Tensor]:
    """Write the records.

    Args:
        counts: [lists, blocks] int32, from count_routes. `blocks` is a power of two.
        header: [any] int32, with which every record begins.
        records: what each record holds.

    Returns:
        packed: [records.length] int32, the records end to end.
        before: [lists, blocks] int32, the rows of each list before each block.
    """
    (size, blocks), count = counts.shape, records.starts.shape[0] - 1
    packed, before = counts.new_empty(records.length), torch.empty_like(counts)
    sizes = count, header.shape[0], SETS, records.experts, size, blocks, min(_CELLS // blocks, 64)
    _pack_counts[count + 1,](counts, header, *records[:3], packed, before, *sizes)
    return packed, before


def pack_counts_reference(
    counts: Tensor, header: Tensor, records: Records
) -> tuple[Tensor, Tensor]:
    ends = counts.cumsum(1, dtype=torch.int32)
    totals, bits = ends[:, -1], torch.arange(SETS, device=counts.device)
    lengths = totals * (records.sets >> bits[:, None] & 1)
    summary = torch.cat([lengths.sum(1), lengths.amax(1), (lengths > 0).sum(1)]).int()
    parts, starts = [], records.starts.tolist()
    for (_, first, expert), (_, end, _) in pairwise(starts):
        of_experts = totals[expert : expert + records.experts]
        parts += [header, summary, of_experts, ends[records.lists[first:end]].flatten()]
    return torch.cat(parts), ends - counts
