"""Working memory, as measured by torch's allocator."""

import gc
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

from nimble_moe import Config, Dispatcher, Topology
from nimble_moe.dispatch.schedule_tables import ScheduleSpec
from nimble_moe.dispatch.window_schedule import build_window_schedule
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.route_names import WINDOWS
from nimble_moe.planning.routing_counts import token_traffic
from nimble_moe.planning.scheduler import Scheduler, window_size
from nimble_moe.planning.token_blocks import chunk_edges
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.transport.windows import header_bytes
from nimble_moe.workloads.routing import balanced, granite, skewed, zipf
from nimble_moe.workloads.traffic import hotspot, one_pair
from tests.support.ranks import run_ranks, topology_file


def allocated(call):
    """Return the call's result, its peak bytes of tensors, and the bytes that it left behind."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = np.cumsum([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())])
    return result, held.max(), held[-1]


def large_transfer(mode, topology):
    """Return the peak working memory as a share of the stock path's send and receive buffers."""
    ids = torch.from_numpy(granite(2, [2048] * 8).expert_ids[dist.get_rank()])
    tokens, weights = torch.zeros(2048, 1024, dtype=torch.bfloat16), torch.ones(2048, 8)
    dispatcher = Dispatcher(32, config=Config(mode, topology))
    routed, dispatch_peak, _ = allocated(lambda: dispatcher.dispatch(tokens, ids, weights))
    output, combine_peak, _ = allocated(
        lambda: dispatcher.combine(routed.tokens, routed, weighted=True)
    )
    working = max(dispatch_peak - routed.tokens.nbytes, combine_peak - output.nbytes)
    return working / (8 * tokens.nbytes + routed.tokens.nbytes)


@pytest.mark.parametrize(
    ("mode", "topology"), [("dedup", "testbed"), ("dedup", "paper"), ("exact", "paper")]
)
def test_working_memory_is_under_half_of_stocks_buffers(mode, topology):
    shares = run_ranks(8, large_transfer, mode, topology)
    print("Each rank's working memory over its stock buffers:", np.round(shares, 2))
    assert 0 < min(shares) <= max(shares) <= 0.5


@pytest.mark.parametrize("units", [one_pair(8, 0, 4, 1 << 19), hotspot(8, 1 << 17, 0.9)])
def test_the_drop_ins_buffers_are_under_half_of_stocks_at_real_link_rates(units):
    schedule = Scheduler(Topology.load("paper"), None, Config(), GPU_COSTS).schedule_bytes(
        units, 512
    )
    assert schedule.buffer_rows <= (units.sum(0) + units.sum(1)).max() / 2


@pytest.mark.parametrize("nodes", [1, 2, 4, 8])
def test_deepseek_v3_fits_one_window_that_is_smaller_than_stocks_send_buffer(nodes):
    """Stock holds its send buffer and its receive buffer beside the experts' rows."""
    config, size, row_bytes = Config(nvlink="window"), 8 * nodes, 2 * 7168
    planner = TokenPlanner(Topology.load("h100", size), None, config, GPU_COSTS)
    planner.window_bytes = window_size(config)
    assert planner.window_bytes <= 256e6
    for tokens, skew in (
        ([4096] * size, 0.0),
        ([4096] * size, 1.0),
        ([4096, 512] * (size // 2), 0.5),
    ):
        routing = skewed(0, tokens, zipf(0, 256, skew), 8)
        traffic = token_traffic(planner, routing, row_bytes)
        chunks = traffic.min_chunks(WINDOWS)
        for rank in range(0, size, 8):
            edges = chunk_edges(size, planner.blocks, chunks)[rank]
            spec = ScheduleSpec(rank, tokens[rank], edges, chunks + planner.hops(WINDOWS) - 1, 0)
            split = traffic.pieces(WINDOWS, chunks, rank), traffic.counts, planner.rails
            (schedule, *_), table = build_window_schedule(*split, np.zeros(256, np.int32), spec)
            assert (
                header_bytes(1) + schedule.arena_rows * traffic.row_bytes.widest
                <= planner.window_bytes
            )
            tables = table.nbytes + 4 * 9 * schedule.items + 4 * 4 * 8 * 4096
            assert planner.window_bytes + tables < 8 * 4096 * row_bytes


def many_steps():
    dispatcher = Dispatcher(12, config=Config(topology=topology_file(1, 3), min_bytes=0, rounds=2))
    rng = np.random.default_rng(0)

    def steps(count):
        for step in range(count):
            ids = balanced(step, rng.integers(0, 60, 3), 12, 8).expert_ids[dist.get_rank()]
            tokens, weights = (torch.ones(len(ids), 8, requires_grad=True) for _ in range(2))
            routed = dispatcher.dispatch(tokens, torch.from_numpy(ids), weights)
            dispatcher.combine(routed.tokens, routed, weighted=True).sum().backward()

    def tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    def objects():
        gc.collect()  # also empties Python's lists of spare objects
        sys._clear_type_cache()  # it holds on to a few thousand attribute names
        return sys.getallocatedblocks()

    steps(300)  # the metrics keep the last 256 times
    before = objects(), tensors()
    gc.disable()  # no tensor may wait for the cycle collector
    steps(700)
    growth = tensors() - before[1], objects() - before[0]
    return *growth, allocated(lambda: steps(2))[2]


def test_memory_is_flat_over_a_thousand_steps_of_changing_sizes():
    for tensors, objects, tensor_bytes in run_ranks(3, many_steps, timeout=280):
        print("Objects gained:", objects)
        assert tensors == tensor_bytes == 0
        assert objects < 450  # caches fill a little, but nothing is kept from each step
