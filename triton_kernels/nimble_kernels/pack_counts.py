"""Writes a rank's counts as the records that it sends in the count gather, one for each peer.

The records are built on the device, so the host need not wait for the counts before the gather.
A record is a run of int32 with four parts:

    header    copied from the host
    summary   three numbers for each of a few sets of lists, such as "all other GPUs": first the
              total rows of each set, then the rows of each set's longest list, and then how many
              of each set's lists are not empty
    experts   the total rows of some consecutive experts
    lists     for some of the targets' lists, the running total at the end of each block

count_routes.py explains lists, targets and blocks.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from nimble_kernels.compiler import tl, triton

SUMMARY_SETS = 5  # the kernel has room for 8
SUMMARY_LENGTH = 3 * SUMMARY_SETS
_MAX_TILE_COUNTS = 2048  # the counts that a program loads at a time
_MAX_TILE_LISTS = 64


class RecordSpec(NamedTuple):
    """Which counts go into each record. It is the same in every call.

    Attributes:
        starts: [records + 1, 3] int32. For each record: its offset in the output, its first entry
            of `lists`, and its first expert. The last row has the ends of the first two columns.
        lists: [any] int32, the lists of all records, end to end.
        sets: [all lists] int32. Bit i says that the list belongs to set i of the summary.
        experts: The number of experts in each record.
        length: The number of int32 in all records together.
    """

    starts: Tensor
    lists: Tensor
    sets: Tensor
    experts: int
    length: int


@triton.jit
def _load_counts(
    counts: tl.tensor, lists: tl.tensor, mask: tl.tensor, NUM_BLOCKS: tl.constexpr
) -> tl.tensor:
    """Return `counts[lists, :]`, with zeros for the lists outside `mask`."""
    offsets = lists[:, None] * NUM_BLOCKS + tl.arange(0, NUM_BLOCKS)[None, :]
    return tl.load(counts + offsets, mask=mask[:, None], other=0)


@triton.jit
def _pack_counts(
    counts: tl.tensor,  # [all lists, blocks] int32
    header: tl.tensor,  # [HEADER_LENGTH] int32
    starts: tl.tensor,  # [records + 1, 3] int32
    lists: tl.tensor,  # [any] int32
    sets: tl.tensor,  # [all lists] int32
    packed: tl.tensor,  # [any] int32, written
    rows_before: tl.tensor,  # [all lists, blocks] int32, written
    NUM_RECORDS: tl.constexpr,
    HEADER_LENGTH: tl.constexpr,
    NUM_SETS: tl.constexpr,
    RECORD_EXPERTS: tl.constexpr,
    NUM_LISTS: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the records. The grid is (records + 1,).

    Each program writes one record, except for its summary. The extra program reads every list, and
    writes `rows_before` and the summary of all records.
    """
    record = tl.program_id(0)
    tile = tl.arange(0, TILE)
    blocks = tl.arange(0, NUM_BLOCKS)[None, :]
    if record < NUM_RECORDS:
        out = packed + tl.load(starts + record * 3)
        for first in range(0, HEADER_LENGTH, TILE):
            i = first + tile
            tl.store(out + i, tl.load(header + i, mask=i < HEADER_LENGTH), mask=i < HEADER_LENGTH)
        out += HEADER_LENGTH + 3 * NUM_SETS

        first_expert = tl.load(starts + record * 3 + 2)
        for first in range(0, RECORD_EXPERTS, TILE):
            i = first + tile
            expert_counts = _load_counts(counts, first_expert + i, i < RECORD_EXPERTS, NUM_BLOCKS)
            totals = tl.sum(expert_counts, axis=1)
            tl.store(out + i, totals, mask=i < RECORD_EXPERTS)
        out += RECORD_EXPERTS

        entry = tl.load(starts + record * 3 + 1)
        end_entry = tl.load(starts + record * 3 + 4)  # the next record's first entry
        while entry < end_entry:
            entry_mask = entry + tile < end_entry
            record_lists = tl.load(lists + entry + tile, mask=entry_mask, other=0)
            running = tl.cumsum(_load_counts(counts, record_lists, entry_mask, NUM_BLOCKS), axis=1)
            tl.store(out + tile[:, None] * NUM_BLOCKS + blocks, running, mask=entry_mask[:, None])
            entry += TILE
            out += TILE * NUM_BLOCKS
    else:
        set_ids = tl.arange(0, 8)
        total_rows = set_ids * 0
        longest = set_ids * 0
        non_empty = set_ids * 0
        for first in range(0, NUM_LISTS, TILE):
            i = first + tile
            added = _load_counts(counts, i, i < NUM_LISTS, NUM_BLOCKS)
            earlier = tl.cumsum(added, axis=1) - added
            cells = rows_before + i[:, None] * NUM_BLOCKS + blocks
            tl.store(cells, earlier, mask=(i < NUM_LISTS)[:, None])
            set_bits = tl.load(sets + i, mask=i < NUM_LISTS, other=0)
            is_member = (set_bits[:, None] >> set_ids[None, :]) & 1
            lengths = tl.sum(added, axis=1)[:, None] * is_member
            total_rows += tl.sum(lengths, axis=0)
            longest = tl.maximum(longest, tl.max(lengths, axis=0))
            non_empty += tl.sum((lengths > 0).to(tl.int32), axis=0)

        for first in range(0, NUM_RECORDS, TILE):
            i = first + tile
            offsets = tl.load(starts + i * 3, mask=i < NUM_RECORDS, other=0)
            summary = packed + offsets[:, None] + HEADER_LENGTH + set_ids[None, :]
            mask = (i < NUM_RECORDS)[:, None] & (set_ids < NUM_SETS)[None, :]
            tl.store(summary, total_rows[None, :], mask=mask)
            tl.store(summary + NUM_SETS, longest[None, :], mask=mask)
            tl.store(summary + 2 * NUM_SETS, non_empty[None, :], mask=mask)


def pack_counts(counts: Tensor, header: Tensor, records: RecordSpec) -> tuple[Tensor, Tensor]:
    """Write this rank's records for the count gather.

    Args:
        counts: [lists, blocks] int32, from count_routes. `blocks` is a power of two.
        header: [any] int32, with which every record begins.
        records: Which counts go into each record.

    Returns:
        packed: [records.length] int32, the records end to end.
        rows_before: [lists, blocks] int32, the rows that each list has before each block.
    """
    num_lists, num_blocks = counts.shape
    num_records = records.starts.shape[0] - 1
    packed = counts.new_empty(records.length)
    rows_before = torch.empty_like(counts)
    _pack_counts[num_records + 1,](
        counts,
        header,
        records.starts,
        records.lists,
        records.sets,
        packed,
        rows_before,
        num_records,
        header.shape[0],
        SUMMARY_SETS,
        records.experts,
        num_lists,
        num_blocks,
        min(_MAX_TILE_COUNTS // num_blocks, _MAX_TILE_LISTS),
    )
    return packed, rows_before


def pack_counts_reference(
    counts: Tensor, header: Tensor, records: RecordSpec
) -> tuple[Tensor, Tensor]:
    """Do what `pack_counts` does, in plain torch."""
    running = counts.cumsum(1, dtype=torch.int32)
    totals = running[:, -1]
    set_ids = torch.arange(SUMMARY_SETS, device=counts.device)
    lengths = totals * (records.sets >> set_ids[:, None] & 1)
    summary = torch.cat([lengths.sum(1), lengths.amax(1), (lengths > 0).sum(1)]).int()
    parts = []
    for (_, first_entry, first_expert), (_, end_entry, _) in pairwise(records.starts.tolist()):
        expert_totals = totals[first_expert : first_expert + records.experts]
        list_totals = running[records.lists[first_entry:end_entry]].flatten()
        parts += [header, summary, expert_totals, list_totals]
    return torch.cat(parts), running - counts
