"""Runs one dispatch's schedule. The same code serves gloo and NCCL.

A *scatter* copies each row to its slots, on the way to the experts. A *reduce* sums the slots on
the way back: it runs the same steps and rounds from last to first, with senders and receivers
swapped. So one handle runs all four passes of a layer, with no further planning or host sync:

    dispatch_forward    scatter, which also computes the slots
    combine_forward     reduce
    combine_backward    scatter
    dispatch_backward   reduce

A handle holds no activation and no buffer, so any number of handles can be kept between forward
and backward.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from nimble_kernels import Kernels
from nimble_kernels.fill_slots import SlotInputs
from nimble_kernels.fp8 import fp8_row_bytes
from nimble_kernels.row_map import ItemRange, Launch, PassTensors, RowMap, WireFormat, wire_format
from nimble_kernels.views import aligned
from nimble_kernels.windows import MappedWindows
from nimble_moe.dispatch.schedule_tables import TokenSchedule
from nimble_moe.dispatch.weight_transfer import NO_LOANS, RankLoans, count_messages
from nimble_moe.group.metadata_exchange import check_same_call
from nimble_moe.group.profiling import timed_exchange
from nimble_moe.group.steering import CallTiming
from nimble_moe.telemetry.totals import totals
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.custom_ops import hidden_from_modes
from nimble_moe.transport.point_to_point import Message
from nimble_moe.transport.streams import CommEvent, without_record_stream
from nimble_moe.transport.tensor_forms import materialized


class ExchangePass:
    """One of a layer's four passes, from its first launch until the caller has waited for it.

    Attributes:
        name: such as "dispatch_forward", for profiles and error messages.
        pause: whether to issue only the first round, and leave the others to `finish`.
        timing: where the pass's duration is recorded, if this pass is timed.
        tag: identifies the pass in the rows that it sends, as a WireFormat describes.
        event: marks the end of the pass on the communication stream. It stays None in a recompute
            for which a checkpoint has saved the result.
        remaining_rounds: while the pass is paused, a generator that issues the rest of it.
        extra_messages: lent experts' weights, which cross NVLink while the first rows cross the
            network.
    """

    def __init__(self, name: str, pause: bool = False) -> None:
        self.name = name
        self.pause = pause
        self.timing: CallTiming | None = None
        self.tag = 0
        self.event: CommEvent | None = None
        self.remaining_rounds: Iterator[None] | None = None
        self.extra_messages: Sequence[Message] = ()

    def finish(self) -> None:
        """Issue the remaining rounds of a paused pass."""
        remaining, self.remaining_rounds = self.remaining_rounds, None
        if remaining is not None:
            with torch.no_grad(), hidden_from_modes():
                next(remaining, None)

    def wait(self) -> None:
        """Make the current stream wait for the pass. The host does not wait."""
        if self.event is not None:
            self.event.wait()


@dataclass(frozen=True)
class FirstPass:
    """What only a forward dispatch needs, since it computes the slots that later passes read."""

    make_slot_inputs: Callable[[], SlotInputs]  # it is called on the communication stream
    # The tensors of the caller's stream that `make_slot_inputs` uses. They are kept until the wait.
    keep_alive: tuple[Tensor, ...]
    fp8: bool  # whether to quantise the tokens for the wire


class _Endpoints(NamedTuple):
    """A pass's inputs and outputs. A scatter writes the experts' tensors, a reduce the source's."""

    tokens: Tensor  # [T, H], at the source
    expert_rows: Tensor  # [R, H], at the experts
    token_weights: Tensor | None  # [T, K], at the source
    expert_weights: Tensor | None  # [R], at the experts


@dataclass(eq=False)
class DispatchHandle:
    """One rank's schedule and slots for one dispatch, which all four of its passes use.

    `scatter` and `reduce` are collective. They only issue the work: the outputs are valid once
    `call.wait()` has been called.
    """

    transport: Transport
    kernels: Kernels
    schedule: TokenSchedule
    device: torch.device
    ids_shape: tuple[int, int]  # (T, K)
    num_expert_rows: int  # R, the rows that this rank's experts receive
    choices_per_row: int  # the expert choices that a row carries: K in dedup mode, and otherwise 1
    is_sparse: bool  # a round is sends and receives to the peers with rows, not an all-to-all
    is_relayed: bool  # whether the metrics count its passes as relayed exchanges
    number: int  # its position among the group's dispatches, the same on all ranks
    debug: bool  # Config.debug
    row_map: RowMap | None = None  # the slots. The first pass allocates and fills them.
    loans: RankLoans = NO_LOANS  # the experts that this rank lends and borrows

    _FIRST_NETWORK_ROUND: ClassVar[int] = 0

    def scatter(
        self,
        call: ExchangePass,
        tokens: Tensor,
        weights: Tensor | None,
        first_pass: FirstPass | None = None,
    ) -> list[Tensor]:
        """Copy each token to the experts that it chose.

        Args:
            call: the pass that this is.
            tokens: [T, H].
            weights: [T, K] to send along, or None.
            first_pass: given in a forward dispatch, and only then.

        Returns:
            The experts' rows [R, H], followed by their weights [R] if `weights` were given.
        """
        tokens = aligned(materialized(tokens))
        hidden = tokens.shape[1]
        expert_rows = self._new_expert_tensor(tokens, self.num_expert_rows, hidden)
        expert_weights, weight_bytes = None, 0
        if weights is not None:
            weights = aligned(materialized(weights))
            expert_weights = self._new_expert_tensor(weights, self.num_expert_rows)
            weight_bytes = weights.element_size()

        payload_bytes = hidden * tokens.element_size()
        keep_alive: tuple[Tensor, ...] = ()
        if first_pass is None:
            self._tag_pass(call, tokens, weights)
        else:
            keep_alive = first_pass.keep_alive
            if first_pass.fp8:
                payload_bytes = fp8_row_bytes(hidden)
        carries_expert_ids = first_pass is not None
        wire = wire_format(payload_bytes, self.choices_per_row, weight_bytes, carries_expert_ids)
        endpoints = _Endpoints(tokens, expert_rows, weights, expert_weights)
        make_launch = partial(self._make_scatter_launch, first_pass)
        self._run(call, endpoints, wire, make_launch, keep_alive, reverse=False)
        return [expert_rows] if expert_weights is None else [expert_rows, expert_weights]

    def reduce(
        self, call: ExchangePass, rows: Tensor, weights: Tensor | None, scales: Tensor | None = None
    ) -> list[Tensor]:
        """Send the experts' rows back, and sum each token's rows.

        Args:
            call: the pass that this is.
            rows: [R, H].
            weights: [R] to send along, or None.
            scales: [R] in the dtype in which `rows` are added, to multiply them first, or None.

        Returns:
            The sums [T, H], followed by the weights as [T, K] if `weights` were given.
        """
        rows = aligned(materialized(rows))
        hidden = rows.shape[1]
        sums = rows.new_empty((self.ids_shape[0], hidden))
        token_weights, weight_bytes = None, 0
        if weights is not None:
            weights = aligned(materialized(weights))
            token_weights = weights.new_empty(self.ids_shape)
            weight_bytes = weights.element_size()

        self._tag_pass(call, rows, weights)
        wire = wire_format(hidden * rows.element_size(), self.choices_per_row, weight_bytes, False)
        endpoints = _Endpoints(sums, rows, token_weights, weights)
        make_launch = partial(self.kernels.reduce_rows, row_map=self.row_map, scales=scales)
        keep_alive = () if scales is None else (scales,)
        self._run(call, endpoints, wire, make_launch, keep_alive, reverse=True)
        return [sums] if token_weights is None else [sums, token_weights]

    def check_order(self, call: ExchangePass) -> None:
        """With `debug=True`, raise on every rank unless all ranks are about to make this pass."""
        if self.debug:
            check_same_call(self.transport, f"{call.name} of dispatch {self.number}", self.device)

    def _make_scatter_launch(self, first_pass: FirstPass | None, rows: PassTensors) -> Launch:
        """Return the function that launches a scatter's kernel for one step."""
        if first_pass is None:
            return self.kernels.scatter_rows(rows, self.row_map, None, False)
        slot_inputs = first_pass.make_slot_inputs()
        if self.row_map is None:
            top_k = self.ids_shape[1]
            slots = slot_inputs.table.new_empty((self.schedule.items, top_k + 1))
            self.row_map = RowMap(slots, slots.new_empty(self.ids_shape))
        return self.kernels.scatter_rows(rows, self.row_map, slot_inputs, first_pass.fp8)

    def _run(
        self,
        call: ExchangePass,
        endpoints: _Endpoints,
        wire: WireFormat,
        make_launch: Callable[[PassTensors], Launch],
        keep_alive: tuple[Tensor, ...],
        reverse: bool,
    ) -> None:
        """Issue a pass on the communication stream: all of it, or up to its pause.

        `keep_alive` are any further tensors of the caller's stream that the kernels use.
        """
        if call.pause:
            # The outputs are written after autograd has seen them. Aliases with separate version
            # counters keep it from taking those writes for changes in place.
            endpoints = _Endpoints._make(None if each is None else each.data for each in endpoints)
        tokens, expert_rows, token_weights, expert_weights = endpoints
        in_use = [each for each in endpoints if each is not None]
        extra, call.extra_messages = call.extra_messages, ()
        if extra:
            in_use += [message.data for message in extra]
            count_messages(self.transport, extra)
        call.event = event = CommEvent(self.device)

        def issue_pass() -> Iterator[None]:
            with timed_exchange(self.transport, call.name, event, call.timing):
                with event.issue(*in_use, *keep_alive):
                    arena, windows = self._begin_pass(call, wire, reverse)
                    rows = PassTensors(
                        tokens,
                        arena,
                        expert_rows,
                        wire,
                        token_weights,
                        expert_weights,
                        call.tag,
                        windows,
                    )
                    rounds = self._issue_rounds(rows, make_launch(rows), reverse, extra)
                    for _ in rounds:
                        if call.pause:
                            break
                if call.pause:
                    yield  # back on the caller's stream, until `call.finish()`
                    with event.resume():
                        for _ in rounds:
                            pass

        issuing = issue_pass()
        next(issuing, None)
        call.remaining_rounds = issuing if call.pause else None

    def _issue_rounds(
        self, rows: PassTensors, launch: Launch, reverse: bool, extra: Sequence[Message]
    ) -> Iterator[None]:
        """Issue all steps and rounds in order, and yield after each round has been posted."""
        transport, schedule, wire = self.transport, self.schedule, rows.wire
        sends, receives, steps = schedule.sends, schedule.receives, schedule.steps
        peer_rows = schedule.peer_rows
        if reverse:
            sends, receives, steps = receives[::-1], sends[::-1], steps[::-1]
            peer_rows = peer_rows[::-1]
        # Count the bytes before they leave. Otherwise the link monitor could see them in the NIC's
        # counters first, and attribute them to another job.
        transport.count_traffic_totals(peer_rows, wire.row_bytes)

        arena = without_record_stream(rows.arena)
        num_rounds = len(sends)
        for t, (send, receive) in enumerate(zip(sends, receives, strict=True)):
            self._run_step(launch, steps[2 * t], 2 * t, wire, reverse)
            posted = None
            messages = extra if t == self._FIRST_NETWORK_ROUND else ()
            has_rows = send.start < send.end or receive.start < receive.end
            if has_rows or messages or not self.is_sparse:
                sent = arena[send.start : send.end]
                received = arena[receive.start : receive.end]
                label = f"round {t + 1} of {num_rounds}"
                posted = transport.post(
                    received, sent, receive.splits, send.splits, label, self.is_sparse, messages
                )
                totals.rounds += 1
                totals.bytes_sent += (send.end - send.start) * wire.payload
                yield
            else:
                transport.num_issued += 1  # so that the watchdog numbers rounds alike on all ranks
            self._run_step(launch, steps[2 * t + 1], 2 * t + 1, wire, reverse)
            if posted is not None:
                transport.wait(posted)
        self._run_step(launch, steps[-1], 2 * num_rounds, wire, reverse)

        totals.exchanges += 1
        totals.relayed_exchanges += self.is_relayed
        totals.bytes_relayed += schedule.relayed_rows[reverse] * wire.payload
        totals.peak_buffer_bytes = max(totals.peak_buffer_bytes, rows.arena.nbytes)

    # WindowHandle and StaticHandle override the methods below.

    def _new_expert_tensor(self, like: Tensor, *shape: int) -> Tensor:
        """Allocate one output of a scatter."""
        return like.new_empty(shape)

    def _tag_pass(self, call: ExchangePass, rows: Tensor, weights: Tensor | None) -> None:
        """Tag a pass that has no count gather, so that ranks in different passes notice it."""
        description = (
            f"{call.name} of dispatch {self.number} with rows of {rows.shape[1]} {rows.dtype}"
        )
        call.tag = self.transport.order.add(description)

    def _begin_pass(
        self, call: ExchangePass, wire: WireFormat, reverse: bool
    ) -> tuple[Tensor, MappedWindows | None]:
        """Return the pass's arena, [rows, row bytes] uint8, and the windows if it uses any."""
        shape = max(self.schedule.arena_rows, 1), wire.row_bytes
        return torch.empty(shape, dtype=torch.uint8, device=self.device), None

    def _run_step(
        self, launch: Launch, step: ItemRange, position: int, wire: WireFormat, reverse: bool
    ) -> None:
        """Launch one step. `position` counts the steps in the order in which this pass runs."""
        if step.items:
            launch(step)
