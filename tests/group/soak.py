"""Checkpointed layers on links that change at random: `nimble-moe testbed python soak.py STEPS`."""

import gc
import json
import os
import sys
import threading

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import nimble_moe
from nimble_moe.bench.testbed import Fault, inject
from nimble_moe.planning.fabric import Fabric
from tests.support.oracle import make_batches, make_gains, oracle, run_experts, run_layer

HIDDEN, TOKENS = 256, 256


def checkpointed(dispatcher, batch, gains, reentrant, between):
    """Return what run_layer returns first, and the schedules of the forward pass and recompute.

    `between` is called between the forward and the backward pass.
    """
    gains, plans = gains.chunk(dist.get_world_size())[dist.get_rank()], []
    leaves = [each.clone().requires_grad_() for each in (batch.tokens, batch.weights, gains)]

    def layer(tokens, weights, gains):
        routed = dispatcher.dispatch(tokens, batch.expert_ids, weights)
        plans.append(routed._handle.schedule.sends)
        return dispatcher.combine(run_experts(routed, gains), routed, weighted=True)

    output = checkpoint(layer, *leaves, use_reentrant=reentrant)
    between()
    output.backward(batch.grad)
    return [output.detach(), *(leaf.grad for leaf in leaves)], plans


def main(steps):
    dist.init_process_group("gloo")
    rank, size, rng = dist.get_rank(), dist.get_world_size(), np.random.default_rng(0)
    topology = nimble_moe.Topology.load(os.environ["NIMBLE_TOPOLOGY"])
    cables, faulty = sorted({link.cable for link in Fabric(topology).links}), []
    dispatchers = [
        nimble_moe.Dispatcher(2 * size, config=nimble_moe.Config(mode, min_bytes=0))
        for mode in ("dedup", "exact")
    ]
    gains, usage = make_gains(2 * size, HIDDEN, torch.float32), []
    figures = {"replanned": 0, "reported": set(), "steered": 0}

    def change_links():
        """Slow down a random cable. If two are slow already, repair the older one."""
        faults = [Fault(faulty.pop(0))] if len(faulty) > 1 else []
        faulty.append(str(rng.choice([name for name in cables if "nic" in name] * 3 + cables)))
        faults.append(Fault(faulty[-1], float(rng.uniform(0.1, 0.6))))
        if rank == 0:
            for fault in faults:
                inject(fault)

    for step in range(steps):
        counts = rng.permutation([TOKENS, *rng.integers(0, TOKENS // 4, size - 1)])
        ids = [rng.integers(-1, 2 * size, (count, 3)) for count in counts]
        batches, dispatcher = make_batches(step, ids, HIDDEN, torch.float32), dispatchers[step % 2]

        def between(step=step):
            if step % 12 == 0:
                change_links()
            nimble_moe.force_direct(step % 5 == 0 and rank == 1)

        got, plans = checkpointed(dispatcher, batches[rank], gains, step % 4 < 2, between)
        nimble_moe.force_direct(False)
        want = oracle(batches, gains, rank, size)
        torch.testing.assert_close([each.double() for each in got], want, rtol=1e-3, atol=1e-3)
        if step % 5 == 0:  # other routes must give the same bits
            assert all(map(torch.equal, got, run_layer(dispatcher, batches[rank], gains)[0]))
        figures["replanned"] += plans[0] != plans[1]
        figures["steered"] += bool(dispatcher._context.steering.controller.shares)
        figures["reported"] |= dispatcher._context.stats.health.links.keys()
        if step in (steps // 2, steps - 1):
            gc.collect()
            process = psutil.Process()
            usage.append(
                [process.memory_info().rss, process.num_threads(), threading.active_count()]
            )

    (before, *threads), (after, *threads_after) = usage
    assert threads == threads_after and after - before < 8e6, usage
    if rank == 0:
        print(json.dumps(figures | {"reported": len(figures["reported"]), "usage": usage}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
