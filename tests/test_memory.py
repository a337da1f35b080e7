"""Working memory, by the allocator's own account."""

import gc
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

from nimble_moe import Config, Dispatcher, Topology
from nimble_moe.planning.pipeline import GPU_COSTS
from nimble_moe.planning.scheduler import Scheduler
from nimble_moe.workloads.routing import balanced, granite
from nimble_moe.workloads.traffic import hotspot, one_pair
from ranks import run_ranks, topology_file


def allocated(call):
    """The result, the most bytes of tensors that the call held at once, and what it still holds."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = np.cumsum([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())])
    return result, held.max(), held[-1]


def large_transfer(mode, topology):
    ids = torch.from_numpy(granite(2, [2048] * 8).expert_ids[dist.get_rank()])
    tokens, weights = torch.zeros(2048, 1024, dtype=torch.bfloat16), torch.ones(2048, 8)
    dispatcher = Dispatcher(32, config=Config(mode, topology))
    routed, out, _ = allocated(lambda: dispatcher.dispatch(tokens, ids, weights))
    output, back, _ = allocated(lambda: dispatcher.combine(routed.tokens, routed, weighted=True))
    working = max(out - routed.tokens.nbytes, back - output.nbytes)
    return working / (8 * tokens.nbytes + routed.tokens.nbytes)


@pytest.mark.parametrize(
    ("mode", "topology"), [("dedup", "testbed"), ("dedup", "paper"), ("exact", "paper")]
)
def test_working_memory_is_under_half_of_stocks_buffers(mode, topology):
    shares = run_ranks(8, large_transfer, mode, topology)
    print("Each rank's working memory over its stock buffers:", np.round(shares, 2))
    assert 0 < min(shares) <= max(shares) <= 0.5


@pytest.mark.parametrize("units", [one_pair(8, 0, 4, 1 << 19), hotspot(8, 1 << 17, 0.9)])
def test_so_are_the_buffers_of_a_plain_transfer_at_real_rates(units):
    schedule = Scheduler(Topology.load("paper"), None, Config(), GPU_COSTS).for_bytes(units, 512)
    assert schedule.buffer_rows <= (units.sum(0) + units.sum(1)).max() / 2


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
