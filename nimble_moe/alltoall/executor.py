"""Runs a relayed all-to-all of plain bytes, on gloo and NCCL alike: a copy, a round, and again.

Each *step* is one launch of `copy_segments`. Step t unpacks what round t - 1 delivered, and packs
round t from the input and from the bytes that this rank relays. Transposed, the steps and rounds
run from last to first, with senders and receivers swapped.

The calling thread issues every round, so all ranks launch their collectives in the same order.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from nimble_kernels.copy_segments import BYTE_SEGMENT, ByteSegments
from nimble_kernels.tables import stack_records
from nimble_moe.group.context import GroupContext
from nimble_moe.planning.layout import ArenaLayout, build_layout
from nimble_moe.planning.schedule import FROM_INPUT, Schedule
from nimble_moe.telemetry.totals import totals
from nimble_moe.transport.streams import without_record_stream


@dataclass(frozen=True, eq=False)
class RelayPlan:
    """This rank's part in a relayed schedule.

    Attributes:
        layout: This rank's rounds, and where their messages lie in the arena, counted in units.
        segments: [segments] of BYTE_SEGMENT: the copies of all steps, counted in bytes.
        unit_bytes: The size of a unit, which is what the schedule and the layout call a row.
    """

    layout: ArenaLayout
    segments: np.ndarray
    unit_bytes: int

    def transposed_segments(self) -> np.ndarray:
        """Return the segments with each copy's two ends swapped."""
        swapped = self.segments.copy()
        swapped[["from_source", "read", "to_target", "write"]] = self.segments[
            ["to_target", "write", "from_source", "read"]
        ]
        return swapped


def build_relay_plan(
    schedule: Schedule, rank: int, units: np.ndarray, unit_bytes: int
) -> RelayPlan:
    """Work out one rank's copies and rounds.

    Args:
        schedule: The hops of the all-to-all. It must include all hops that concern `rank`.
        rank: The rank within the group.
        units: [sources, destinations] int64: the traffic that was scheduled, in units.
        unit_bytes: The size of a unit.

    Returns:
        The rank's part in the schedule.
    """
    layout, hops = build_layout(schedule, rank), schedule.hops
    # Where each peer's message starts in the input, and in the output.
    input_starts = units[rank].cumsum() - units[rank]
    output_starts = units[:, rank].cumsum() - units[:, rank]

    # Each tuple below has the columns step, from_source, read, to_target, write, bytes.
    # A hop that this rank sends is packed from the input, or from the hop that brought it here.
    sent_ids = np.flatnonzero(hops["sender"] == rank)
    sent = hops[sent_ids]
    from_input = sent["parent"] == FROM_INPUT
    read = np.where(
        from_input,
        input_starts[sent["target"]] + sent["start"],
        layout.receive_offsets[sent["parent"]],
    )
    pack = sent["round"], from_input, read, 0, layout.send_offsets[sent_ids], sent["rows"]

    # A hop that ends its path at this rank is unpacked in the step after its round.
    final_ids = np.flatnonzero((hops["receiver"] == rank) & (hops["target"] == rank))
    final = hops[final_ids]
    write = output_starts[final["source"]] + final["start"]
    unpack = final["round"] + 1, 0, layout.receive_offsets[final_ids], 1, write, final["rows"]

    # What this rank sends to itself goes straight from the input to the output.
    keep = 0, 1, input_starts[rank], 1, output_starts[rank], units[rank, rank]

    segments = stack_records(BYTE_SEGMENT, (pack, unpack, keep))
    for column in ("read", "write", "bytes"):
        segments[column] *= unit_bytes
    return RelayPlan(layout, segments, unit_bytes)


def run_relay_plan(
    context: GroupContext, plan: RelayPlan, target: Tensor, source: Tensor, transposed: bool
) -> None:
    """Run all steps and rounds on the current stream. Collective.

    Args:
        context: The group context.
        plan: This rank's part in the schedule.
        target: [received bytes] uint8, which is filled.
        source: [sent bytes] uint8. It must not overlap `target`.
        transposed: Whether to run the plan backwards.
    """
    transport, layout, unit_bytes = context.transport, plan.layout, plan.unit_bytes
    num_rounds = len(layout.rounds)
    copy_segments = context.kernels(source.device).copy_segments
    table = plan.transposed_segments() if transposed else plan.segments
    segments = ByteSegments(table, num_rounds + 1, source.device)
    arena = source.new_empty(max(layout.arena_rows, 1), unit_bytes)
    flat_arena = arena.view(-1)
    arena_units = without_record_stream(arena)
    sparse = transport.can_skip_peers(arena.device)
    units_sent, units_received = layout.totals[::-1] if transposed else layout.totals
    transport.count_traffic(units_received, units_sent, unit_bytes)

    copy_segments(source, flat_arena, target, segments, num_rounds if transposed else 0)
    order = reversed(range(num_rounds)) if transposed else range(num_rounds)
    for position, t in enumerate(order, start=1):
        if round := layout.rounds[t]:
            send_at, send_splits, receive_at, receive_splits = (
                round.transposed() if transposed else round
            )
            sent = arena_units[send_at : send_at + sum(send_splits)]
            received = arena_units[receive_at : receive_at + sum(receive_splits)]
            part = f"round {position} of {num_rounds}"
            posted = transport.post(received, sent, receive_splits, send_splits, part, sparse)
            transport.wait(posted)
            totals.rounds += 1
            totals.bytes_sent += sent.numel()
        copy_segments(source, flat_arena, target, segments, t if transposed else t + 1)

    totals.exchanges += 1
    totals.relayed_exchanges += not layout.direct
    totals.bytes_relayed += layout.relayed_rows[transposed] * unit_bytes
    totals.peak_buffer_bytes = max(totals.peak_buffer_bytes, layout.arena_rows * unit_bytes)
