"""A forward dispatch from its first count to its last round, and what its group keeps for it."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels import HOST, TORCH, Kernels
from nimble_kernels.fp8 import fp8_row_bytes
from nimble_kernels.link_rows import Links
from nimble_kernels.row_map import MOST_ROWS, wire_format
from nimble_kernels.tables import aligned, upload
from nimble_kernels.warmup import warm_row_kernels
from nimble_moe.dispatch.arguments import Signature, check_dispatch
from nimble_moe.dispatch.counts import TokenCounter, TokenCounts
from nimble_moe.dispatch.handle import DispatchHandle, ExchangePass, FirstPass
from nimble_moe.dispatch.route_selector import RouteSelector, Selection
from nimble_moe.dispatch.schedule import RankShare, build_schedule
from nimble_moe.dispatch.snapshot import dispatch_snapshot
from nimble_moe.dispatch.window_handle import WindowHandle
from nimble_moe.dispatch.window_schedule import build_window_schedule
from nimble_moe.errors import ExpertOutOfRange, NimbleError, name_ranks
from nimble_moe.group.accounts import recomputing
from nimble_moe.group.context import GroupContext
from nimble_moe.group.metadata_exchange import (
    HEADER,
    MetadataExchange,
    check_same_call,
    checksum_of,
)
from nimble_moe.group.steering import LinkSteering
from nimble_moe.planning.token_memory import arena_rows, volume_of
from nimble_moe.planning.token_planner import Candidate, TokenTraffic
from nimble_moe.planning.token_split import (
    DESTINATION_RAIL,
    ONE_HOP,
    OUT_OF_RANGE,
    ROWS,
    WINDOWS,
    chunk_edges,
)
from nimble_moe.transport.streams import capturing
from nimble_moe.transport.tensor_forms import materialized

Inputs = tuple[Tensor, Tensor, Tensor]  # tokens, expert ids and weights


class _Prepared(NamedTuple):
    """What follows from a Signature."""

    facts: dict[str, str]
    checksum: int
    kernels: Kernels
    choices: int  # that a row carries
    row_bytes: tuple[int, int]  # the widest on the wire, and a combine's


class _Counted(NamedTuple):
    prepared: _Prepared
    ids: Tensor
    counts: TokenCounts
    traffic: TokenTraffic


class DispatchContext:
    """Shared by a channel's layers that have one number of experts, on one device.

    The channel owns it, so it is handed the channel with each call and keeps no reference.
    """

    def __init__(self, context: GroupContext, experts: int, device: torch.device) -> None:
        self._experts, self._device, self._rank = experts, device, context.transport.rank
        self.planner = context.token_planner(device)
        self.counter = TokenCounter(self.planner, self._rank, experts, device)
        self.selector = RouteSelector(self.planner, context.tuner)
        self._prepared: dict[Signature, _Prepared] = {}
        self._unentered: str | None = None  # the last call's layer, if its load is still to come

    def dispatch(
        self,
        context: GroupContext,
        layer: str | None,
        inputs: Inputs,
        grad_enabled: bool,
        call: ExchangePass,
    ) -> tuple[list[Tensor], DispatchHandle]:
        """Returns the experts' rows, weights and counts. Without a `layer`, nothing is recorded."""
        everything = self.selector.wants_all_counts
        counted = self._count(context, inputs, grad_enabled, everything, context.steering)
        began = time.perf_counter()
        selection = self.selector.select(counted.traffic, everything)
        handle, first = self._plan(context, counted, selection.candidate.route, selection.chunks)
        context.accounts.planned_in(time.perf_counter() - began)
        call.timing = context.timing
        outputs = handle.scatter(call, inputs[0], inputs[2], first)

        # The rest is done while the rows travel.
        if selection.comparable and context.steering:
            seconds = self.selector.predict(selection, counted.traffic, everything)
            seconds += self.planner.costs.split_seconds(context.transport.size)
            context.steering.expect(seconds, selection.tuning, selection.candidate)
        self._check_memory(context, counted.traffic, selection, handle.schedule.arena_rows)
        if layer is not None:
            self._account(context, layer, counted, selection)
        return [*outputs, torch.from_numpy(counted.counts.tokens_per_expert)], handle

    def observe(
        self, context: GroupContext, layer: str, tokens: Tensor, expert_ids: Tensor
    ) -> None:
        """Count and rank a dispatch's routes, and send nothing."""
        counted = self._count(
            context, (tokens, expert_ids, expert_ids), False, True, context.steering
        )
        began, selection = time.perf_counter(), self.selector.preview(counted.traffic)
        context.accounts.planned_in(time.perf_counter() - began)
        self._account(context, layer, counted, selection)

    def self_test(
        self, context: GroupContext, inputs: Inputs, routes: list[Candidate]
    ) -> list[list[Tensor]]:
        """The results of a dispatch and its combine on each route. Nothing is timed or recorded."""
        counted, results = self._count(context, inputs, False, False, None), []
        for route, chunks in routes:
            chunks = max(chunks, counted.traffic.fewest_chunks(route))
            handle, first = self._plan(context, counted, route, chunks)
            rows = handle.scatter(there := ExchangePass("self_test"), inputs[0], inputs[2], first)
            there.wait()
            results.append(
                rows + handle.reduce(back := ExchangePass("self_test"), rows[0], rows[1])
            )
            back.wait()
        return results

    def _count(
        self,
        context: GroupContext,
        inputs: Inputs,
        grad_enabled: bool,
        everything: bool,
        steering: LinkSteering | None,
    ) -> _Counted:
        """Check the call, count its ids, and exchange the counts."""
        if capturing(inputs[0]):
            raise NimbleError(
                "A dispatch cannot be captured in a CUDA graph, since its sizes change with every "
                "step. Capture the layers around it instead."
            )
        if context.config.debug:  # its count exchange has another length than other calls' checks
            check_same_call(context.transport, "a dispatch", self._device)
        metadata = MetadataExchange(context.transport, "a dispatch", self._device, steering)
        try:
            signature = check_dispatch(*inputs, context.config.fp8, grad_enabled)
            if inputs[0].device != self._device:
                context.kernels(inputs[0].device)  # it raises: the group cannot carry them
            prepared = self._prepared.get(signature) or self._prepare(context, signature, metadata)
            metadata.facts, metadata.checksum = prepared.facts, prepared.checksum
            kernels, ids = prepared.kernels, aligned(materialized(inputs[1]).long())
        except NimbleError as error:
            metadata.failure = str(error)
            kernels, ids = TORCH, torch.empty((0, 1), dtype=torch.int64, device=self._device)
        counts = self.counter.exchange(metadata, kernels, ids, everything)
        if self._unentered is not None:
            context.accounts.stats.add_load(self._unentered, counts.last_load)
            self._unentered = None
        volume = volume_of(counts.blocks.summary, self.planner.rails.node_of)
        if volume.out_of_range:
            culprits = np.flatnonzero(counts.blocks.summary[:, ROWS, OUT_OF_RANGE])
            raise ExpertOutOfRange(
                f"On {name_ranks([context.transport.global_ranks[r] for r in culprits])}: "
                f"{volume.out_of_range} expert id(s) are out of range. "
                f"Use 0 to {self._experts - 1}, or -1 for no expert."
            )
        if min(volume.copies, (volume.to_gpu + volume.from_gpu) * ids.shape[1]) >= MOST_ROWS:
            raise NimbleError(
                f"One rank's experts could get {MOST_ROWS} rows or more, which is too many. "
                "Dispatch fewer tokens at once."
            )
        traffic = TokenTraffic(self.planner, counts.blocks, volume, prepared.row_bytes)
        return _Counted(prepared, ids, counts, traffic)

    def _plan(
        self, context: GroupContext, counted: _Counted, route: str, chunks: int
    ) -> tuple[DispatchHandle, FirstPass]:
        """Split the rows over the selected route, and lay out this rank's part."""
        (prepared, ids, counts, traffic), planner, rank = counted, self.planner, self._rank
        size = context.transport.size
        (tokens, top_k), edges = ids.shape, chunk_edges(size, planner.blocks, chunks)[rank]
        share = RankShare(rank, tokens, edges, chunks + planner.hops(route) - 1, traffic.room)
        split = traffic.pieces(route, chunks, rank), counts.blocks, planner.rails, counts.first_rows
        make_handle: Callable[..., DispatchHandle] = DispatchHandle
        if route == WINDOWS and context.window is not None:
            (schedule, _, local_peer_rows), table = build_window_schedule(*split, share)
            most = context.config.relay_memory
            make_handle = partial(
                WindowHandle,
                window=context.window,
                local_peer_rows=local_peer_rows,
                relay_memory=most,
            )
        else:
            schedule, table = build_schedule(*split, share)
        dense = route == ONE_HOP and 2 * traffic.volume.pairs > size * (size - 1)
        context.transport.order.dispatches += 1
        handle = make_handle(
            context.transport,
            prepared.kernels,
            schedule,
            self._device,
            shape=(tokens, top_k),
            rows=sum(counts.tokens_per_expert.tolist()),
            choices=prepared.choices,
            sparse=not dense and context.transport.can_skip_peers(self._device),
            relays=schedule.spread or (route != ONE_HOP and planner.config.mode == "exact"),
            number=context.transport.order.dispatches,
            debug=context.config.debug,
        )
        own, by_node = (ids, counts.places, counts.before), route not in (ONE_HOP, DESTINATION_RAIL)

        def links() -> Links:
            return self.counter.links(*own, upload(table, self._device), by_node)

        return handle, FirstPass(links, own, planner.config.fp8)

    def _prepare(
        self, context: GroupContext, signature: Signature, metadata: MetadataExchange
    ) -> _Prepared:
        """Choose the kernels, and compile all that these shapes need, backward passes included."""
        hidden, top_k, dtype, weight_dtype, *_ = signature
        kernels, config, device = context.kernels(self._device), context.config, self._device
        choices, full = top_k if config.mode == "dedup" else 1, hidden * dtype.itemsize
        if device.type == "cuda" or kernels is HOST:
            self.warm(kernels, signature)
        payload = max(full, fp8_row_bytes(hidden) if config.fp8 else 0)
        row_bytes = wire_format(payload, choices, weight_dtype.itemsize, True).row_bytes, full
        facts = metadata.facts | {"num_experts": str(self._experts)} | signature.facts()
        self._prepared[signature] = _Prepared(
            facts, checksum_of(facts), kernels, choices, row_bytes
        )
        return self._prepared[signature]

    def warm(self, kernels: Kernels, signature: Signature) -> None:
        """Run each kernel that such a call can need, on one token that goes nowhere."""
        (hidden, top_k, dtype, weight_dtype, *_), config = signature, self.planner.config
        ids = torch.full((1, top_k), -1, device=self._device)
        for everything in (False, True):
            _, places, before = self.counter.count(kernels, ids, [0] * HEADER, everything)
        links = self.counter.links(ids, places, before, before, False)
        tokens, weights = (
            ids.new_zeros(1, hidden, dtype=dtype),
            torch.zeros_like(ids, dtype=weight_dtype),
        )
        arguments = kernels, links, tokens, weights, config.mode == "dedup", config.fp8
        warm_row_kernels(*arguments)
        if self.planner.window_bytes:
            fabric = self.planner.fabric
            warm_row_kernels(*arguments, len(fabric.members[fabric.node_of[self._rank]]))

    def _check_memory(
        self, context: GroupContext, traffic: TokenTraffic, selection: Selection, rows: int
    ) -> None:
        """Warn if the group cannot keep to `relay_memory`, or if this rank's `rows` did not."""
        cap, row_bytes = context.config.relay_memory, traffic.row_bytes[0]
        expected = 0.0
        if selection.chunks > self.planner.blocks:
            route = selection.candidate.route
            sizes = traffic.buffer_rows(route), context.transport.size, self.planner.blocks
            # Collectives can make do with one buffer of each kind.
            expected = arena_rows(*sizes, selection.chunks) * row_bytes / (1 + (route != WINDOWS))
        if (needed := int(max(expected, rows * row_bytes))) > cap:
            log_once = context.log_once
            warn = log_once.warn_once if expected > cap else log_once.warn_from_any_rank
            warn(
                f"relay_memory is {cap} bytes, but the smallest rounds for these tokens need about "
                f"{needed}, and take that. Raise it, or dispatch fewer at once.",
                "relay_memory",
            )

    def _account(
        self, context: GroupContext, layer: str, counted: _Counted, selection: Selection
    ) -> None:
        (_, ids, counts, traffic), accounts = counted, context.accounts
        context.tuner.chose(selection.candidate.route, selection.chunks)
        if not recomputing():
            accounts.record(layer, ids, self._experts, traffic.row_bytes[1])
            accounts.stats.routed_rows += traffic.volume.copies
            if counts.choices is None:  # each rank tells its experts' load in the next call
                self._unentered = layer
            else:
                accounts.stats.add_load(layer, counts.choices.sum(axis=0))
        if counts.choices is not None and accounts.stats.budget.is_due():
            with accounts.stats.budget.spending():
                accounts.stats.add_snapshot(
                    *dispatch_snapshot(traffic, selection.candidate, counts.choices)
                )
