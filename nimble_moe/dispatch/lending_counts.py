"""The count gather of a Dispatcher with spare slots, which also decides the call's loans.

Its records are those of counts.py, with three additions. They give the source's number of tokens,
and its rows for every expert of the group, so every rank can plan all loans. And they end with the
bitmaps of the experts of each node that the receiver gets lists for, so it can count those lists
again under the loans. That takes no further collective and no further host sync.

A record's length is fixed, so bitmaps have room for a certain number of tokens. If a source has
more, as in a job's first call, all ranks see that, lengthen the bitmaps and gather once more. The
loans are the same either way.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels import Kernels
from nimble_kernels.mark_tokens import WORD_BITS
from nimble_kernels.pack_counts import SUMMARY_LENGTH
from nimble_kernels.reassign_choices import RANGE_COLUMNS
from nimble_kernels.tables import upload
from nimble_moe.dispatch.counts import TokenCounter, TokenCounts
from nimble_moe.dispatch.lent_rows import TokenBitmaps, apply_loans
from nimble_moe.group.metadata_exchange import HEADER_LENGTH, MetadataExchange
from nimble_moe.planning.jit import compiled
from nimble_moe.planning.loans import LoanPlanner, Loans
from nimble_moe.planning.token_planner import TokenPlanner

_FIRST_WORDS = 2  # the length of a bitmap until a call needs more


class _BitmapLayout(NamedTuple):
    """Where the bitmaps are in one kind of count gather."""

    # [all records' entries] int32 on the device: each entry's index in the plain records and the
    # bitmaps, end to end.
    order: Tensor
    received_at: np.ndarray  # `TokenBitmaps.at`


class LendingCounter(TokenCounter):
    """A TokenCounter whose gather also tells every rank what it needs to lend experts.

    Args:
        spare_experts: each rank's spare slots. The other arguments are those of TokenCounter.

    Attributes:
        with_slots: counts the tokens once some of them go to spare slots.
    """

    sends_all_experts = True

    def __init__(
        self,
        planner: TokenPlanner,
        rank: int,
        num_experts: int,
        device: torch.device,
        spare_experts: int,
    ) -> None:
        super().__init__(planner, rank, num_experts, device)
        self._spare_experts = spare_experts
        num_slots = num_experts + planner.fabric.size * spare_experts
        self.with_slots = TokenCounter(planner, rank, num_slots, device)
        self._plain_layouts = dict(self._layouts)
        self._bitmap_layouts: dict[bool, _BitmapLayout] = {}
        self._resize_bitmaps(_FIRST_WORDS)

    def count(
        self, kernels: Kernels, expert_ids: Tensor, header: list[int], gather_all: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Do what `TokenCounter.count` does, and add the bitmaps to the records."""
        self._prefix[-1] = expert_ids.shape[0]
        packed, places, rows_before = super().count(kernels, expert_ids, header, gather_all)
        bitmaps = kernels.mark_tokens(expert_ids, self._num_experts, self._num_words)
        order = self._bitmap_layouts[gather_all].order
        return torch.cat([packed, bitmaps.view(-1)]).index_select(0, order), places, rows_before

    def exchange(
        self, metadata: MetadataExchange, kernels: Kernels, expert_ids: Tensor, gather_all: bool
    ) -> TokenCounts:
        """Do what `TokenCounter.exchange` does, twice if a source's tokens outgrow the bitmaps."""
        counts = super().exchange(metadata, kernels, expert_ids, gather_all)
        starts = self._layouts[gather_all].record_starts
        max_tokens = counts.block_counts.ends[starts + (len(self._prefix) - 1)].max()
        if max_tokens <= self._num_words * WORD_BITS:
            return counts
        # Growing by at least a quarter makes repeats rare, even if batches keep growing.
        self._resize_bitmaps(max(-(-int(max_tokens) // WORD_BITS), self._num_words * 5 // 4))
        return super().exchange(metadata, kernels, expert_ids, gather_all)

    def lend(
        self, planner: LoanPlanner, kernels: Kernels, expert_ids: Tensor, counts: TokenCounts
    ) -> tuple[Loans, Tensor, TokenCounts]:
        """Plan the loans of a call whose counts have been gathered, and count again under them.

        It does not communicate, and has no host sync.

        Args:
            planner: the loan planner for the call's shapes.
            kernels: the implementation to launch.
            expert_ids: [T, K] int64, all in range.
            counts: what `exchange` has just returned. Its lists are changed in place.

        Returns:
            The loans, and the ids and the counts to dispatch by. If there are any loans, these are
            `with_slots`'s.
        """
        gather_all = counts.rows_by_source is not None
        received, starts = counts.block_counts.ends, self._layouts[gather_all].record_starts
        num_tokens, rows, rows_per_expert = read_loads(
            received, starts, len(self._prefix), self._num_experts
        )
        loans = planner.plan(rows_per_expert)
        if not len(loans.table):
            return loans, expert_ids, counts

        at = self._bitmap_layouts[gather_all].received_at
        bitmaps = TokenBitmaps(received, at, self._num_words, num_tokens, rows)
        first_rows, per_expert, ranges = apply_loans(
            loans.table, bitmaps, counts.block_counts, self._rank, self._spare_experts
        )
        new_ids, places, rows_before = self._count_with_slots(kernels, expert_ids, ranges)
        new_counts = counts._replace(
            tokens_per_expert=per_expert,
            first_rows=first_rows,
            places=places,
            rows_before=rows_before,
        )
        return loans, new_ids, new_counts

    def compile_kernels(self, kernels: Kernels, expert_ids: Tensor) -> None:
        """Launch the kernels that only a call with loans needs, on ids [T, K] that are all -1."""
        self._count_with_slots(kernels, expert_ids, np.zeros((1, RANGE_COLUMNS), np.int32))

    def _count_with_slots(
        self, kernels: Kernels, expert_ids: Tensor, ranges: np.ndarray
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the ids with the lent choices reassigned, and their `places` and `rows_before`."""
        new_ids = kernels.reassign_choices(
            expert_ids, upload(ranges, self._device), self._num_local_experts, self._spare_experts
        )
        _, places, rows_before = self.with_slots.count(kernels, new_ids, [0] * HEADER_LENGTH, True)
        return new_ids, places, rows_before

    def _resize_bitmaps(self, num_words: int) -> None:
        """Lay out both kinds of gather for bitmaps of this length."""
        self._num_words = num_words
        per_gpu = self._num_local_experts * num_words
        ranks = range(self._planner.fabric.size)
        for gather_all, plain in self._plain_layouts.items():
            if gather_all:
                sent, received = [np.array(ranks)], [np.array(ranks)] * len(ranks)
            else:
                sent = [self._gpus_needed(self._rank, peer) for peer in ranks]
                received = [self._gpus_needed(peer, self._rank) for peer in ranks]

            plain_entries = np.split(np.arange(plain.records.length), np.cumsum(plain.send_splits))
            first_words = [plain.records.length + gpus * per_gpu for gpus in sent]
            records = [
                np.append(entries, firsts[:, None] + np.arange(per_gpu))
                for entries, firsts in zip(plain_entries, first_words, strict=False)
            ]
            lengths = np.add(plain.receive_splits, [len(gpus) * per_gpu for gpus in received])
            starts = lengths.cumsum() - lengths
            received_at = np.full((len(ranks), len(ranks)), -1, np.int32)
            for source, gpus in enumerate(received):
                first_word = starts[source] + plain.receive_splits[source]
                received_at[source, gpus] = first_word + np.arange(len(gpus)) * per_gpu

            shifts = (starts - plain.record_starts).astype(np.int32)[:, None]
            self._layouts[gather_all] = plain._replace(
                send_splits=[len(record) for record in records],
                receive_splits=lengths.tolist(),
                record_starts=starts,
                list_starts=plain.list_starts + shifts * (plain.list_starts >= 0),
            )
            order = self._to_device(np.concatenate(records))
            self._bitmap_layouts[gather_all] = _BitmapLayout(order, received_at)

    def _gpus_needed(self, source: int, rank: int) -> np.ndarray:
        """Return the GPUs whose bitmaps a source sends to a rank: whole nodes, in order."""
        node_of = self._planner.rails.node_of
        targets = self._planner.lists_needed(source, rank)
        return np.flatnonzero(np.isin(node_of, node_of[targets[targets < len(node_of)]]))


@compiled
def read_loads(
    received: np.ndarray, record_starts: np.ndarray, prefix_length: int, num_experts: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Read what only a LendingCounter's records hold, apart from the bitmaps.

    Args:
        received: flat int32, all sources' records.
        record_starts: [ranks] int64, where each record starts.
        prefix_length: the entries of a record before its summary.
        num_experts: the experts of the whole group.

    Returns:
        `num_tokens` and `rows` as in a TokenBitmaps, and each expert's rows, [experts] int64.
    """
    num_tokens = np.empty(len(record_starts), np.int32)
    rows = np.empty((len(record_starts), num_experts), np.int32)
    rows_per_expert = np.zeros(num_experts, np.int64)
    for source, start in enumerate(record_starts):
        num_tokens[source] = received[start + prefix_length - 1]
        for expert in range(num_experts):
            rows[source, expert] = received[start + prefix_length + SUMMARY_LENGTH + expert]
            rows_per_expert[expert] += rows[source, expert]
    return num_tokens, rows, rows_per_expert
