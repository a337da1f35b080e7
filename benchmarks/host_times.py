"""Measures the host's CPU time in a dispatch and its combine, for benchmarks/calibrate.py.

    python -m benchmarks.host_times > benchmarks/host_times.csv

It runs the entrants of benchmarks/host_cost.py, which leave out the device and the transport and
charge each Triton launch 10 µs. Stock is Megatron's unfused dispatcher.
"""

import csv
import sys
import time
import warnings
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks import host_cost
from benchmarks.host_cost import Meter, Ours, Peers, Stock
from nimble_moe.workloads.routing import Routing, skewed

SHAPES = [(8, 8), (8, 128), (8, 256), (32, 128), (64, 256), (128, 128), (256, 256)]
CHUNKS, STEPS = (1, 4, 16), 60
PHASES = "to_first_rows", "dispatch", "combine"


def combine(entrant: Ours | Stock, dispatched: object) -> object:
    dispatcher = entrant.dispatcher
    if isinstance(entrant, Ours):
        return dispatcher.combine(dispatched.tokens, dispatched)
    rows = dispatcher.token_combine(dispatcher.combine_preprocess(dispatched[0]))
    return dispatcher.combine_postprocess(rows)


def round_trip(meter: Meter, entrant: Ours | Stock, dispatch: host_cost.Step) -> list[float]:
    """The seconds of PHASES, and the collectives of the dispatch."""
    meter.marks, meter._stopped, began = [], 0.0, time.perf_counter()
    dispatched = dispatch()
    between, collectives = time.perf_counter() - meter._stopped, len(meter.marks)
    combine(entrant, dispatched)
    ended = time.perf_counter() - meter._stopped
    return [meter.marks[1] - began, between - began, ended - between, collectives]


def measure(ranks: int, experts: int) -> list[list[object]]:
    """A row for stock, whose chunks are 0, and one for each of CHUNKS. They take turns."""
    dist.init_process_group("fake", store=FakeStore(), rank=host_cost.RANK, world_size=ranks)
    parallel_state.initialize_model_parallel(
        expert_model_parallel_size=ranks, create_gloo_process_groups=False
    )
    meter = Meter()
    stock, ours = Stock(meter, ranks, experts), [Ours(meter, ranks, experts, n) for n in CHUNKS]
    routing: Routing = skewed(0, [host_cost.TOKENS] * ranks, np.ones(experts), host_cost.TOP_K)
    peers = Peers(ours[0].group.planner, experts)
    peers.count(routing)
    samples: dict[Ours | Stock, list] = {each: [] for each in (stock, *ours)}
    for entrant in ours:
        calls = {each: each.prepare(routing) for each in (stock, entrant)}
        with stock.without_a_device(), entrant.without_a_device(peers):
            for _ in range(STEPS):
                for each, dispatch in calls.items():
                    samples[each].append(round_trip(meter, each, dispatch))
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    medians = (np.median(each, axis=0) for each in samples.values())
    return [
        [ranks, experts, chunks, int(collectives), *(round(1e6 * each) for each in seconds)]
        for chunks, (*seconds, collectives) in zip((0, *CHUNKS), medians, strict=True)
    ]


def main() -> None:
    warnings.simplefilter("ignore")
    host_cost.pretend_cpu_is_cuda()
    torch.set_num_threads(1)
    host_cost.keep_freed_memory()
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["ranks", "experts", "chunks", "collectives", *(f"{p}_us" for p in PHASES)])
    with patch.object(time, "perf_counter", time.thread_time):  # other processes do not count
        for shape in SHAPES:
            table.writerows(measure(*shape))


if __name__ == "__main__":
    main()
