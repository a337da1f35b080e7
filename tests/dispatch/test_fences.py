"""Every fence of the window route is needed, and together the fences are enough.

Each rank lists the bytes that it reads and writes in any window, in each *span* between two fences.
Two ranks race if they touch the same bytes in the same span, and one of them writes. So a missing
fence fails here in every run, whatever the timing. As on a GPU, the count gather is no fence.
"""

from itertools import combinations
from unittest.mock import patch

import torch
import torch.distributed as dist

from nimble_kernels.row_map import TO_EXPERT
from nimble_kernels.windows import ROW_BITS, WINDOW_ROWS
from nimble_moe import Config, Dispatcher
from nimble_moe.dispatch.window_handle import WindowHandle
from nimble_moe.planning.route_names import WINDOWS
from nimble_moe.transport.windows import Window
from nimble_moe.workloads.routing import balanced
from tests.dispatch.test_routes import pinned
from tests.support.oracle import make_batches, make_gains, run_layer
from tests.support.ranks import run_ranks, topology_file

RANKS, CHUNKS = 6, 3
UNIT = 16  # accesses are tracked in units of this many bytes. A row is a whole number of units.
STAMP = -1  # the unit that stands for a window's header


def accesses(gpus):
    """Return, for each span, the units that this rank reads and the units that it writes."""
    rank, spans = dist.get_rank(), [(set(), set())]
    windows = [
        rank,
        *(each for each in range(RANKS) if each // gpus == rank // gpus and each != rank),
    ]
    fence, gather = Window.fence, Window.gather
    issue_rounds, run_step = WindowHandle._issue_rounds, WindowHandle._run_step

    def touch(addresses, wire, writes):
        width = wire.row_bytes // UNIT
        spans[-1][writes].update(
            (windows[each >> ROW_BITS], each % WINDOW_ROWS * width + i)
            for each in addresses
            for i in range(width)
        )

    def logging_fence(*args):
        fence(*args)
        spans.append((set(), set()))

    def logging_gather(window, record):
        spans[-1][1].add((rank, STAMP))
        records = gather(window, record)
        spans[-1][0].update((each, STAMP) for each in windows)
        return records

    def logging_rounds(handle, rows, launch, reverse, extra):
        def logging_launch(step):
            launch(step)
            items = handle.row_map.slots[step.first_item :][: step.items].numpy()
            own, slots = items[:, -1], items[:, :-1]
            touch(own[own >= 0].tolist(), rows.wire, reverse)
            arena_slots = slots[(slots >= 0) & (slots & TO_EXPERT == 0)]
            touch((arena_slots >> 2).tolist(), rows.wire, not reverse)

        return issue_rounds(handle, rows, logging_launch, reverse, extra)

    def logging_step(handle, launch, step, position, wire, reverse):
        run_step(handle, launch, step, position, wire, reverse)
        if position % 2:  # a round is in flight
            for writes, messages in enumerate((handle.schedule.sends, handle.schedule.receives)):
                start, end, _ = messages[-1 - position // 2 if reverse else position // 2]
                touch(range(start, end), wire, writes != reverse)

    with pinned(WINDOWS, CHUNKS) as settings:
        config = Config(topology=topology_file(RANKS // gpus, gpus), **settings)
        dispatcher, ids = Dispatcher(12, config=config), balanced(0, [300, 40, 40] * 2, 12, 4)
        batch = make_batches(0, ids.expert_ids, 4, torch.float32)[rank]
        with (
            patch.object(Window, "fence", logging_fence),
            patch.object(Window, "gather", logging_gather),
            patch.object(WindowHandle, "_issue_rounds", logging_rounds),
            patch.object(WindowHandle, "_run_step", logging_step),
        ):
            dispatcher.dispatch(*batch[:3])  # local peers may still read when the layer begins
            run_layer(dispatcher, batch, make_gains(12, 4, torch.float32))
    return spans


def is_racy(ranks, first, end):
    """Return whether the ranks would race with no fence from span `first` up to span `end`."""
    merged = [
        [set().union(*side) for side in zip(*spans[first:end], strict=True)] for spans in ranks
    ]
    return any(a[1] & (b[0] | b[1]) or b[1] & a[0] for a, b in combinations(merged, 2))


def test_the_fences_leave_no_race_and_each_one_prevents_one():
    results = run_ranks(RANKS, on_one_node_and_two)
    for ranks, fences_per_pass in zip(
        zip(*results, strict=True), (CHUNKS + 1, CHUNKS + 3), strict=True
    ):
        fences = len(ranks[0]) - 1
        assert not any(is_racy(ranks, each, each + 1) for each in range(fences + 1))
        assert fences == 5 * fences_per_pass
        needless = [
            each for each in range(fences_per_pass, fences) if not is_racy(ranks, each, each + 2)
        ]
        assert not needless


def on_one_node_and_two():
    return accesses(RANKS), accesses(RANKS // 2)
