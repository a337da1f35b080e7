"""Dispatch and combine of a fixed shape inside one NVLink domain, in which the host never waits.

It is the window route, on a schedule that is built once, as if every token went to every GPU. Rows
that a call does not use are marked as having no expert, and the kernels skip them. The counts
travel in the windows' headers, so all ranks see an overflow at once, and then send nothing.

Later passes carry a *ticket* on the device: the dispatch's number, or -1 if it failed. Ranks stamp
their windows with it. A failed dispatch, or a stamp that differs, makes every result NaN.
"""

import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.fp8 import fp8_row_bytes
from nimble_kernels.link_rows import SEGMENT_HEAD, TOKENS, Links
from nimble_kernels.row_map import RowMap, Step, WireFormat, wire_format
from nimble_kernels.scatter_rows import Launch
from nimble_kernels.tables import download, upload
from nimble_kernels.windows import Windows, as_arena
from nimble_moe.dispatch.counts import TokenCounter
from nimble_moe.dispatch.handle import ExchangePass, FirstPass
from nimble_moe.dispatch.schedule import RankShare
from nimble_moe.dispatch.window_handle import WindowHandle
from nimble_moe.dispatch.window_schedule import WindowSchedule, build_window_schedule
from nimble_moe.dispatch.window_setup import open_window
from nimble_moe.errors import ExpertOutOfRange, NimbleError
from nimble_moe.group.context import GroupContext
from nimble_moe.planning.routing_counts import count_routing
from nimble_moe.planning.scheduler import window_size
from nimble_moe.planning.token_memory import volume_of
from nimble_moe.planning.token_planner import TokenPlanner, TokenTraffic
from nimble_moe.planning.token_split import WINDOWS, chunk_edges
from nimble_moe.transport.windows import header_bytes
from nimble_moe.workloads.routing import Routing

_WIDEST_WEIGHT = 8  # bytes
_MOST_ROWS, _BAD_IDS, _OUT_OF_STEP = range(3)  # what `check` reads


class StaticShape(NamedTuple):
    """A StaticDispatcher's arguments."""

    num_experts: int
    max_tokens: int
    top_k: int
    hidden: int
    dtype: torch.dtype
    capacity: int


class StaticRoutes(NamedTuple):
    """All that a dispatch leaves for its later passes."""

    slots: Tensor  # as in a RowMap
    order: Tensor
    ticket: Tensor  # [1] int32


class StaticExchange:
    """A window and a schedule for a channel's layers of one shape. Building one is collective."""

    def __init__(self, context: GroupContext, shape: StaticShape) -> None:
        self.shape, self.device, self.transport = shape, context.device, context.transport
        self.kernels, self._fp8 = context.kernels(self.device), context.config.fp8
        planner = TokenPlanner(
            context.topology,
            context.ranks,
            context.config,
            context.token_planner(self.device).costs,
        )
        if (nodes := len(planner.fabric.members)) > 1:
            raise NimbleError(
                f"A StaticDispatcher needs all of its ranks in one NVLink domain, but they are in "
                f"{nodes} ({context.origin}). Use a Dispatcher, or a smaller group."
            )
        self.schedule, self._tables = self._lay_out(planner)
        self._blocks = planner.blocks
        self._counter = TokenCounter(planner, self.transport.rank, shape.num_experts, self.device)
        header = shape.num_experts + 2  # the stamp, and the ids of each expert and of none
        size = header_bytes(header) + max(self.schedule.rounds.arena_rows, 1) * self._row_bytes()[0]
        window, failure = open_window(context, size, header)
        if window is None:
            raise NimbleError(f"A StaticDispatcher needs windows, but {failure}. Use a Dispatcher.")
        self.window = window
        with torch.inference_mode(False):  # they are written in place
            self._dispatches = torch.zeros(1, dtype=torch.int32, device=self.device)
            self._worst = torch.zeros(3, dtype=torch.int64, device=self.device)
        if size > context.config.relay_memory:
            context.log_once.warn_once(
                f"relay_memory is {context.config.relay_memory} bytes, but a StaticDispatcher's "
                f"window needs {size}, and takes that. Raise it, or lower max_tokens."
            )

    def dispatch(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
        """The experts' rows, weights and counts, whether there was an overflow, and the routes."""
        local, size = self.shape.num_experts // self.transport.size, self.schedule.rounds.items
        routes = StaticRoutes(
            *(
                torch.empty(each, dtype=torch.int32, device=self.device)
                for each in ((size, ids.shape[1] + 1), ids.shape, 1)
            )
        )
        counts = ids.new_empty(local), ids.new_empty((), dtype=torch.bool)
        call, handle = ExchangePass("dispatch_forward"), self.handle(routes)
        name = _checksum(call, tokens, weights)
        first = FirstPass(
            lambda: self._count(ids, name, routes.ticket, *counts), (ids, *counts), self._fp8
        )
        outputs = handle.scatter(call, tokens, weights, first)
        call.wait()
        return [*outputs, *counts, *routes]

    def handle(self, routes: StaticRoutes) -> "StaticHandle":
        rounds, _, local_peer_rows = self.schedule
        return StaticHandle(
            self.transport,
            self.kernels,
            rounds,
            self.device,
            shape=(self.shape.max_tokens, self.shape.top_k),
            rows=self.shape.capacity,
            choices=self.shape.top_k,
            sparse=True,
            relays=False,
            number=0,
            debug=False,
            row_map=RowMap(routes.slots, routes.order),
            window=self.window,
            local_peer_rows=local_peer_rows,
            relay_memory=0,
            exchange=self,
            ticket=routes.ticket,
        )

    def compare_stamps(self, ticket: Tensor, name: int) -> Tensor:
        """A later pass's first fence. Returns [mates] int32, which are all 0 if all is well."""
        stamp = ticket ^ name
        differ = self.window.gather(stamp)[:, 0] != stamp
        self._worst[_OUT_OF_STEP].add_(differ.any())
        return (differ | (ticket < 0)).int()

    def check(self) -> None:
        """Wait for the device, and raise if anything has failed since the last check."""
        rows, bad_ids, out_of_step = download(self._worst).tolist()
        self._worst.zero_()
        if out_of_step:
            self._dispatches.zero_()  # or every later dispatch would be out of step too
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
        if rows > self.shape.capacity:
            raise NimbleError(
                f"One rank's experts were to get {rows} rows, but the capacity is "
                f"{self.shape.capacity}. That dispatch sent nothing, and its combine gave NaN. "
                "Raise the capacity, or repeat the step with a Dispatcher."
            )

    def _count(
        self, ids: Tensor, name: int, ticket: Tensor, tokens_per_expert: Tensor, overflow: Tensor
    ) -> Links:
        """Count `ids`, exchange the counts, and fill the last three. It is the first fence too."""
        (experts, *_, capacity), counter = self.shape, self._counter
        rank, size = self.transport.rank, self.transport.size
        counts, places = self.kernels.count_routes(ids, counter.lists, self._blocks)
        ends = counts.cumsum(1, dtype=torch.int32)
        number = self._dispatches.add_(1).bitwise_and_(2**30 - 1)
        stamp = number ^ name
        records = self.window.gather(torch.cat([stamp, ends[: experts + 1, -1]]))
        choices = records[:, 1:-1].view(size, size, -1)  # [source, rank, local expert]
        most_rows, out_of_step = choices.sum((0, 2)).max(), (records[:, 0] != stamp).any()
        found = torch.stack([most_rows, records[:, -1].sum(), out_of_step])
        torch.maximum(self._worst, found, out=self._worst)
        torch.gt(most_rows, capacity, out=overflow)
        failed = overflow | found[_BAD_IDS:].any()

        ours = choices[:, rank].T.flatten()
        first_rows = (ours.cumsum(0, dtype=torch.int32) - ours).view(-1, size).T.flatten()
        table, idle_table = self._tables
        table = torch.where(failed, idle_table, torch.cat([first_rows, table[experts:]]))
        torch.mul(choices[:, rank].sum(0), ~failed, out=tokens_per_expert)
        ticket.copy_(number.masked_fill(failed, -1))
        return counter.links(ids.masked_fill(failed, -1), places, ends - counts, table, False)

    def _row_bytes(self) -> tuple[int, int]:
        """The widest on the wire, and a combine's."""
        _, _, top_k, hidden, dtype, _ = self.shape
        payload = max(hidden * dtype.itemsize, fp8_row_bytes(hidden) * self._fp8)
        return wire_format(payload, top_k, _WIDEST_WEIGHT, True).row_bytes, payload

    def _lay_out(self, planner: TokenPlanner) -> tuple[WindowSchedule, list[Tensor]]:
        """The schedule, with its table and the one for a dispatch that has failed."""
        rank, size, tokens = self.transport.rank, self.transport.size, self.shape.max_tokens
        planner.window_bytes = window_size(replace(planner.config, nvlink="window"))
        to_every_gpu = Routing(size, [np.broadcast_to(np.arange(size), (tokens, size))] * size)
        counts = count_routing(planner, to_every_gpu, dedup=True)
        volume = volume_of(counts.summary, planner.rails.node_of)
        traffic = TokenTraffic(planner, counts, volume, self._row_bytes())
        chunks = max(traffic.candidates([WINDOWS])[0].chunks, traffic.fewest_chunks(WINDOWS))
        share = RankShare(
            rank, tokens, chunk_edges(size, planner.blocks, chunks)[rank], chunks + 1, 0
        )
        pieces = traffic.pieces(WINDOWS, chunks, rank)
        first_rows = np.zeros(self.shape.num_experts, np.int32)  # each dispatch fills these in
        schedule, table = build_window_schedule(pieces, counts, planner.rails, first_rows, share)
        schedule.rounds.totals[:] = 0  # the host does not learn how many rows move
        # After a failure, all items are our own tokens, since mates' windows may hold anything.
        idle = table.copy()
        segments = idle[len(first_rows) + size * planner.blocks :].reshape(-1, SEGMENT_HEAD + size)
        segments[segments[:, 3] != TOKENS, 1:SEGMENT_HEAD] = 0, rank, TOKENS
        return schedule, [upload(each, self.device) for each in (table, idle)]


@dataclass(eq=False, kw_only=True)
class StaticHandle(WindowHandle):
    """One pass of a StaticExchange. Its rows carry the tag 0, since the stamps say more."""

    exchange: StaticExchange
    ticket: Tensor
    _name: int | None = None  # None in a forward dispatch

    def _new_rows(self, like: Tensor, *shape: int) -> Tensor:
        return like.new_zeros(shape)

    def _take_tag(self, call: ExchangePass, rows: Tensor, weights: Tensor | None) -> None:
        self._name = _checksum(call, rows, weights)

    def _buffers(
        self, call: ExchangePass, wire: WireFormat, reverse: bool
    ) -> tuple[Tensor, Windows]:
        windows = self.window.rows
        if self._name is not None:
            windows = windows._replace(stamps=self.exchange.compare_stamps(self.ticket, self._name))
        return as_arena(windows.buffers[0], wire.row_bytes), windows

    def _step(
        self, launch: Launch, step: Step, number: int, wire: WireFormat, reverse: bool
    ) -> None:
        shared, t = self.exchange.schedule.shared, number // 2 + 1
        if self._name is None and number % 2 and t < len(shared):  # it packs the rows of round t
            rows = as_arena(self.window.rows.buffers[0], wire.row_bytes)[slice(*shared[t])]
            rows[:, wire.routes_at : wire.routes_at + 4 * wire.choices].fill_(0xFF)
        super()._step(launch, step, number, wire, reverse)


def _checksum(call: ExchangePass, rows: Tensor, weights: Tensor | None) -> int:
    facts = call.name, rows.shape[1], rows.dtype, None if weights is None else weights.dtype
    return zlib.crc32(repr(facts).encode()) >> 1
