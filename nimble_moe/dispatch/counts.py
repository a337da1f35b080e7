"""Counts this rank's tokens, and runs the count gather: the one host sync of a dispatch.

A rank counts its tokens in *lists*: one for each expert, and one for each *target*, which is a GPU
or a node. It then sends every rank one int32 *record*. In an ordinary call, the record has only the
lists that concern the receiver's node, so what a rank receives grows in proportion to the group's
size. Some calls gather all counts instead, for the cost model, the planner and the traffic metrics.

Example: ranks 0 and 1 are one node, and ranks 2 and 3 are another. There are 8 experts and 128
blocks. In an ordinary call, rank 0 sends this record to rank 2, which holds experts 4 and 5:

    entries          part
    HEADER_LENGTH    the metadata header: a checksum, error flags and the link report
    2                the rows that rank 0's experts received in the previous call, for the metrics
    SUMMARY_LENGTH   the sizes of rank 0's lists, from which every rank estimates the memory needed
    2                the rows that rank 0 has for expert 4, and for expert 5
    3 * 128          rank 0's lists for GPU 2, GPU 3 and their node: each block's running total

When all counts are gathered, the last two parts cover all 8 experts and all 6 targets, and every
rank gets the same record.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels import Kernels
from nimble_kernels.count_routes import EXPERT, GPU, NODE, TokenLists, token_stride
from nimble_kernels.fill_slots import OWN_GPU, SEGMENT_HEAD, SlotInputs
from nimble_kernels.pack_counts import SUMMARY_LENGTH, SUMMARY_SETS, RecordSpec
from nimble_kernels.tables import as_matrix, download, stack_records, upload
from nimble_moe.group.metadata_exchange import HEADER_LENGTH, MetadataExchange
from nimble_moe.planning.jit import compiled
from nimble_moe.planning.token_blocks import BlockCounts
from nimble_moe.planning.token_planner import TokenPlanner

# One row of `TokenLists.ranges`.
_KEY_RANGE = np.dtype([(name, np.int32) for name in ("start", "end", "level", "distinct")])


class TokenCounts(NamedTuple):
    """The result of one count gather."""

    block_counts: BlockCounts  # the lists that this rank received, and all sources' summaries
    tokens_per_expert: np.ndarray  # [local experts] int64
    # [ranks * local experts] int32, by source and then expert: where the source's rows for that
    # expert start in the dispatch's output. The output is ordered by expert and then source, so if
    # two sources have [3, 1] and [2, 4] rows for the two local experts, this is [0, 5, 3, 6].
    first_rows: np.ndarray
    previous_load: np.ndarray  # [experts] int64: all ranks' `tokens_per_expert` one call earlier
    rows_by_source: np.ndarray | None  # [ranks, experts] int32, if all counts were gathered
    places: Tensor  # [3, T, K] int32 on the device, from count_routes
    rows_before: Tensor  # [lists, blocks] int32 on the device, from pack_counts


class _RecordLayout(NamedTuple):
    """The layout of one kind of count gather. It is the same in every call."""

    records: RecordSpec  # tells pack_counts what to put in the records that this rank sends
    send_splits: list[int]  # the length of each record that this rank sends
    receive_splits: list[int]  # the length of each source's record for this rank
    record_starts: np.ndarray  # [ranks] int64: where each source's record starts in the result
    list_starts: np.ndarray  # [ranks, targets] int32: where each list starts in it, or -1 if absent


class TokenCounter:
    """Counts one rank's tokens. All layers with the same number of experts share one.

    Args:
        planner: the group's, which knows the nodes and the counts that each rank needs.
        rank: this rank, within the group.
        num_experts: the experts of the whole group.
        device: where the expert ids will be.

    Attributes:
        lists: tells count_routes which experts belong to each list.
    """

    # Whether every record has the rows of all experts, and an entry for the number of tokens.
    sends_all_experts = False

    def __init__(
        self, planner: TokenPlanner, rank: int, num_experts: int, device: torch.device
    ) -> None:
        self._planner = planner
        self._rank = rank
        self._device = device
        self._num_experts = num_experts
        self._num_local_experts = num_experts // planner.fabric.size
        # The first two parts of a record, which the host writes.
        self._load_end = HEADER_LENGTH + self._num_local_experts
        self._prefix = np.zeros(self._load_end + self.sends_all_experts, np.int32)
        self.lists = self._make_lists()
        self._gpu_tables = {by_node: self._make_gpu_table(by_node) for by_node in (False, True)}
        self._layouts = {gather_all: self._make_layout(gather_all) for gather_all in (False, True)}
        # Dedup mode sums in the order of the lists' keys, and exact mode in the order of experts.
        is_dedup = planner.config.mode == "dedup"
        self._sum_keys = self.lists.keys if is_dedup else self._to_device(np.arange(num_experts))

    def count(
        self, kernels: Kernels, expert_ids: Tensor, header: list[int], gather_all: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Count this rank's tokens and write its records. This is the local part of `exchange`.

        Args:
            kernels: the implementation to launch.
            expert_ids: [T, K] int64.
            header: the metadata header, with which each record begins.
            gather_all: whether to write one record of all counts, instead of one for each rank.

        Returns:
            The records end to end, flat int32, and `places` and `rows_before` as in a TokenCounts.
        """
        counts, places = kernels.count_routes(expert_ids, self.lists, self._planner.blocks)
        self._prefix[:HEADER_LENGTH] = header
        records = self._layouts[gather_all].records
        packed, rows_before = kernels.pack_counts(
            counts, upload(self._prefix, self._device), records
        )
        return packed, places, rows_before

    def exchange(
        self, metadata: MetadataExchange, kernels: Kernels, expert_ids: Tensor, gather_all: bool
    ) -> TokenCounts:
        """Count this rank's tokens and gather the counts. Collective, and it syncs with the host.

        Args:
            metadata: the facts that the ranks must agree on, and this rank's error if it has one.
            kernels: the implementation to launch.
            expert_ids: [T, K] int64.
            gather_all: whether to gather all counts. It must be the same on all ranks.

        Returns:
            The counts that this rank received.

        Raises:
            NimbleError: on every rank, if any rank has an error or the ranks disagree.
        """
        transport, layout = metadata.transport, self._layouts[gather_all]
        packed, places, rows_before = self.count(kernels, expert_ids, metadata.header(), gather_all)
        if gather_all:
            gathered = transport.gather(packed)
        else:
            gathered = transport.gather_uneven(packed, layout.receive_splits, layout.send_splits)
        received = download(gathered).ravel()

        has_all_experts = gather_all or self.sends_all_experts
        expert_offset = self._rank * self._num_local_experts if has_all_experts else 0
        headers, previous_load, summary, first_rows, per_expert = unpack_records(
            received,
            layout.record_starts,
            self._num_local_experts,
            len(self._prefix),
            expert_offset,
        )
        metadata.check(headers)
        self._prefix[HEADER_LENGTH : self._load_end] = per_expert  # the next call's previous load

        by_source = None
        if gather_all:
            start = len(self._prefix) + SUMMARY_LENGTH
            by_source = received.reshape(transport.size, -1)[:, start : start + self._num_experts]
        block_counts = BlockCounts(received, layout.list_starts, summary, self._planner.blocks)
        return TokenCounts(
            block_counts, per_expert, first_rows, previous_load, by_source, places, rows_before
        )

    def make_slot_inputs(
        self, expert_ids: Tensor, places: Tensor, rows_before: Tensor, table: Tensor, by_node: bool
    ) -> SlotInputs:
        """Collect the tensors from which the kernels work out where each row goes.

        Args:
            expert_ids: [T, K] int64.
            places: from `count`.
            rows_before: from `count`.
            table: flat int32 on the device, from the schedule builder.
            by_node: whether a token goes once to each other node, instead of to each of its GPUs.

        Returns:
            The argument that scatter_rows takes in a forward dispatch.
        """
        gpus = self._gpu_tables[by_node]
        stride = token_stride(expert_ids.shape[0])
        segment_width = SEGMENT_HEAD + self._planner.rails.members.shape[1]
        return SlotInputs(
            expert_ids, self._sum_keys, places, rows_before, gpus, table, stride, segment_width
        )

    def _make_lists(self) -> TokenLists:
        """Give each expert a key, such that every list is a range of keys."""
        fabric, num_local = self._planner.fabric, self._num_local_experts
        is_dedup = self._planner.config.mode == "dedup"
        own_node = fabric.node_of[self._rank]
        # The GPUs of this rank's node get the first keys, and the other nodes follow in order.
        node_order = np.where(fabric.node_of == own_node, -1, fabric.node_of)
        gpu_order = np.argsort(node_order, kind="stable")
        gpu_first_key = np.argsort(gpu_order) * num_local
        keys = (gpu_first_key[:, None] + np.arange(num_local)).ravel()
        out_of_range_key = self._num_experts
        ranges = [
            (keys, keys + 1, EXPERT, False),
            (out_of_range_key, out_of_range_key + 1, EXPERT, False),
            (gpu_first_key, gpu_first_key + num_local, GPU, is_dedup),
        ]
        if self._planner.by_node:
            node_first_key = np.array([gpu_first_key[ranks[0]] for ranks in fabric.members])
            node_experts = np.array([len(ranks) * num_local for ranks in fabric.members])
            # The lists of this rank's node, and of nodes with one GPU, stay empty.
            has_list = self._planner.rails.target_of >= fabric.size
            has_list[own_node] = False
            node_end_key = node_first_key + np.where(has_list, node_experts, 0)
            ranges.append((node_first_key, node_end_key, NODE, is_dedup))
        table = as_matrix(stack_records(_KEY_RANGE, ranges))
        return TokenLists(self._to_device(keys), upload(table, self._device))

    def _make_gpu_table(self, by_node: bool) -> Tensor:
        """Build `SlotInputs.gpus`, [ranks, 3] int32: how this rank's tokens reach each GPU."""
        rails, num_ranks = self._planner.rails, self._planner.fabric.size
        gpus = np.arange(num_ranks)
        is_local = rails.node_of == rails.node_of[self._rank]
        targets = np.where(is_local, gpus, rails.target_of[rails.node_of]) if by_node else gpus
        targets = np.where(gpus == self._rank, OWN_GPU, targets)
        partial_sums = np.where(is_local, gpus, num_ranks + rails.node_of)
        local_ranks = np.where(is_local, is_local.cumsum() - 1, -1)
        return self._to_device(np.stack([targets, partial_sums, local_ranks], axis=1))

    def _make_layout(self, gather_all: bool) -> _RecordLayout:
        """Work out which lists each record holds, and where they will be once received."""
        planner, num_ranks = self._planner, self._planner.fabric.size
        has_all_experts = gather_all or self.sends_all_experts
        experts_per_record = self._num_experts if has_all_experts else self._num_local_experts
        if gather_all:
            sent_targets = [np.arange(planner.targets)]
            received_targets = sent_targets * num_ranks
        else:
            sent_targets = [planner.lists_needed(self._rank, peer) for peer in range(num_ranks)]
            received_targets = [planner.lists_needed(peer, self._rank) for peer in range(num_ranks)]
        lists_offset = len(self._prefix) + SUMMARY_LENGTH + experts_per_record
        send_splits = [lists_offset + len(each) * planner.blocks for each in sent_targets]
        receive_splits = [lists_offset + len(each) * planner.blocks for each in received_targets]

        record_starts = np.cumsum([0, *receive_splits[:-1]])
        list_starts = np.full((num_ranks, planner.targets), -1, np.int32)
        for source, targets in enumerate(received_targets):
            first_list = record_starts[source] + lists_offset
            list_starts[source, targets] = first_list + np.arange(len(targets)) * planner.blocks

        records = self._describe_records(sent_targets, send_splits, experts_per_record)
        return _RecordLayout(records, send_splits, receive_splits, record_starts, list_starts)

    def _describe_records(
        self, targets: list[np.ndarray], lengths: list[int], experts_per_record: int
    ) -> RecordSpec:
        """Build the tables for pack_counts, given each outgoing record's targets and length."""
        offsets = np.cumsum([0, *lengths])
        first_lists = np.cumsum([0, *map(len, targets)])
        first_experts = np.arange(len(targets) + 1) * experts_per_record % self._num_experts
        # The targets' lists follow the experts' lists and the list of ids that are out of range.
        list_numbers = np.concatenate(targets) + self._num_experts + 1
        return RecordSpec(
            self._to_device(np.stack([offsets, first_lists, first_experts], axis=1)),
            self._to_device(list_numbers),
            self._to_device(self._planner.summary_masks(self._rank, self._num_experts)),
            experts_per_record,
            sum(lengths),
        )

    def _to_device(self, table: np.ndarray) -> Tensor:
        return upload(table.astype(np.int32), self._device)


@compiled
def unpack_records(
    received: np.ndarray,
    record_starts: np.ndarray,
    num_local_experts: int,
    summary_offset: int,
    expert_offset: int,
) -> tuple:
    """Read all but the lists from each source's record.

    Args:
        received: flat int32, all sources' records.
        record_starts: [ranks] int64, where each record starts.
        num_local_experts: the experts of one rank.
        summary_offset: the entries of a record before its summary.
        expert_offset: the position of this rank's first expert among the experts of a record.

    Returns:
        Each source's header, `previous_load`, each source's summary as in a BlockCounts,
        `first_rows` and `tokens_per_expert`. TokenCounts describes the three that are named.
    """
    num_ranks = len(record_starts)
    load_offset = HEADER_LENGTH
    rows_offset = summary_offset + SUMMARY_LENGTH + expert_offset

    headers = np.empty((HEADER_LENGTH, num_ranks), np.int32)
    previous_load = np.empty(num_ranks * num_local_experts, np.int64)
    summary = np.empty((num_ranks, 3, SUMMARY_SETS), np.int32)
    for source, start in enumerate(record_starts):
        for i in range(HEADER_LENGTH):
            headers[i, source] = received[start + i]
        for i in range(num_local_experts):
            previous_load[source * num_local_experts + i] = received[start + load_offset + i]
        for i in range(SUMMARY_LENGTH):
            summary[source, i // SUMMARY_SETS, i % SUMMARY_SETS] = received[
                start + summary_offset + i
            ]

    first_rows = np.empty(num_ranks * num_local_experts, np.int32)
    tokens_per_expert = np.zeros(num_local_experts, np.int64)
    next_row = 0
    for expert in range(num_local_experts):
        for source, start in enumerate(record_starts):
            num_rows = received[start + rows_offset + expert]
            first_rows[source * num_local_experts + expert] = next_row
            next_row += num_rows
            tokens_per_expert[expert] += num_rows
    return headers.T, previous_load, summary, first_rows, tokens_per_expert
