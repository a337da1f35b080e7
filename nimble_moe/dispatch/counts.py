"""Counts this rank's tokens, and exchanges the counts. That is a dispatch's one host sync.

In an ordinary call a rank receives only what concerns its own node, and a short summary of every
source, so the counts grow in proportion to the group. A call may instead gather all counts. The
cost model, the planner and the traffic metrics need those.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels import Kernels
from nimble_kernels.count_routes import EXPERT, GPU, NODE, Lists, token_stride
from nimble_kernels.link_rows import OWN_GPU, SEGMENT_HEAD, Links
from nimble_kernels.pack_counts import SETS, SUMMARY, Records
from nimble_kernels.tables import as_matrix, download, stack_records, upload
from nimble_moe.group.metadata_exchange import HEADER, MetadataExchange
from nimble_moe.planning.jit import compiled
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.planning.token_split import BlockCounts

_RANGE = np.dtype([(name, np.int32) for name in ("low", "high", "level", "distinct")])


class TokenCounts(NamedTuple):
    """The result of one count exchange."""

    blocks: BlockCounts
    tokens_per_expert: np.ndarray  # [local experts] int64
    first_rows: np.ndarray  # [sources * local experts]: where each one's rows go among the experts'
    last_load: np.ndarray  # [experts]: all ranks' `tokens_per_expert` in the call before
    choices: np.ndarray | None  # [sources, experts], if all counts were gathered
    places: Tensor  # from count_routes
    before: Tensor  # from pack_counts


class _Layout(NamedTuple):
    """The records that this rank sends, and where those that it receives lie."""

    records: Records
    send_splits: list[int]
    receive_splits: list[int]
    starts: np.ndarray  # [sources]
    at: np.ndarray  # as in BlockCounts


class TokenCounter:
    """How one rank counts tokens for so many experts. All layers of that size share one."""

    def __init__(
        self, planner: TokenPlanner, rank: int, experts: int, device: torch.device
    ) -> None:
        self._planner, self._rank, self._experts, self._device = planner, rank, experts, device
        self._local = experts // planner.fabric.size
        self._header = np.zeros(HEADER + self._local, np.int32)
        self.lists, self._gpus = self._make_lists(), self._describe_gpus()
        # Dedup mode adds in the order of the lists' keys, and exact mode in that of the experts.
        in_order = upload(np.arange(experts, dtype=np.int32), device)
        self._sum_keys = self.lists.keys if planner.config.mode == "dedup" else in_order
        self._layouts = self._lay_out(everything=False), self._lay_out(everything=True)

    def count(
        self, kernels: Kernels, ids: Tensor, header: list[int], everything: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The local part of `exchange`: the records to send, and `places` and `before`."""
        counts, places = kernels.count_routes(ids, self.lists, self._planner.blocks)
        self._header[:HEADER] = header
        records = self._layouts[everything].records
        packed, before = kernels.pack_counts(counts, upload(self._header, self._device), records)
        return packed, places, before

    def exchange(
        self, metadata: MetadataExchange, kernels: Kernels, ids: Tensor, everything: bool
    ) -> TokenCounts:
        """Count `ids` [T, K] and exchange the counts. It raises on all ranks if any has failed."""
        transport, layout = metadata.transport, self._layouts[everything]
        packed, places, before = self.count(kernels, ids, metadata.header(), everything)
        if everything:
            received = transport.gather(packed)
        else:
            received = transport.gather_uneven(packed, layout.receive_splits, layout.send_splits)
        flat, own_experts = download(received).ravel(), self._rank * self._local * everything
        headers, last_load, summary, first_rows, per_expert = unpack_records(
            flat, layout.starts, self._local, own_experts
        )
        metadata.check(headers)
        self._header[HEADER:], choices = per_expert, None
        if everything:
            first = len(self._header) + SUMMARY
            choices = flat.reshape(transport.size, -1)[:, first : first + self._experts]
        blocks = BlockCounts(flat, layout.at, summary, self._planner.blocks)
        return TokenCounts(blocks, per_expert, first_rows, last_load, choices, places, before)

    def links(
        self, ids: Tensor, places: Tensor, before: Tensor, table: Tensor, by_node: bool
    ) -> Links:
        """What the kernels need to fill the slots, if rows are sent `by_node` or else by GPU."""
        width = SEGMENT_HEAD + self._planner.rails.members.shape[1]
        keys, stride = self._sum_keys, token_stride(ids.shape[0])
        return Links(ids, keys, places, before, self._gpus[by_node], table, stride, width)

    def _make_lists(self) -> Lists:
        fabric, experts, local = self._planner.fabric, self._experts, self._local
        dedup, home = self._planner.config.mode == "dedup", fabric.node_of[self._rank]
        # Our own node's GPUs come first, and then the other nodes in order.
        by_node = np.argsort(np.where(fabric.node_of == home, -1, fabric.node_of), kind="stable")
        first = np.argsort(by_node) * local
        keys = (first[:, None] + np.arange(local)).ravel()
        parts = [
            (keys, keys + 1, EXPERT, False),
            (experts, experts + 1, EXPERT, False),
            (first, first + local, GPU, dedup),
        ]
        if self._planner.by_node:
            low = np.array([first[ranks[0]] for ranks in fabric.members])
            span = np.array([len(ranks) * local for ranks in fabric.members])
            has_list = (self._planner.rails.target_of >= fabric.size) & (
                np.arange(len(low)) != home
            )
            parts.append((low, low + span * has_list, NODE, dedup))
        ranges = as_matrix(stack_records(_RANGE, parts))
        return Lists(upload(keys.astype(np.int32), self._device), upload(ranges, self._device))

    def _describe_gpus(self) -> list[Tensor]:
        """`Links.gpus` for rows that are sent by GPU, and by node."""
        rails, size = self._planner.rails, self._planner.fabric.size
        gpus, is_local_peer = np.arange(size), rails.node_of == rails.node_of[self._rank]
        sums = np.where(is_local_peer, gpus, size + rails.node_of)
        places, tables = np.where(is_local_peer, is_local_peer.cumsum() - 1, -1), []
        for targets in (gpus, np.where(is_local_peer, gpus, rails.target_of[rails.node_of])):
            columns = [np.where(gpus == self._rank, OWN_GPU, targets), sums, places]
            tables.append(upload(np.stack(columns, axis=1).astype(np.int32), self._device))
        return tables

    def _lay_out(self, everything: bool) -> _Layout:
        planner, rank, ranks = self._planner, self._rank, range(self._planner.fabric.size)
        experts = self._experts if everything else self._local
        head = len(self._header) + SUMMARY + experts
        if everything:
            sent = [np.arange(planner.targets)]
            received = sent * len(ranks)
        else:
            sent = [planner.lists_needed(rank, peer) for peer in ranks]
            received = [planner.lists_needed(peer, rank) for peer in ranks]
        send_splits, receive_splits = (
            [head + len(targets) * planner.blocks for targets in each] for each in (sent, received)
        )
        starts = np.cumsum([0, *receive_splits[:-1]])
        at = np.full((len(ranks), planner.targets), -1, np.int32)
        for source, targets in enumerate(received):
            at[source, targets] = starts[source] + head + np.arange(len(targets)) * planner.blocks
        columns = np.cumsum([0, *send_splits]), np.cumsum([0, *map(len, sent)])
        tables = (
            np.stack([*columns, np.arange(len(sent) + 1) * self._local], axis=1),
            np.concatenate(sent) + self._experts + 1,
            planner.sets_of(rank, self._experts),
        )
        offsets, lists, sets = (upload(each.astype(np.int32), self._device) for each in tables)
        records = Records(offsets, lists, sets, experts, sum(send_splits))
        return _Layout(records, send_splits, receive_splits, starts, at)


@compiled
def unpack_records(flat: np.ndarray, starts: np.ndarray, local: int, own_experts: int) -> tuple:
    """The fixed part of each source's record. `own_experts` is where ours are among its experts."""
    size = len(starts)
    headers, summary = np.empty((HEADER, size), np.int32), np.empty((size, SUMMARY), np.int32)
    last_load, first_rows = np.empty(size * local, np.int64), np.empty(size * local, np.int32)
    per_expert, row = np.zeros(local, np.int64), 0
    for source, start in enumerate(starts):
        for i in range(HEADER):
            headers[i, source] = flat[start + i]
        for i in range(local):
            last_load[source * local + i] = flat[start + HEADER + i]
        for i in range(SUMMARY):
            summary[source, i] = flat[start + HEADER + local + i]
    for expert in range(local):
        for source, start in enumerate(starts):
            rows = flat[start + HEADER + local + SUMMARY + own_experts + expert]
            first_rows[source * local + expert], row = row, row + rows
            per_expert[expert] += rows
    return headers.T, last_load, summary.reshape(size, 3, SETS), first_rows, per_expert
