"""On the testbed: two expert groups, a slow NIC in the second, and W&B on rank 0 of the first."""

import os

import torch
import torch.distributed as dist

import nimble_moe
from nimble_moe.bench.testbed import Fault, inject
from nimble_moe.wandb import Reporter

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
topology = nimble_moe.Topology.load(os.environ["NIMBLE_TOPOLOGY"])
group, _ = dist.new_subgroups(size // 2)
dispatcher, reporter, run = nimble_moe.Dispatcher(size, group), Reporter(), None
if rank == 0:
    import wandb

    run = wandb.init()
    inject(Fault(f"node{topology.nodes - 1}.nic1", rate=0.2))
seen = torch.zeros(1)
for step in range(80):
    ids = torch.randint(size, (256, 2))
    routed = dispatcher.dispatch(torch.ones(256, 256), ids, torch.ones(256, 2))
    if run:
        reporter.log(step, run)
        run.log({"loss": 1.0}, step=step)
        seen += nimble_moe.metrics(whole_job=True)["nimble/health/slow_links"]
    dist.broadcast(seen, 0)
    if seen >= 3:
        break
if run:
    run.finish()
dist.barrier()
dist.destroy_process_group()
