"""Digests of a layer's results, for comparing releases. It uses only the public API."""

import hashlib

import numpy as np
import torch
import torch.distributed as dist

from nimble_moe import Config, Dispatcher
from tests.support.ranks import bits, topology_file

SHUFFLED = [f"node{n}.gpu{g}" for n, g in ((0, 2), (1, 1), (0, 0), (1, 2), (1, 0), (0, 1))]
# For each case: the topology, the dtype of tokens, and further settings.
CASES = {
    "3 x 2, bf16": ({"nodes": 3, "gpus": 2}, torch.bfloat16, {}),
    "3 x 2, fp8": ({"nodes": 3, "gpus": 2}, torch.bfloat16, {"fp8": True}),
    "shuffled, fp16": ({"nodes": 2, "gpus": 3, "ranks": SHUFFLED}, torch.float16, {}),
    "one node, fp32": ({"nodes": 1, "gpus": 6}, torch.float32, {}),
    "shuffled, exact": (
        {"nodes": 2, "gpus": 3, "ranks": SHUFFLED},
        torch.bfloat16,
        {"mode": "exact"},
    ),
}


def dispatcher_for(case, **overrides):
    shape, _, settings = CASES[case]
    return Dispatcher(
        18, config=Config(topology=topology_file(**shape), min_bytes=0, **settings, **overrides)
    )


def digest(dispatcher, case):
    """Hash all ranks' rows, sums and gradients. Only the dispatcher adds, so all CPUs agree."""
    rank, dtype = dist.get_rank(), CASES[case][1]
    rng, count = np.random.default_rng(rank), (150, 7, 0, 40, 90, 21)[rank]

    def random(*shape, dtype=dtype):
        return torch.from_numpy(rng.integers(-(1 << 20), 1 << 20, shape) / 99991).to(dtype)

    tokens = random(count, 136).requires_grad_()
    weights = random(count, 7, dtype=torch.float32).requires_grad_()
    routed = dispatcher.dispatch(
        tokens, torch.from_numpy(rng.integers(-1, 18, (count, 7))), weights
    )
    rows = (routed.tokens * random(*routed.tokens.shape)).detach().requires_grad_()
    sums = [dispatcher.combine(rows, routed, weighted) for weighted in (False, True)]
    outputs = [routed.tokens, routed.weights]
    grads = torch.autograd.grad(
        outputs, [tokens, weights], [random(*each.shape, dtype=each.dtype) for each in outputs]
    )
    grads += torch.autograd.grad(sums[1], rows, random(count, 136))
    own_bytes = b"".join(
        bits(each).numpy().tobytes() for each in (*outputs, *sums, *grads) if each.numel()
    )
    all_bytes = [None] * dist.get_world_size()
    dist.all_gather_object(all_bytes, own_bytes)
    return hashlib.sha256(b"".join(all_bytes)).hexdigest()[:16]


def digests():
    return {case: digest(dispatcher_for(case), case) for case in CASES}
