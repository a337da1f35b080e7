"""Relayed exchanges through the Triton kernels, on any device and backend.

The tests run these on gloo through Triton's interpreter, and `make gpu-check` runs them on NCCL.
"""

import numpy as np
import torch
import torch.distributed as dist

import nimble_moe
from nimble_kernels import TRITON
from nimble_moe import Config, Dispatcher, StaticDispatcher
from nimble_moe.group.registry import context_for, transport_for
from nimble_moe.workloads.routing import balanced, skewed
from nimble_moe.workloads.traffic import hotspot
from tests.support import lending
from tests.support.oracle import Batch, expected_rows, make_batches, make_gains, oracle, run_layer
from tests.support.ranks import assert_same_bits, topology_file


def plain_bytes(config, device, scale):
    size, rank = dist.get_world_size(), dist.get_rank()
    traffic = hotspot(size, 100 * scale, 0.9)
    splits = traffic[:, rank].tolist(), traffic[rank].tolist()
    for width, dtype in ((7, torch.bfloat16), (64, torch.float32), (3, torch.float16)):
        tensor = torch.randn(sum(splits[1]), width, device=device).to(dtype)
        want, output = (tensor.new_empty(sum(splits[0]), width) for _ in range(2))
        dist.all_to_all_single(want, tensor, *splits)
        nimble_moe.all_to_all_single(output, tensor, *splits, async_op=True, config=config).wait()
        assert_same_bits(output, want)
        output = nimble_moe.all_to_all(tensor.requires_grad_(), *splits, config=config)
        assert_same_bits(torch.autograd.grad(output, tensor, want)[0], tensor)


def expert_layer(config, device, scale):
    size, rank = dist.get_world_size(), dist.get_rank()
    experts, counts = 2 * size, np.resize([16, 2, 0, 3], size) * scale
    batches = make_batches(0, balanced(0, counts, experts, 3).expert_ids, 130, torch.float32)
    gains, dispatcher = make_gains(experts, 130, torch.float32), Dispatcher(experts, config=config)
    batch = Batch(*(each.to(device) for each in batches[rank]))
    got, routed = run_layer(dispatcher, batch, gains.to(device))
    rows, got = expected_rows(batches, experts, rank)[0], [each.cpu().double() for each in got]
    if config.fp8:
        torch.testing.assert_close(routed.tokens.cpu(), rows, rtol=2**-4, atol=1e-4)
    else:
        assert_same_bits(routed.tokens.cpu(), rows)
        torch.testing.assert_close(got, oracle(batches, gains, rank, size), rtol=1e-3, atol=1e-3)


def lending_layers(config, device, scale):
    """Two layers, so that the first one's borrowed weights are freed and come again."""
    size, rank = dist.get_world_size(), dist.get_rank()
    counts, popularity = np.resize([16, 2, 0, 3], size) * scale, np.resize([9.0, 1], size)
    batches = make_batches(0, skewed(0, counts, popularity, 2).expert_ids, 6, torch.float32)
    experts = [each / 3 for each in lending.make_experts(size, 6, torch.float32)]
    dispatcher, batch = (
        Dispatcher(size, config=config),
        Batch(*(x.to(device) for x in batches[rank])),
    )
    own = lending.own_part([each.to(device) for each in experts])
    tokens, weights = inputs = lending.leaves(batch)
    for _ in range(2):
        tokens, _ = lending.overlapping_layer(dispatcher, tokens, batch.expert_ids, weights, own)
    got = [tokens, *torch.autograd.grad(tokens, [*inputs, *own], batch.grad)]
    want = lending.oracle(batches, experts, rank, depth=2)
    torch.testing.assert_close([each.cpu().double() for each in got], want, rtol=1e-3, atol=1e-3)
    assert nimble_moe.metrics()["nimble/lending/loans"] > 0


def static_layer(device, scale):
    """Its results are NaN after an overflow, and otherwise right. A GPU replays a graph."""
    size, rank, count = dist.get_world_size(), dist.get_rank(), 3 * scale
    config = Config(topology=topology_file(1, size), kernels="triton", rounds=3)
    shape = {"max_tokens": count, "top_k": 2, "hidden": 130, "dtype": torch.float32}
    dispatcher = StaticDispatcher(size, **shape, capacity=2 * count, config=config)
    tokens, weights = (torch.rand(count, n, device=device, requires_grad=True) for n in (130, 2))
    ids = torch.full((count, 2), -1, device=device)

    def layer():
        routed = dispatcher.dispatch(tokens, ids, weights)
        output = dispatcher.combine(routed.tokens, routed, weighted=True)
        return output, *torch.autograd.grad(output.sum(), (tokens, weights))

    step = captured(layer) if tokens.is_cuda else layer
    ids.fill_(0)
    assert all(each.isnan().all() for each in step())
    ids.copy_((torch.arange(2 * count).view(count, 2) + rank) % size)
    total = weights.sum(1, keepdim=True)
    want = tokens * total, total.expand_as(tokens), tokens.sum(1, keepdim=True).expand_as(weights)
    torch.testing.assert_close(step(), want, rtol=1e-4, atol=1e-4)


def captured(call):
    """A function that replays `call` from a CUDA graph, and returns its results."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        results = call()
    return lambda: (graph.replay(), results)[1]


CASES = (
    (plain_bytes, {}),
    (expert_layer, {"mode": "exact"}),
    (expert_layer, {"mode": "dedup"}),
    (expert_layer, {"mode": "dedup", "fp8": True}),
    (lending_layers, {"spare_experts": 1} | lending.FREE_WEIGHTS),
)
WINDOW_CASES = (
    (expert_layer, {"nvlink": "window"}),
    (expert_layer, {"nvlink": "window", "fp8": True}),
)


def run_cases(device, scale, cases=CASES):
    """Every case, on two nodes. Returns the bytes that this rank relayed in each."""
    device, relayed = torch.device(device), []
    topology = topology_file(2, dist.get_world_size() // 2)
    for case, settings in cases:
        rounds = 5 if "nvlink" in settings else 4
        config = Config(topology=topology, kernels="triton", min_bytes=0, rounds=rounds, **settings)
        assert context_for(transport_for(None), config).kernels(device) is TRITON
        before = nimble_moe.metrics()["nimble/bytes_relayed"]
        case(config, device, scale)
        relayed.append(nimble_moe.metrics()["nimble/bytes_relayed"] - before)
    return relayed
