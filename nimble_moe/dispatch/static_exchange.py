"""Dispatch and combine of a fixed shape inside one NVLink domain, with no host sync.

This is the window route on a schedule that is built once, as if every token went to every GPU. The
rows that a call does not use are marked as having no expert, and the kernels skip them. The counts
travel in the windows' headers, so all ranks see an overflow at once, and then send nothing.

The host cannot raise an error that only the device knows. So failures become NaN, and are counted
on the device until `check` reads them. Each dispatch leaves an id on the device: its number, or -1
if it failed. In every pass, each rank writes a *stamp* into its window's header, which is the
dispatch's id XOR a checksum of the pass. If the dispatch failed or the ranks' stamps differ, every
result of a combine or a backward pass is NaN.
"""

import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.fill_slots import SEGMENT_HEAD, TOKENS, SlotInputs
from nimble_kernels.fp8 import fp8_row_bytes
from nimble_kernels.row_map import ItemRange, Launch, RowMap, WireFormat, wire_format
from nimble_kernels.tables import download, upload
from nimble_kernels.windows import MappedWindows, as_arena
from nimble_moe.dispatch.counts import TokenCounter
from nimble_moe.dispatch.handle import ExchangePass, FirstPass
from nimble_moe.dispatch.schedule_tables import KIND_COLUMN, START_COLUMN, ScheduleSpec
from nimble_moe.dispatch.window_handle import WindowHandle
from nimble_moe.dispatch.window_schedule import WindowSchedule, build_window_schedule
from nimble_moe.dispatch.window_setup import open_window
from nimble_moe.errors import ExpertOutOfRange, NimbleError
from nimble_moe.group.context import GroupContext
from nimble_moe.planning.route_names import WINDOWS
from nimble_moe.planning.routing_counts import count_routing
from nimble_moe.planning.scheduler import window_size
from nimble_moe.planning.token_blocks import chunk_edges
from nimble_moe.planning.token_costs import RowBytes
from nimble_moe.planning.token_memory import summarize_volume
from nimble_moe.planning.token_planner import TokenPlanner, TokenTraffic
from nimble_moe.transport.windows import Window, header_bytes
from nimble_moe.workloads.routing import Routing

_MAX_WEIGHT_BYTES = 8  # the window has room for fp64 weights
_DISPATCH_ID_MASK = 2**30 - 1  # ids wrap around, and so never become negative

# The entries of a StaticExchange's status: the most rows for one rank's experts, the most ids out
# of range in one dispatch, and a count that is not 0 if the ranks were ever in different passes.
_PEAK_ROWS, _BAD_IDS, _MISMATCHES = range(3)


class StaticShape(NamedTuple):
    """The arguments of a StaticDispatcher that fix its shapes. That class describes them."""

    num_experts: int
    max_tokens: int
    top_k: int
    hidden: int
    dtype: torch.dtype
    capacity: int


class DispatchTables(NamedTuple):
    """The int32 tensors that a forward dispatch fills for its later passes."""

    slots: Tensor  # [items, K + 1], as in a RowMap
    order: Tensor  # [T, K], as in a RowMap
    dispatch_id: Tensor  # [1]: the dispatch's number, or -1 if it failed

    @classmethod
    def empty(cls, expert_ids: Tensor, num_items: int) -> "DispatchTables":
        """Allocate the tables for `expert_ids` [T, K], on the same device."""
        shapes = (num_items, expert_ids.shape[1] + 1), expert_ids.shape, (1,)
        return cls(*(expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes))


class _CountOutputs(NamedTuple):
    """The tensors that the count exchange fills. They are allocated on the caller's stream."""

    tokens_per_expert: Tensor  # as in a StaticRouted
    overflow: Tensor  # as in a StaticRouted
    dispatch_id: Tensor  # as in a DispatchTables


class StaticExchange:
    """The window and the schedule that all of a group's layers of one shape share.

    Building one is collective, and so are its passes.

    Raises:
        NimbleError: on every rank, if the group spans several NVLink domains or gets no windows.
    """

    def __init__(self, context: GroupContext, shape: StaticShape) -> None:
        self.shape = shape
        self.device = context.device
        self.transport = context.transport
        self.kernels = context.kernels(self.device)
        self._fp8 = context.config.fp8
        # A separate planner, because `_build_schedule` changes the planner's window size.
        costs = context.token_planner(self.device).costs
        planner = TokenPlanner(context.topology, context.ranks, context.config, costs)
        if (num_nodes := len(planner.fabric.members)) > 1:
            raise NimbleError(
                f"A StaticDispatcher needs all of its ranks in one NVLink domain, but they are in "
                f"{num_nodes} ({context.topology_origin}). Use a Dispatcher, or a smaller group."
            )
        self.schedule, table = self._build_schedule(planner)
        self._num_blocks = planner.blocks
        self._table = upload(table, self.device)
        self._failure_table = upload(self._make_failure_table(table), self.device)
        self._counter = TokenCounter(planner, self.transport.rank, shape.num_experts, self.device)
        self.window = self._open_window(context)
        with torch.inference_mode(False):  # they outlive this call, and are written in place
            self._last_dispatch_id = torch.zeros(1, dtype=torch.int32, device=self.device)
            self._status = torch.zeros(3, dtype=torch.int64, device=self.device)

    def dispatch(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> list[Tensor]:
        """Run a forward dispatch, and make the current stream wait for it.

        Args:
            tokens: [max_tokens, H].
            expert_ids: [max_tokens, K] int64, aligned.
            weights: [max_tokens, K].

        Returns:
            The four tensors of a StaticRouted, and then the three of a DispatchTables.
        """
        tables = DispatchTables.empty(expert_ids, self.schedule.base.items)
        tokens_per_expert = expert_ids.new_empty(self.shape.num_experts // self.transport.size)
        overflow = expert_ids.new_empty((), dtype=torch.bool)
        outputs = _CountOutputs(tokens_per_expert, overflow, tables.dispatch_id)
        call = ExchangePass("dispatch_forward")
        checksum = _pass_checksum(call, tokens, weights)
        first_pass = FirstPass(
            make_slot_inputs=lambda: self._count(expert_ids, checksum, outputs),
            keep_alive=(expert_ids, tokens_per_expert, overflow),
            fp8=self._fp8,
        )
        rows, row_weights = self.make_handle(tables).scatter(call, tokens, weights, first_pass)
        call.wait()
        return [rows, row_weights, tokens_per_expert, overflow, *tables]

    def make_handle(self, tables: DispatchTables) -> "StaticHandle":
        """Return a handle for one pass of the dispatch that `tables` belong to."""
        return StaticHandle(
            self.transport,
            self.kernels,
            self.schedule.base,
            self.device,
            ids_shape=(self.shape.max_tokens, self.shape.top_k),
            num_expert_rows=self.shape.capacity,
            choices_per_row=self.shape.top_k,
            is_sparse=True,
            is_relayed=False,
            number=0,
            debug=False,
            row_map=RowMap(tables.slots, tables.order),
            window=self.window,
            local_peer_rows=self.schedule.local_peer_rows,
            relay_memory=0,
            exchange=self,
            dispatch_id=tables.dispatch_id,
        )

    def compare_stamps(self, dispatch_id: Tensor, checksum: int) -> Tensor:
        """Exchange stamps at the start of a combine or a backward pass. This is its first fence.

        Returns [ranks] int32: 0 where a rank's stamp matches and the dispatch succeeded, else 1.
        """
        stamp = dispatch_id ^ checksum
        differs = self.window.gather(stamp)[:, 0] != stamp
        self._status[_MISMATCHES].add_(differs.any())
        return (differs | (dispatch_id < 0)).int()

    def check(self) -> None:
        """Wait for the device, and raise NimbleError if a pass has failed since the last check."""
        peak_rows, bad_ids, mismatches = download(self._status).tolist()
        self._status.zero_()
        if mismatches:
            self._last_dispatch_id.zero_()  # or the ranks' ids would differ in all later dispatches
            raise NimbleError(
                "The ranks were in different passes of a StaticDispatcher, whose results are NaN. "
                "Make the same dispatches, combines and backward passes on every rank, in one "
                "order and with the same dtypes and widths."
            )
        if bad_ids:
            raise ExpertOutOfRange(
                f"{bad_ids} expert id(s) were out of range, so their dispatch sent nothing and its "
                f"combine gave NaN. Use 0 to {self.shape.num_experts - 1}, or -1 for no expert."
            )
        if peak_rows > self.shape.capacity:
            raise NimbleError(
                f"One rank's experts were to get {peak_rows} rows, but the capacity is "
                f"{self.shape.capacity}. That dispatch sent nothing, and its combine gave NaN. "
                "Raise the capacity, or repeat the step with a Dispatcher."
            )

    def _count(self, expert_ids: Tensor, checksum: int, outputs: _CountOutputs) -> SlotInputs:
        """Count the tokens and exchange the counts, all on the device. This is the first fence.

        Each rank's record is its stamp, its rows for each expert, and its ids out of range.
        """
        num_experts, num_ranks = self.shape.num_experts, self.transport.size
        counter = self._counter
        counts, places = self.kernels.count_routes(expert_ids, counter.lists, self._num_blocks)
        block_ends = counts.cumsum(1, dtype=torch.int32)
        dispatch_id = self._last_dispatch_id.add_(1).bitwise_and_(_DISPATCH_ID_MASK)
        stamp = dispatch_id ^ checksum
        records = self.window.gather(torch.cat([stamp, block_ends[: num_experts + 1, -1]]))
        rows = records[:, 1:-1].view(num_ranks, num_ranks, -1)  # [source, receiver, local expert]

        # Every rank has the same records, so all agree on whether the dispatch has failed.
        peak_rows = rows.sum((0, 2)).max()
        bad_ids = records[:, -1].sum()
        has_mismatch = (records[:, 0] != stamp).any()
        status = torch.stack([peak_rows, bad_ids, has_mismatch])
        torch.maximum(self._status, status, out=self._status)
        torch.gt(peak_rows, self.shape.capacity, out=outputs.overflow)
        failed = outputs.overflow | status[_BAD_IDS:].any()

        # Compute `first_rows` as in a TokenCounts. It is the only part of the table that changes.
        incoming = rows[:, self.transport.rank]  # [source, local expert]
        in_output_order = incoming.T.flatten()
        starts = in_output_order.cumsum(0, dtype=torch.int32) - in_output_order
        first_rows = starts.view(-1, num_ranks).T.flatten()
        table = torch.cat([first_rows, self._table[num_experts:]])

        # After a failure, no token has an expert and nothing is received.
        table = torch.where(failed, self._failure_table, table)
        torch.mul(incoming.sum(0), ~failed, out=outputs.tokens_per_expert)
        outputs.dispatch_id.copy_(dispatch_id.masked_fill(failed, -1))
        ids = expert_ids.masked_fill(failed, -1)
        return counter.make_slot_inputs(ids, places, block_ends - counts, table, by_node=False)

    def _row_bytes(self) -> RowBytes:
        """Return the bytes of the widest row on the wire in any pass, and of its payload."""
        hidden, top_k = self.shape.hidden, self.shape.top_k
        payload = max(hidden * self.shape.dtype.itemsize, fp8_row_bytes(hidden) if self._fp8 else 0)
        return RowBytes(wire_format(payload, top_k, _MAX_WEIGHT_BYTES, True).row_bytes, payload)

    def _build_schedule(self, planner: TokenPlanner) -> tuple[WindowSchedule, np.ndarray]:
        """Build the schedule and table of a dispatch in which every token goes to every GPU."""
        rank, num_ranks = self.transport.rank, self.transport.size
        num_tokens = self.shape.max_tokens
        planner.window_bytes = window_size(replace(planner.config, nvlink="window"))
        every_gpu = np.broadcast_to(np.arange(num_ranks), (num_tokens, num_ranks))
        counts = count_routing(planner, Routing(num_ranks, [every_gpu] * num_ranks), dedup=True)
        volume = summarize_volume(counts.summary, planner.rails.node_of)
        traffic = TokenTraffic(planner, counts, volume, self._row_bytes())
        chunks = max(traffic.candidates([WINDOWS])[0].chunks, traffic.min_chunks(WINDOWS))
        edges = chunk_edges(num_ranks, planner.blocks, chunks)[rank]
        spec = ScheduleSpec(rank, num_tokens, edges, chunks + 1, max_arena_rows=0)
        pieces = traffic.pieces(WINDOWS, chunks, rank)
        first_rows = np.zeros(self.shape.num_experts, np.int32)  # each dispatch fills these in
        schedule, table = build_window_schedule(pieces, counts, planner.rails, first_rows, spec)
        schedule.base.peer_rows[:] = 0  # the host never learns how many rows really move
        return schedule, table

    def _make_failure_table(self, table: np.ndarray) -> np.ndarray:
        """Return the table for a dispatch that has failed.

        The peers' windows may then hold anything, so every segment that would read a window is
        turned into one of this rank's tokens, which have no experts after a failure.
        """
        num_ranks = self.transport.size
        failure_table = table.copy()
        segments_start = self.shape.num_experts + num_ranks * self._num_blocks
        segments = failure_table[segments_start:].reshape(-1, SEGMENT_HEAD + num_ranks)
        reads_window = segments[:, KIND_COLUMN] != TOKENS
        address_source_and_kind = 0, self.transport.rank, TOKENS
        segments[reads_window, START_COLUMN:SEGMENT_HEAD] = address_source_and_kind
        return failure_table

    def _open_window(self, context: GroupContext) -> Window:
        """Open a window with room for the schedule's rows and for the record of `_count`."""
        header_length = self.shape.num_experts + 2
        arena_bytes = max(self.schedule.base.arena_rows, 1) * self._row_bytes().widest
        num_bytes = header_bytes(header_length) + arena_bytes
        window, failure = open_window(context, num_bytes, header_length)
        if window is None:
            raise NimbleError(f"A StaticDispatcher needs windows, but {failure}. Use a Dispatcher.")
        if num_bytes > context.config.relay_memory:
            context.log_once.warn_once(
                f"relay_memory is {context.config.relay_memory} bytes, but a StaticDispatcher's "
                f"window needs {num_bytes}, so the limit is exceeded. Raise relay_memory, or lower "
                "max_tokens."
            )
        return window


@dataclass(eq=False, kw_only=True)
class StaticHandle(WindowHandle):
    """Runs one pass of a StaticExchange. Its rows' tag is always 0, as the stamps replace tags."""

    exchange: StaticExchange
    dispatch_id: Tensor  # as in a DispatchTables
    _checksum: int | None = None  # of this pass. It stays None in a forward dispatch.

    def _new_expert_tensor(self, like: Tensor, *shape: int) -> Tensor:
        return like.new_zeros(shape)  # no kernel writes the padding up to the capacity

    def _tag_pass(self, call: ExchangePass, rows: Tensor, weights: Tensor | None) -> None:
        self._checksum = _pass_checksum(call, rows, weights)

    def _begin_pass(
        self, call: ExchangePass, wire: WireFormat, reverse: bool
    ) -> tuple[Tensor, MappedWindows]:
        """Compare the ranks' stamps. A forward dispatch does that in its count exchange instead."""
        windows = self.window.rows
        if self._checksum is not None:
            mismatches = self.exchange.compare_stamps(self.dispatch_id, self._checksum)
            windows = windows._replace(stamps=mismatches)
        return as_arena(windows.buffers[0], wire.row_bytes), windows

    def _run_step(
        self, launch: Launch, step: ItemRange, position: int, wire: WireFormat, reverse: bool
    ) -> None:
        """Launch one step. Before a forward dispatch packs a buffer, mark all its rows unused."""
        shared_bounds = self.exchange.schedule.shared_bounds
        t = position // 2 + 1  # step 2t - 1 packs the shared buffer of round t
        if self._checksum is None and position % 2 and t < len(shared_bounds):
            start, end = shared_bounds[t]
            rows = as_arena(self.window.rows.buffers[0], wire.row_bytes)[start:end]
            expert_id_bytes = rows[:, wire.routes_offset : wire.routes_offset + 4 * wire.choices]
            expert_id_bytes.fill_(0xFF)  # every int32 id becomes -1
        super()._run_step(launch, step, position, wire, reverse)


def _pass_checksum(call: ExchangePass, rows: Tensor, weights: Tensor | None) -> int:
    """Return 31 bits that identify a pass's name, width and dtypes."""
    facts = call.name, rows.shape[1], rows.dtype, None if weights is None else weights.dtype
    return zlib.crc32(repr(facts).encode()) >> 1
