"""Times a job's first dispatch with nothing in numba's cache, and again with the cache filled.

    python -m benchmarks.first_dispatch --ranks 2

The time runs from building the Dispatcher to the end of its first combine, on the slowest rank.
The row kernels are torch's references, so that only the host's planning code is compiled.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from nimble_moe import Config, Dispatcher, Topology


def run_rank(rank: int, ranks: int, store: str, label: str) -> None:
    os.environ["RANK"] = str(rank)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    weights, expert_ids = torch.rand(1024, 8 * ranks).topk(4)
    tokens = torch.randn(1024, 512)
    dist.barrier()
    began = time.perf_counter()
    dispatcher = Dispatcher(8 * ranks, config=Config(kernels="torch"))
    routed = dispatcher.dispatch(tokens, expert_ids, weights)
    dispatcher.combine(routed.tokens, routed)
    dist.barrier()
    if rank == 0:
        print(f"{label}: {time.perf_counter() - began:.1f} s")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="an even number, for two nodes")
    ranks = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as folder:
        topology = Path(folder, "topology.json")
        shape = {"nodes": 2, "gpus_per_node": ranks // 2}
        topology.write_text(json.dumps(Topology.load("h100").to_dict() | shape))
        os.environ["NIMBLE_TOPOLOGY"] = str(topology)
        os.environ.update(NUMBA_CACHE_DIR=folder, GLOO_SOCKET_IFNAME="lo")
        for label in ("empty cache", "filled cache"):
            mp.spawn(run_rank, (ranks, f"{folder}/{label.split()[0]}", label), ranks)
