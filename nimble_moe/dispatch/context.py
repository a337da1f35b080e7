"""A forward dispatch from start to end, and the state that a group keeps between dispatches.

Start at `DispatchContext.dispatch`. Until the first round has been issued, the links are idle and
the device waits for the host. So whatever depends only on shapes is cached, and predictions,
warnings and metrics are left until the rows are on their way.
"""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels import HOST, TORCH, Kernels
from nimble_kernels.fill_slots import SlotInputs
from nimble_kernels.fp8 import fp8_row_bytes
from nimble_kernels.row_map import MAX_SLOT_ROWS, wire_format
from nimble_kernels.tables import upload
from nimble_kernels.views import aligned
from nimble_kernels.warmup import warm_row_kernels
from nimble_moe.dispatch.arguments import (
    NO_LENDING,
    CallSignature,
    DispatchInputs,
    Lending,
    check_dispatch,
)
from nimble_moe.dispatch.counts import TokenCounter, TokenCounts
from nimble_moe.dispatch.handle import DispatchHandle, ExchangePass, FirstPass
from nimble_moe.dispatch.lending_counts import LendingCounter
from nimble_moe.dispatch.route_selector import RouteSelector, Selection
from nimble_moe.dispatch.schedule import build_schedule
from nimble_moe.dispatch.schedule_tables import ScheduleSpec, TokenSchedule
from nimble_moe.dispatch.snapshot import dispatch_snapshot
from nimble_moe.dispatch.weight_transfer import RankLoans
from nimble_moe.dispatch.window_handle import WindowHandle
from nimble_moe.dispatch.window_schedule import build_window_schedule
from nimble_moe.errors import ExpertOutOfRange, NimbleError, format_ranks
from nimble_moe.group.context import GroupContext
from nimble_moe.group.layers import is_recomputing
from nimble_moe.group.measurement import PASS_NAME
from nimble_moe.group.metadata_exchange import (
    HEADER_LENGTH,
    MetadataExchange,
    facts_checksum,
)
from nimble_moe.group.steering import LinkSteering
from nimble_moe.group.verdict import LAYER
from nimble_moe.planning.loans import ExpertShape, LoanPlanner, Loans, typical_parameters
from nimble_moe.planning.route_names import DESTINATION_RAIL, ONE_HOP, PLANNER, WINDOWS
from nimble_moe.planning.token_blocks import OUT_OF_RANGE, ROWS, chunk_edges
from nimble_moe.planning.token_costs import RowBytes
from nimble_moe.planning.token_memory import TokenVolume, arena_rows, summarize_volume
from nimble_moe.planning.token_planner import Candidate, TokenTraffic
from nimble_moe.telemetry.totals import record_planning_time
from nimble_moe.transport.streams import is_capturing
from nimble_moe.transport.tensor_forms import materialized


class _CallSetup(NamedTuple):
    """What depends only on a call's signature, and so is computed once for each signature."""

    facts: dict[str, str]  # what the ranks must agree on
    checksum: int  # of `facts`
    kernels: Kernels
    choices_per_row: int  # as in a DispatchHandle
    row_bytes: RowBytes
    loan_planner: Callable[[], LoanPlanner]  # cached, since most jobs never need one


class _CountedCall(NamedTuple):
    """A dispatch after its count gather."""

    setup: _CallSetup
    router_ids: Tensor  # [T, K] int64, aligned for the kernels
    traffic: TokenTraffic
    loans: Loans | None  # None if the layer has no spare slots
    # If there are any loans, the next three count the spare slots as experts.
    expert_ids: Tensor
    counter: TokenCounter
    counts: TokenCounts


class DispatchContext:
    """Runs the forward dispatches of all of a group's layers with the same experts and device.

    The GroupContext owns this object. To avoid a reference cycle, this object does not keep the
    GroupContext, and each call passes it in.

    Args:
        context: the group's.
        num_experts: the experts of the whole group.
        device: where the tokens will be.
        lending: the layers' spare slots, and the size of their experts.

    Attributes:
        last_selection: the route of the latest dispatch, or None before the first.
    """

    def __init__(
        self,
        context: GroupContext,
        num_experts: int,
        device: torch.device,
        lending: Lending = NO_LENDING,
    ) -> None:
        self.num_experts = num_experts
        self._lending = lending
        self._device = device
        self._rank = context.transport.rank
        self.planner = context.token_planner(device)
        arguments = self.planner, self._rank, num_experts, device
        spare = lending.spare_experts
        self.counter = LendingCounter(*arguments, spare) if spare else TokenCounter(*arguments)
        self.selector = RouteSelector(self.planner, context.tuner)
        self.last_selection: Selection | None = None
        self._setups: dict[CallSignature, _CallSetup] = {}
        # The previous call's layer, if its experts' load is to arrive with the next count gather.
        self._layer_awaiting_load: str | None = None

    def dispatch(
        self,
        context: GroupContext,
        layer: str | None,
        inputs: DispatchInputs,
        grad_enabled: bool,
        call: ExchangePass,
    ) -> tuple[list[Tensor], DispatchHandle]:
        """Count, plan and issue one forward dispatch. Collective, with one host sync.

        Args:
            context: the group's.
            layer: the layer's name, or None to leave the call out of its metrics and recording.
            inputs: the user's tensors, not yet checked.
            grad_enabled: the user's grad mode.
            call: the pass to issue. Wait for it before reading the rows and weights.

        Returns:
            The three tensors of a Routed, and the handle for the later passes. If there are no
            loans, `tokens_per_expert` lacks the spare slots.

        Raises:
            NimbleError: on every rank, if any rank's inputs are bad or the ranks disagree.
        """
        gather_all = self.selector.wants_all_counts
        counted = self._count(context, inputs, grad_enabled, gather_all, context.steering)
        began = time.perf_counter()
        selection = self.last_selection = self.selector.select(counted.traffic, gather_all)
        handle, first_pass = self._plan(
            context, counted, selection.candidate.route, selection.chunks
        )
        record_planning_time(time.perf_counter() - began)
        call.timing = context.timing
        outputs = handle.scatter(call, inputs.tokens, inputs.weights, first_pass)

        # The rest is done while the rows travel.
        if selection.is_comparable and context.steering:
            seconds = self.selector.predict_seconds(selection, counted.traffic, gather_all)
            seconds += self.planner.costs.split_seconds(context.transport.size)
            context.steering.set_prediction(seconds, selection.tuning, selection.candidate)
        self._warn_if_over_memory(context, counted.traffic, selection, handle.schedule.arena_rows)
        if layer is not None:
            self._record_stats(context, layer, counted, selection)
        return [*outputs, torch.from_numpy(counted.counts.tokens_per_expert)], handle

    def observe(
        self, context: GroupContext, layer: str, tokens: Tensor, expert_ids: Tensor
    ) -> None:
        """Count a dispatch and rank its routes for the metrics, but send no rows. Collective."""
        # There are no weights, so the ids stand in: they have the right shape and device.
        inputs = DispatchInputs(tokens, expert_ids, weights=expert_ids)
        counted = self._count(
            context, inputs, grad_enabled=False, gather_all=True, steering=context.steering
        )
        began = time.perf_counter()
        selection = self.selector.preview(counted.traffic)
        record_planning_time(time.perf_counter() - began)
        rows_by_source = counted.counts.rows_by_source
        assert rows_by_source is not None
        loan_planner = counted.setup.loan_planner()
        loans = loan_planner.plan(rows_by_source.sum(axis=0, dtype=np.int64))
        self._record_stats(context, layer, counted._replace(loans=loans), selection)
        verdict = context.verdict(LAYER)
        verdict.add_dispatch(counted.traffic, rows_by_source, expert_ids.shape[1], loans)

    def repeat(self, context: GroupContext, inputs: DispatchInputs, candidate: Candidate) -> None:
        """Count, plan, dispatch and combine on a given route, and drop the results. Collective.

        The tuner, the link health controller and the recording see nothing of it.
        """
        gather_all = candidate.route == PLANNER
        counted = self._count(context, inputs, False, gather_all, steering=None)
        self._round_trip(context, counted, inputs, candidate, PASS_NAME, returns_weights=False)

    def run_round_trips(
        self, context: GroupContext, inputs: DispatchInputs, candidates: list[Candidate]
    ) -> list[list[Tensor]]:
        """Dispatch and combine on each given route, for a self-test. Collective.

        Nothing is timed or recorded. Returns four tensors for each route: the experts' rows and
        weights, and the sums and weights that came back.
        """
        counted = self._count(context, inputs, grad_enabled=False, gather_all=False, steering=None)
        return [
            self._round_trip(context, counted, inputs, each, "self_test", returns_weights=True)
            for each in candidates
        ]

    def _round_trip(
        self,
        context: GroupContext,
        counted: _CountedCall,
        inputs: DispatchInputs,
        candidate: Candidate,
        name: str,
        returns_weights: bool,
    ) -> list[Tensor]:
        """Plan and run a dispatch, and combine its rows as they arrived. Return all outputs."""
        chunks = max(candidate.chunks, counted.traffic.min_chunks(candidate.route))
        handle, first_pass = self._plan(context, counted, candidate.route, chunks)
        dispatch_call, combine_call = ExchangePass(name), ExchangePass(name)
        rows, weights = handle.scatter(dispatch_call, inputs.tokens, inputs.weights, first_pass)
        dispatch_call.wait()
        returned = handle.reduce(combine_call, rows, weights if returns_weights else None)
        combine_call.wait()
        return [rows, weights, *returned]

    def compile_kernels(self, kernels: Kernels, signature: CallSignature) -> None:
        """Compile every kernel that calls with this signature can need, in all four passes.

        It runs each kernel on one token that has no expert, and does not communicate.
        """
        ids = torch.full((1, signature.top_k), -1, device=self._device)
        self._compile_kernels_of(self.counter, kernels, signature, ids)
        if isinstance(self.counter, LendingCounter):
            self.counter.compile_kernels(kernels, ids)
            self._compile_kernels_of(self.counter.with_slots, kernels, signature, ids)

    def _compile_kernels_of(
        self, counter: TokenCounter, kernels: Kernels, signature: CallSignature, ids: Tensor
    ) -> None:
        """Compile the kernels that specialise on a counter's number of experts, and the others."""
        planner = self.planner
        for gather_all in (False, True):
            _, places, rows_before = counter.count(kernels, ids, [0] * HEADER_LENGTH, gather_all)
        # Any int32 tensor can stand in for the schedule's table.
        slot_inputs = counter.make_slot_inputs(ids, places, rows_before, rows_before, by_node=False)
        tokens = ids.new_zeros(1, signature.hidden, dtype=signature.dtype)
        weights = torch.zeros_like(ids, dtype=signature.weight_dtype)
        is_dedup, fp8 = planner.config.mode == "dedup", planner.config.fp8
        warm_row_kernels(kernels, slot_inputs, tokens, weights, is_dedup, fp8)
        if planner.window_bytes:
            num_windows = len(planner.fabric.members[planner.fabric.node_of[self._rank]])
            warm_row_kernels(kernels, slot_inputs, tokens, weights, is_dedup, fp8, num_windows)

    # Before the count gather, and the gather itself.

    def _count(
        self,
        context: GroupContext,
        inputs: DispatchInputs,
        grad_enabled: bool,
        gather_all: bool,
        steering: LinkSteering | None,
    ) -> _CountedCall:
        """Run the count gather, which raises on every rank if any rank's inputs are bad."""
        if is_capturing(inputs.tokens):
            raise NimbleError(
                "A dispatch cannot be captured in a CUDA graph, since its sizes change with every "
                "step. Capture the layers around it instead."
            )
        metadata = context.dispatch_metadata(self._device, steering)
        try:
            setup = self._check_inputs(context, metadata, inputs, grad_enabled)
            kernels = setup.kernels
            ids = aligned(materialized(inputs.expert_ids).long())
        except NimbleError as error:  # join the gather with no tokens, to tell the other ranks
            metadata.failure = str(error)
            kernels = TORCH
            ids = torch.empty((0, 1), dtype=torch.int64, device=self._device)
        counts = self.counter.exchange(metadata, kernels, ids, gather_all)

        if self._layer_awaiting_load is not None:
            context.stats.add_load(self._layer_awaiting_load, counts.previous_load)
            self._layer_awaiting_load = None
        volume = summarize_volume(counts.block_counts.summary, self.planner.rails.node_of)
        self._check_counts(context, counts, volume, top_k=ids.shape[1])
        counter, expert_ids, loans = self.counter, ids, None
        if isinstance(counter, LendingCounter):
            loans, expert_ids, counts = counter.lend(setup.loan_planner(), kernels, ids, counts)
            counter = counter.with_slots if len(loans.table) else counter
        traffic = TokenTraffic(self.planner, counts.block_counts, volume, setup.row_bytes)
        return _CountedCall(setup, ids, traffic, loans, expert_ids, counter, counts)

    def _check_inputs(
        self,
        context: GroupContext,
        metadata: MetadataExchange,
        inputs: DispatchInputs,
        grad_enabled: bool,
    ) -> _CallSetup:
        """Check this rank's inputs, and give `metadata` the facts that the ranks must agree on."""
        signature = check_dispatch(inputs, context.config.fp8, grad_enabled)
        if inputs.tokens.device != self._device:
            context.kernels(inputs.tokens.device)  # raises: the group cannot carry such tensors
        setup = self._setups.get(signature)
        if setup is None:  # the first call with this signature
            setup = self._make_setup(context, signature, metadata.facts)
            if self._device.type == "cuda" or setup.kernels is HOST:
                self.compile_kernels(setup.kernels, signature)
            self._setups[signature] = setup
        metadata.facts = setup.facts
        metadata.checksum = setup.checksum
        return setup

    def _make_setup(
        self, context: GroupContext, signature: CallSignature, call_facts: dict[str, str]
    ) -> _CallSetup:
        config = context.config
        facts = call_facts | {"num_experts": str(self.num_experts)} | signature.facts()
        facts |= self._lending.facts()
        choices_per_row = signature.top_k if config.mode == "dedup" else 1
        token_bytes = signature.hidden * signature.dtype.itemsize
        # Only the forward dispatch is quantised, so fp8 does not make the widest row narrower.
        max_payload = max(token_bytes, fp8_row_bytes(signature.hidden) if config.fp8 else 0)
        widest = wire_format(max_payload, choices_per_row, signature.weight_dtype.itemsize, True)
        kernels = context.kernels(self._device)
        row_bytes = RowBytes(widest.row_bytes, token_bytes)

        spare_experts, expert_size = self._lending
        parameters = expert_size or typical_parameters(signature.hidden)
        shape = ExpertShape(signature.hidden, parameters, signature.dtype.itemsize)
        # A layer that is only observed reports what one spare slot would do.
        loan_planner = cache(
            partial(LoanPlanner, self.planner, self.num_experts, spare_experts or 1, shape)
        )
        checksum = facts_checksum(facts)
        return _CallSetup(facts, checksum, kernels, choices_per_row, row_bytes, loan_planner)

    def _check_counts(
        self, context: GroupContext, counts: TokenCounts, volume: TokenVolume, top_k: int
    ) -> None:
        """Raise for errors that show only in the counts. All ranks see the same, so all raise."""
        if volume.out_of_range:
            bad_ranks = np.flatnonzero(counts.block_counts.summary[:, ROWS, OUT_OF_RANGE])
            raise ExpertOutOfRange(
                f"On {format_ranks([context.transport.global_ranks[r] for r in bad_ranks])}: "
                f"{volume.out_of_range} expert id(s) are out of range. "
                f"Use 0 to {self.num_experts - 1}, or -1 for no expert."
            )
        max_expert_rows = min(volume.copies, (volume.max_to_gpu + volume.max_from_gpu) * top_k)
        if max_expert_rows >= MAX_SLOT_ROWS:
            raise NimbleError(
                f"One rank's experts could get {MAX_SLOT_ROWS} rows or more, which is too many. "
                "Dispatch fewer tokens at once."
            )

    # Between the count gather and the first round.

    def _plan(
        self, context: GroupContext, counted: _CountedCall, route: str, chunks: int
    ) -> tuple[DispatchHandle, FirstPass]:
        """Split the rows over a route's paths, and build this rank's schedule and its handle."""
        planner, counts, traffic = self.planner, counted.counts, counted.traffic
        spec = ScheduleSpec(
            self._rank,
            counted.expert_ids.shape[0],
            chunk_edges(context.transport.size, planner.blocks, chunks)[self._rank],
            chunks + planner.hops(route) - 1,
            traffic.arena_budget,
        )
        pieces = traffic.pieces(route, chunks, self._rank)
        arguments = pieces, counts.block_counts, planner.rails, counts.first_rows, spec
        handle_type: Callable[..., DispatchHandle] = DispatchHandle
        if route == WINDOWS and context.window is not None:
            window_schedule, table = build_window_schedule(*arguments)
            schedule = window_schedule.base
            handle_type = partial(
                WindowHandle,
                window=context.window,
                local_peer_rows=window_schedule.local_peer_rows,
                relay_memory=context.config.relay_memory,
            )
        else:
            schedule, table = build_schedule(*arguments)
        handle = self._make_handle(context, counted, route, schedule, handle_type)
        return handle, self._make_first_pass(counted, route, table)

    def _make_handle(
        self,
        context: GroupContext,
        counted: _CountedCall,
        route: str,
        schedule: TokenSchedule,
        handle_type: Callable[..., DispatchHandle],
    ) -> DispatchHandle:
        """Wrap a schedule in a handle, which takes the group's next dispatch number."""
        transport = context.transport
        num_tokens, top_k = counted.expert_ids.shape
        # One hop uses the backend's all-to-all if over half of all pairs of ranks have rows.
        is_dense = route == ONE_HOP and counted.traffic.volume.pairs > context.dense_pair_threshold
        # Stock's path is one hop, so in exact mode any other route counts as relayed.
        is_exact_detour = route != ONE_HOP and self.planner.config.mode == "exact"
        transport.order.dispatches += 1
        handle = handle_type(
            transport,
            counted.setup.kernels,
            schedule,
            self._device,
            ids_shape=(num_tokens, top_k),
            num_expert_rows=sum(counted.counts.tokens_per_expert.tolist()),
            choices_per_row=counted.setup.choices_per_row,
            is_sparse=not is_dense and transport.can_skip_peers(self._device),
            is_relayed=schedule.is_spread or is_exact_detour,
            number=transport.order.dispatches,
            debug=context.config.debug,
        )
        if counted.loans is not None:
            handle.loans = RankLoans.of_rank(counted.loans, self._rank)
        return handle

    def _make_first_pass(self, counted: _CountedCall, route: str, table: np.ndarray) -> FirstPass:
        """Describe how to compute the slots. `table` is uploaded on the communication stream."""
        count_tensors = counted.expert_ids, counted.counts.places, counted.counts.rows_before
        by_node = route not in (ONE_HOP, DESTINATION_RAIL)

        def make_slot_inputs() -> SlotInputs:
            return counted.counter.make_slot_inputs(
                *count_tensors, upload(table, self._device), by_node
            )

        return FirstPass(make_slot_inputs, count_tensors, self.planner.config.fp8)

    # While the rows travel.

    def _warn_if_over_memory(
        self, context: GroupContext, traffic: TokenTraffic, selection: Selection, own_rows: int
    ) -> None:
        """Warn once if the group's estimate, or this rank's arena, exceeds `relay_memory`."""
        limit, row_bytes = context.config.relay_memory, traffic.row_bytes.widest
        estimate = 0.0
        if selection.chunks > self.planner.blocks:  # otherwise the estimate is within the limit
            route = selection.candidate.route
            estimate = row_bytes * arena_rows(
                traffic.buffer_rows(route),
                context.transport.size,
                self.planner.blocks,
                selection.chunks,
            )
            if route != WINDOWS:  # collectives can give up overlap, which halves their buffers
                estimate /= 2
        needed = int(max(estimate, own_rows * row_bytes))
        if needed > limit:
            # All ranks have the same estimate, but only this rank knows the size of its arena.
            log_once = context.log_once
            warn = log_once.warn_once if estimate > limit else log_once.warn_from_any_rank
            warn(
                f"relay_memory is {limit} bytes, but even the smallest rounds for these tokens "
                f"need about {needed}, so the limit is exceeded. Raise relay_memory, or dispatch "
                "fewer tokens at once.",
                "relay_memory",
            )

    def _record_stats(
        self, context: GroupContext, layer: str, counted: _CountedCall, selection: Selection
    ) -> None:
        """Add the call to the group's stats, and to its recording if there is one."""
        ids, counts, traffic, loans = (
            counted.router_ids,
            counted.counts,
            counted.traffic,
            counted.loans,
        )
        context.tuner.record_choice(selection.candidate.route, selection.chunks)
        if not is_recomputing():
            context.recording.add_call(layer, ids, self.num_experts, traffic.row_bytes.token)
            context.stats.routed_rows += traffic.volume.copies
            if loans is not None:
                context.stats.add_loans(layer, loans)
            elif counts.rows_by_source is None:
                self._layer_awaiting_load = layer
            else:
                context.stats.add_load(layer, counts.rows_by_source.sum(axis=0))
        if counts.rows_by_source is not None and context.stats.snapshot_budget.is_due():
            with context.stats.snapshot_budget.spending():
                context.stats.add_snapshot(
                    *dispatch_snapshot(traffic, selection.candidate, counts.rows_by_source)
                )
