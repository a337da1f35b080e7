"""The executor of one dispatch's schedule. The same code serves gloo and NCCL.

Going out copies rows to their slots. Coming back sums the slots, with the steps and rounds run from
last to first and senders and receivers swapped. Each is the other's backward pass, so a handle
serves all four with no new plan and no sync. It holds no activation and no buffer, so any number of
handles can wait between forward and backward.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nimble_kernels import Kernels
from nimble_kernels.fp8 import fp8_row_bytes
from nimble_kernels.link_rows import Links
from nimble_kernels.row_map import RowMap, Rows, Step, WireFormat, wire_format
from nimble_kernels.scatter_rows import Launch
from nimble_kernels.tables import aligned
from nimble_kernels.windows import Windows
from nimble_moe.dispatch.schedule import TokenSchedule
from nimble_moe.group.metadata_exchange import check_same_call
from nimble_moe.group.profiling import phase
from nimble_moe.group.steering import CallTiming
from nimble_moe.telemetry.metrics import totals
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.custom_ops import hidden_from_modes
from nimble_moe.transport.streams import CommEvent, without_record_stream
from nimble_moe.transport.tensor_forms import materialized


class ExchangePass:
    """One of a layer's four exchanges, from its first launch to the wait for it.

    With `pause`, only its first round is issued until `finish` is called.
    """

    def __init__(self, name: str, pause: bool = False) -> None:
        self.name, self.pause = name, pause
        self.timing: CallTiming | None = None
        self.tag = 0  # as in a WireFormat
        self.event: CommEvent | None = None  # stays None if a checkpoint had saved the result
        self.rest: Iterator[None] | None = None

    def finish(self) -> None:
        rest, self.rest = self.rest, None
        if rest is not None:
            with torch.no_grad(), hidden_from_modes():
                next(rest, None)

    def wait(self) -> None:
        if self.event is not None:
            self.event.wait()


@dataclass(frozen=True)
class FirstPass:
    """What a forward dispatch needs to fill the handle's slots."""

    links: Callable[[], Links]  # it is called on the communication stream
    crossing: tuple[Tensor, ...]  # the caller's tensors among them
    fp8: bool


@dataclass(eq=False)
class DispatchHandle:
    transport: Transport
    kernels: Kernels
    schedule: TokenSchedule
    device: torch.device
    shape: tuple[int, int]  # of the expert ids
    rows: int  # that the experts received
    choices: int  # as in a WireFormat
    sparse: bool  # rounds are sends and receives to the peers that have rows
    relays: bool  # for the metrics
    number: int  # among the group's dispatches
    debug: bool
    row_map: RowMap | None = None  # the first pass makes it, on the communication stream

    def scatter(
        self,
        call: ExchangePass,
        tokens: Tensor,
        weights: Tensor | None,
        first: FirstPass | None = None,
    ) -> list[Tensor]:
        """Copy tokens [T, H] to the experts' rows [R, H], and `weights` [T, K] to theirs [R]."""
        tokens, hidden = aligned(materialized(tokens)), tokens.shape[1]
        inputs, outputs = [tokens], [self._new_rows(tokens, self.rows, hidden)]
        if weights is not None:
            inputs.append(aligned(materialized(weights)))
            outputs.append(self._new_rows(weights, self.rows))
        fp8 = first is not None and first.fp8
        payload = fp8_row_bytes(hidden) if fp8 else hidden * tokens.element_size()
        wire = wire_format(payload, self.choices, _size_of(weights), first is not None)
        crossing = () if first is None else first.crossing
        if first is None:
            self._take_tag(call, tokens, weights)
        self._run(call, (inputs, outputs), wire, partial(self._copies, first), crossing, False)
        return outputs

    def reduce(
        self, call: ExchangePass, rows: Tensor, weights: Tensor | None, scales: Tensor | None = None
    ) -> list[Tensor]:
        """Sum the experts' rows [R, H] into tokens [T, H], and return `weights` [R] as [T, K].

        `scales` [R], in the accumulator's dtype, multiply the rows first.
        """
        rows, hidden = aligned(materialized(rows)), rows.shape[1]
        inputs, outputs = [rows], [rows.new_empty((self.shape[0], hidden))]
        if weights is not None:
            inputs.append(aligned(materialized(weights)))
            outputs.append(weights.new_empty(self.shape))
        wire = wire_format(hidden * rows.element_size(), self.choices, _size_of(weights), False)
        self._take_tag(call, rows, weights)
        sums = partial(self.kernels.reduce_rows, row_map=self.row_map, scales=scales)
        self._run(call, (outputs, inputs), wire, sums, () if scales is None else (scales,), True)
        return outputs

    def check_order(self, call: ExchangePass) -> None:
        """With `debug=True`, raise on every rank unless all are about to make this pass."""
        if self.debug:
            check_same_call(self.transport, f"{call.name} of dispatch {self.number}", self.device)

    def _new_rows(self, like: Tensor, *shape: int) -> Tensor:
        return like.new_empty(shape)

    def _take_tag(self, call: ExchangePass, rows: Tensor, weights: Tensor | None) -> None:
        exchange = (
            f"{call.name} of dispatch {self.number} with rows of {rows.shape[1]} {rows.dtype}"
        )
        call.tag = self.transport.order.add(exchange)

    def _copies(self, first: FirstPass | None, rows: Rows) -> Launch:
        if first is None:
            return self.kernels.scatter_rows(rows, self.row_map, None, False)
        links = first.links()
        if self.row_map is None:
            slots = links.table.new_empty((self.schedule.items, self.shape[1] + 1))
            self.row_map = RowMap(slots, slots.new_empty(self.shape))
        return self.kernels.scatter_rows(rows, self.row_map, links, first.fp8)

    def _run(
        self,
        call: ExchangePass,
        ends: tuple[list[Tensor], list[Tensor]],
        wire: WireFormat,
        prepare: Callable[[Rows], Launch],
        crossing: tuple[Tensor, ...],
        reverse: bool,
    ) -> None:
        """`ends` are the rows, and perhaps the weights, at the source and at the experts."""
        if call.pause:  # what is written after the pause must not count as a change in place
            ends = [each.data for each in ends[0]], [each.data for each in ends[1]]
        tokens, expert_rows = ends[0][0], ends[1][0]
        ours, theirs = (ends[0][1], ends[1][1]) if len(ends[0]) > 1 else (None, None)
        call.event = event = CommEvent(self.device)

        def issue_all() -> Iterator[None]:
            with phase(self.transport, call.name, event, call.timing):
                with event.issue(*ends[0], *ends[1], *crossing):
                    arena, windows = self._buffers(call, wire, reverse)
                    rows = Rows(tokens, arena, expert_rows, wire, ours, theirs, call.tag, windows)
                    rounds = self._rounds(rows, prepare(rows), reverse)
                    for _ in rounds:
                        if call.pause:
                            break
                if call.pause:
                    yield
                    with event.resume():
                        for _ in rounds:
                            pass

        rest = issue_all()
        next(rest, None)
        call.rest = rest if call.pause else None

    def _buffers(
        self, call: ExchangePass, wire: WireFormat, reverse: bool
    ) -> tuple[Tensor, Windows | None]:
        shape = max(self.schedule.arena_rows, 1), wire.row_bytes
        return torch.empty(shape, dtype=torch.uint8, device=self.device), None

    def _step(
        self, launch: Launch, step: Step, number: int, wire: WireFormat, reverse: bool
    ) -> None:
        if step.items:
            launch(step)

    def _rounds(self, rows: Rows, launch: Launch, reverse: bool) -> Iterator[None]:
        """Issue all steps and rounds. It yields when a round has been issued."""
        transport, schedule, wire = self.transport, self.schedule, rows.wire
        sends, receives, steps = schedule[:3]
        if reverse:
            sends, receives, steps = receives[::-1], sends[::-1], steps[::-1]
        # Before they leave, or the NIC's counters would take these bytes for another job's.
        transport.count_both(schedule.totals[::-1] if reverse else schedule.totals, wire.row_bytes)
        buffer, count = without_record_stream(rows.arena), len(sends)
        for t, (out, into) in enumerate(zip(sends, receives, strict=True)):
            self._step(launch, steps[2 * t], 2 * t, wire, reverse)
            posted = None
            if out.start < out.end or into.start < into.end or not self.sparse:
                sent, received = buffer[out.start : out.end], buffer[into.start : into.end]
                part = f"round {t + 1} of {count}"
                posted = transport.post(received, sent, into.splits, out.splits, part, self.sparse)
                totals.rounds += 1
                totals.bytes_sent += (out.end - out.start) * wire.payload
                yield
            else:
                transport.issued += 1  # so that the watchdog's numbers are the same on all ranks
            self._step(launch, steps[2 * t + 1], 2 * t + 1, wire, reverse)
            if posted is not None:
                transport.wait(posted)
        self._step(launch, steps[-1], 2 * count, wire, reverse)
        totals.exchanges += 1
        totals.relayed_exchanges += self.relays
        totals.bytes_relayed += schedule.relayed_rows[reverse] * wire.payload
        totals.peak_buffer_bytes = max(totals.peak_buffer_bytes, rows.arena.nbytes)


def _size_of(weights: Tensor | None) -> int:
    return 0 if weights is None else weights.element_size()
