"""Works out which rows a loan takes, and counts each GPU's rows again under the loans.

A loan of n rows takes the borrower's own rows for the expert first, since those then stay on their
GPU, and then the rows of the following ranks. Of each source it takes the first rows that are left,
in the shuffled order. So it is one range of positions at each source.

The source gives those choices the spare slot's id (see reassign_choices.py). The receivers find the
same ranges in the source's bitmaps (see mark_tokens.py). The union of a GPU's ranges and of what
its own experts keep is the GPU's new list. A node's list does not change, as loans stay inside it.

A token may name one expert twice, and a bitmap cannot show which one did. So a source's rows for
such an expert are never divided: the first loan that would take any takes them all.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from nimble_kernels.mark_tokens import WORD_BITS
from nimble_kernels.reassign_choices import (
    END_POSITION,
    FIRST_POSITION,
    RANGE_COLUMNS,
    RANGE_EXPERT,
    SLOT_ID,
)
from nimble_moe.planning.jit import compiled, inlined, inner
from nimble_moe.planning.loans import BORROWER, EXPERT, ROWS, SLOT
from nimble_moe.planning.token_blocks import BlockCounts

_WORD_MASK = (1 << WORD_BITS) - 1
# The last axis of the cuts: where a loan's range at one source starts and ends.
_FIRST_ROW, _END_ROW, _FIRST_BIT, _END_BIT = range(4)


class TokenBitmaps(NamedTuple):
    """What one rank knows of the sources' single tokens after the count gather.

    Attributes:
        words: flat int32, which holds the bitmaps.
        at: [sources, ranks] int32, the offset in `words` of the bitmaps of a rank's experts, or -1
            if they are unknown.
        num_words: the length of one bitmap.
        num_tokens: [sources] int32.
        rows: [sources, experts] int32, the rows that each source has for each expert.
    """

    words: np.ndarray
    at: np.ndarray
    num_words: int
    num_tokens: np.ndarray
    rows: np.ndarray


@compiled
def apply_loans(
    loans: np.ndarray, bitmaps: TokenBitmaps, counts: BlockCounts, rank: int, spare_experts: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Change the lenders' and the borrowers' lists in `counts`, and lay out one rank's rows.

    Args:
        loans: [loans, 4] int64, a `Loans.table`.
        bitmaps: must cover the whole node of every GPU whose list is known.
        counts: the lists that the rank received. They are changed in place.
        rank: this rank.
        spare_experts: each rank's spare slots.

    Returns:
        The rank's `first_rows` and `tokens_per_expert` as in a TokenCounts, with the spare slots
        after its experts, and the [loans, 4] int32 ranges for its reassign_choices.
    """
    num_ranks, num_experts = bitmaps.rows.shape
    num_local = num_experts // num_ranks
    cuts = np.zeros((len(loans), num_ranks, 4), np.int64)
    last_loan = np.full(num_experts, -1)  # of each expert
    slot_loan = np.full((num_ranks, spare_experts), -1)
    is_changed = np.full(num_ranks, 0)
    for i, loan in enumerate(loans):
        _take_rows(loan, bitmaps.rows, cuts, i, last_loan[loan[EXPERT]])
        last_loan[loan[EXPERT]] = slot_loan[loan[BORROWER], loan[SLOT]] = i
        is_changed[loan[EXPERT] // num_local] = is_changed[loan[BORROWER]] = 1

    union = np.empty(bitmaps.num_words, np.int32)
    block_ends = np.empty(counts.blocks, np.int64)
    for source in range(num_ranks):
        for block in range(counts.blocks):
            block_ends[block] = (block + 1) * bitmaps.num_tokens[source] // counts.blocks
        for i, loan in enumerate(loans):
            if bitmaps.at[source, loan[BORROWER]] >= 0:
                _find_bits(bitmaps, source, loan[EXPERT], cuts[i, source])
        for gpu in range(num_ranks):
            if is_changed[gpu] and counts.at[source, gpu] >= 0:
                _mark_gpu(union, bitmaps, source, gpu, (loans, cuts, last_loan, slot_loan))
                _count_blocks(union, block_ends, counts.ends[counts.at[source, gpu] :])

    num_slots = num_local + spare_experts
    first_rows = np.empty(num_ranks * num_slots, np.int32)
    tokens_per_expert = np.zeros(num_slots, np.int64)
    next_row = 0
    for slot in range(num_slots):
        is_own = slot < num_local
        expert = rank * num_local + slot
        i = last_loan[expert] if is_own else slot_loan[rank, slot - num_local]
        for source in range(num_ranks):
            num_rows = int64(bitmaps.rows[source, expert]) if is_own else 0
            if i >= 0:
                cut = cuts[i, source]
                num_rows += -cut[_END_ROW] if is_own else cut[_END_ROW] - cut[_FIRST_ROW]
            first_rows[source * num_slots + slot] = next_row
            next_row += num_rows
            tokens_per_expert[slot] += num_rows

    ranges = np.empty((len(loans), RANGE_COLUMNS), np.int32)
    for i, loan in enumerate(loans):
        ranges[i, RANGE_EXPERT] = loan[EXPERT]
        ranges[i, FIRST_POSITION] = cuts[i, rank, _FIRST_BIT]
        ranges[i, END_POSITION] = cuts[i, rank, _END_BIT]
        ranges[i, SLOT_ID] = loan[BORROWER] * num_slots + num_local + loan[SLOT]
    return first_rows, tokens_per_expert, ranges


@inner
def _take_rows(loan: np.ndarray, rows: np.ndarray, cuts: np.ndarray, i: int, previous: int) -> None:
    """Set the rows of loan `i` at each source. They follow those of the expert's previous loan."""
    wanted = loan[ROWS]
    for distance in range(len(rows)):
        source = (loan[BORROWER] + distance) % len(rows)
        first = cuts[previous, source, _END_ROW] if previous >= 0 else 0
        taken = min(wanted, rows[source, loan[EXPERT]] - first)
        cuts[i, source, _FIRST_ROW], cuts[i, source, _END_ROW] = first, first + taken
        wanted -= taken


@inner
def _find_bits(bitmaps: TokenBitmaps, source: int, expert: int, cut: np.ndarray) -> None:
    """Turn both ends of a cut from rows into positions, and move them if rows cannot be divided."""
    num_rows, num_tokens = bitmaps.rows[source, expert], int64(bitmaps.num_tokens[source])
    bitmap = bitmaps.words[_offset(bitmaps, source, expert) :]
    for side in range(2):
        row, position = cut[_FIRST_ROW + side], 0
        if 0 < row < num_rows and _bits_before(bitmap, num_tokens) == num_rows:
            while row >= _popcount(bitmap[position // WORD_BITS]):
                row -= _popcount(bitmap[position // WORD_BITS])
                position += WORD_BITS
            while row:
                row -= bitmap[position // WORD_BITS] >> position % WORD_BITS & 1
                position += 1
        elif row:
            cut[_FIRST_ROW + side], position = num_rows, num_tokens
        cut[_FIRST_BIT + side] = position


@inner
def _mark_gpu(union: np.ndarray, bitmaps: TokenBitmaps, source: int, gpu: int, lent: tuple) -> None:
    """Make `union` the bitmap of a source's tokens for a GPU's experts and spare slots."""
    loans, cuts, last_loan, slot_loan = lent
    num_local = len(last_loan) // len(slot_loan)
    for word in range(len(union)):
        union[word] = 0
    for expert in range(gpu * num_local, (gpu + 1) * num_local):
        first = cuts[last_loan[expert], source, _END_BIT] if last_loan[expert] >= 0 else 0
        bitmap = bitmaps.words[_offset(bitmaps, source, expert) :]
        _add_bits(union, bitmap, first, int64(bitmaps.num_tokens[source]))
    for i in slot_loan[gpu]:
        if i >= 0:
            bitmap = bitmaps.words[_offset(bitmaps, source, loans[i, EXPERT]) :]
            _add_bits(union, bitmap, cuts[i, source, _FIRST_BIT], cuts[i, source, _END_BIT])


@inner
def _add_bits(union: np.ndarray, bitmap: np.ndarray, first: int, end: int) -> None:
    """Set the bits of `union` that are set in `bitmap`, from `first` up to `end`."""
    if first >= end:
        return
    first_word, last_word = first // WORD_BITS, (end - 1) // WORD_BITS
    first_mask, last_mask = -1 << first % WORD_BITS, (2 << (end - 1) % WORD_BITS) - 1
    if first_word == last_word:
        union[first_word] |= bitmap[first_word] & first_mask & last_mask
        return
    union[first_word] |= bitmap[first_word] & first_mask
    union[last_word] |= bitmap[last_word] & last_mask
    inner_union, inner_bitmap = union[first_word + 1 : last_word], bitmap[first_word + 1 :]
    for word in range(len(inner_union)):
        inner_union[word] |= inner_bitmap[word]


@inner
def _count_blocks(union: np.ndarray, block_ends: np.ndarray, totals: np.ndarray) -> None:
    """Write into `totals` how many bits of `union` are set before the end of each block."""
    word = total = 0
    for block, end in enumerate(block_ends):
        while (word + 1) * WORD_BITS <= end:
            total += _popcount(union[word])
            word += 1
        totals[block] = total
        if word * WORD_BITS < end:
            totals[block] += _popcount(union[word] & (1 << end - word * WORD_BITS) - 1)


@inlined
def _offset(bitmaps: TokenBitmaps, source: int, expert: int) -> int:
    """Return where a source's bitmap for an expert starts in `bitmaps.words`."""
    num_local = bitmaps.rows.shape[1] // len(bitmaps.rows)
    return bitmaps.at[source, expert // num_local] + expert % num_local * bitmaps.num_words


@inlined
def _bits_before(bitmap: np.ndarray, end: int) -> int:
    total = 0
    for word in range(end // WORD_BITS):
        total += _popcount(bitmap[word])
    if end % WORD_BITS:
        total += _popcount(bitmap[end // WORD_BITS] & (1 << end % WORD_BITS) - 1)
    return total


@inlined
def _popcount(word: int) -> int:
    """Count the set bits of a word. numba has no `int.bit_count`, so they are added in pairs."""
    bits = int64(word) & _WORD_MASK
    bits -= bits >> 1 & 0x55555555
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return ((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24 & 0xFF
