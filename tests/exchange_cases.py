"""Relayed exchanges through the Triton kernels, on any device and backend.

The tests run these on gloo through Triton's interpreter, and `make gpu-check` runs them on NCCL.
"""

import numpy as np
import torch
import torch.distributed as dist

import nimble_moe
from nimble_kernels import TRITON
from nimble_moe import Config, Dispatcher
from nimble_moe.exchange.channel import channel_for, transport_for
from nimble_moe.workloads.routing import balanced
from nimble_moe.workloads.traffic import hotspot
from oracle import Batch, expected_rows, make_batches, make_gains, oracle, run_layer
from ranks import assert_same_bits, topology_file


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


CASES = (
    (plain_bytes, {}),
    (expert_layer, {"mode": "exact"}),
    (expert_layer, {"mode": "dedup"}),
    (expert_layer, {"mode": "dedup", "fp8": True}),
)


def run_cases(device, scale):
    """Every case, on two nodes. Returns the bytes that this rank relayed in each."""
    device, relayed = torch.device(device), []
    topology = topology_file(2, dist.get_world_size() // 2)
    for case, settings in CASES:
        config = Config(topology=topology, kernels="triton", min_bytes=0, rounds=4, **settings)
        assert channel_for(transport_for(None), config).kernels(device) is TRITON
        before = nimble_moe.metrics()["nimble/bytes_relayed"]
        case(config, device, scale)
        relayed.append(nimble_moe.metrics()["nimble/bytes_relayed"] - before)
    return relayed
