"""One all-to-all of plain bytes, ready to run on this rank: forward, or transposed."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nimble_kernels.copy_segments import SEGMENT, Segments
from nimble_kernels.tables import as_bytes, stack_records
from nimble_moe.alltoall.executor import run_rounds
from nimble_moe.alltoall.route_selector import choose_route
from nimble_moe.group.context import GroupContext
from nimble_moe.group.metadata_exchange import check_same_call
from nimble_moe.group.profiling import phase, profiler_range
from nimble_moe.group.steering import CallTiming
from nimble_moe.planning.layout import Layout, build_layout
from nimble_moe.planning.schedule import FROM_INPUT, Schedule
from nimble_moe.telemetry.metrics import totals
from nimble_moe.transport.streams import CommEvent, capturing
from nimble_moe.transport.tensor_forms import awaited, materialized
from nimble_moe.transport.works import CommWork, HostWork

# Flows are cut at multiples of this, or of what divides them all. Rows would be too coarse: with
# equal splits, one row is often a peer's whole message.
_UNIT_BYTES = 512


@dataclass(frozen=True, eq=False)
class Relayed:
    """This rank's part in a schedule over units of `unit` bytes."""

    layout: Layout
    segments: np.ndarray  # of SEGMENT
    unit: int

    @classmethod
    def of(cls, schedule: Schedule, rank: int, units: np.ndarray, unit: int) -> "Relayed":
        layout, hops = build_layout(schedule, rank), schedule.hops
        sent_at, landed_at = (
            amounts.cumsum() - amounts for amounts in (units[rank], units[:, rank])
        )
        sending = np.flatnonzero(hops["sender"] == rank)
        landing = np.flatnonzero((hops["receiver"] == rank) & (hops["target"] == rank))
        out, into = hops[sending], hops[landing]
        own = out["parent"] == FROM_INPUT
        read = np.where(
            own, sent_at[out["target"]] + out["start"], layout.arrives_at[out["parent"]]
        )
        write = landed_at[into["source"]] + into["start"]
        parts = (
            (out["round"], own, read, 0, layout.leaves_from[sending], out["rows"]),
            (into["round"] + 1, 0, layout.arrives_at[landing], 1, write, into["rows"]),
            (0, 1, sent_at[rank], 1, landed_at[rank], units[rank, rank]),
        )
        segments = stack_records(SEGMENT, parts)
        for name in ("read", "write", "bytes"):
            segments[name] *= unit
        return cls(layout, segments, unit)

    def transposed_segments(self) -> np.ndarray:
        swapped = self.segments.copy()
        swapped[["from_source", "read", "to_target", "write"]] = self.segments[
            ["to_target", "write", "from_source", "read"]
        ]
        return swapped


@dataclass(frozen=True, eq=False)
class Transfer:
    context: GroupContext
    send_bytes: list[int]
    receive_bytes: list[int]
    relayed: Relayed | None  # None for one direct round, which needs no buffer
    # Until its first run: the lap which that ends, and the accounting that can wait for it.
    unfinished: list[tuple[CallTiming | None, Callable[[], None]]] = field(default_factory=list)
    # The count gather's predicted time over ours: inf if we are tiny, 0 if the next must gather.
    gather_share: float = 1.0
    stock: bool = False  # through torch's own all-to-all, on gloo too
    sparse: bool = False  # most pairs of ranks have nothing for each other
    number: int = field(init=False)  # names it alike on all ranks

    def __post_init__(self) -> None:
        object.__setattr__(self, "number", self.context.transport.order.gathers)

    @classmethod
    def planned(
        cls, context: GroupContext, traffic: np.ndarray, device: torch.device, round_trip: bool,
        layer: str = "",
    ) -> "Transfer":  # fmt: skip
        """For `traffic[s, d]` bytes, which all ranks have gathered."""
        began, rank = time.perf_counter(), context.transport.rank
        unit = math.gcd(_UNIT_BYTES, int(np.bitwise_or.reduce(traffic, axis=None)))
        units, scheduler = traffic // unit, context.scheduler(device, round_trip)
        decision = choose_route(context, scheduler, units, unit)
        schedule = None if context.config.observe else decision.schedule
        relayed = None if schedule is None else Relayed.of(schedule, rank, units, unit)
        context.accounts.planned_in(time.perf_counter() - began)
        context.accounts.record(layer, traffic[rank], 0, 1)
        passes = 4 if round_trip else 1
        enter = partial(context.enter, decision, lambda: traffic, unit, passes, device)
        sides = traffic[rank].tolist(), traffic[:, rank].tolist()
        calm = not (
            decision.relays
            or context.accounts.is_recording
            or (context.steering and context.steering.is_busy)
        )
        tiny = decision.direct.loads.max(initial=0) <= context.config.min_bytes
        share = math.inf if tiny else scheduler.costs.gather_seconds / decision.seconds
        timing, size = context.timing, len(units)
        pairs = int(np.count_nonzero(units) - np.count_nonzero(units.diagonal()))
        sparse = 2 * pairs < size * (size - 1)
        return cls(
            context, *sides, relayed, [(timing, enter)], share if calm else 0.0, sparse=sparse
        )

    def run(
        self, output: Tensor, input: Tensor, async_op: bool = False, transposed: bool = False,
        name: str = "all_to_all",
    ) -> dist.Work | None:  # fmt: skip
        source, output = as_bytes(materialized(input).detach()), awaited(output).detach()
        # Rows travel in row-major order, since peers may hold theirs in other memory formats.
        staged = not output.is_contiguous() or output.is_conj() or output.is_neg()
        landing = output.new_empty(output.shape) if staged else output
        target, event, work = as_bytes(landing), CommEvent(output.device), None
        if _overlap(source, target):
            source = source.clone()
        timing, enter = self.unfinished.pop() if self.unfinished else (None, None)
        is_plain = self.relayed is None and timing is None and not self.sparse
        if async_op and is_plain and not (staged and event.on_gpu):
            # Its end is on no stream of ours.
            with profiler_range(self.context.transport, name, event):
                work = self._direct(target, source, True, transposed)
            if work is not None and not event.on_gpu:
                work = HostWork(partial(_land, work, landing, output), output)
        else:
            crossing = source, target, output
            aside = event.issue(*crossing) if self.relayed or async_op else nullcontext()
            with phase(self.context.transport, name, event, timing), aside:
                if self.relayed is None:
                    self._direct(target, source, False, transposed)
                else:
                    self._in_rounds(self.relayed, target, source, transposed)
                _land(None, landing, output)
        if enter is not None:
            enter()
        if async_op:
            return work or CommWork(event, output)
        event.wait()
        return None

    def announce(self, exchange: str, input: Tensor) -> None:
        """Call it before each run but the first, since no count gather lines the ranks up then."""
        transport = self.context.transport
        exchange = f"{exchange} of the all-to-all at count gather {self.number}"
        if self.context.config.debug and not capturing(input):
            check_same_call(transport, exchange, input.device)
        transport.order.add(exchange)

    def _direct(
        self, target: Tensor, source: Tensor, async_op: bool, transposed: bool
    ) -> dist.Work | None:
        transport, send, receive = self.context.transport, self.send_bytes, self.receive_bytes
        if transposed:
            send, receive = receive, send
        totals.exchanges += 1
        totals.rounds += 1
        totals.bytes_sent += len(source) - send[transport.rank]
        return transport.exchange(
            target, source, receive, send, async_op, stock=self.stock, sparse=self.sparse
        )

    def _in_rounds(
        self, relayed: Relayed, target: Tensor, source: Tensor, transposed: bool
    ) -> None:
        layout, copy = relayed.layout, self.context.kernels(source.device).copy_segments
        table = relayed.transposed_segments() if transposed else relayed.segments
        segments = Segments(table, len(layout.rounds) + 1, source.device)
        arena = source.new_empty(max(layout.arena_rows, 1), relayed.unit)

        def launch(step: int) -> None:
            copy(source, arena.view(-1), target, segments, step)

        run_rounds(self.context.transport, layout, arena, launch, transposed)


def _land(work: dist.Work | None, landing: Tensor, output: Tensor) -> None:
    if work is not None:
        work.wait()
    if landing is not output:
        output.copy_(landing)


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < b.data_ptr() + len(b) and b.data_ptr() < a.data_ptr() + len(a)
