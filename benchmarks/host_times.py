"""Measures the host's CPU time in a dispatch and its combine, for benchmarks/calibrate.py.

    python -m benchmarks.host_times > benchmarks/host_times.csv

It uses the runners of benchmarks/host_cost.py, which leave out the device and the transport and
charge each Triton launch 10 µs. Stock is Megatron's unfused dispatcher.
"""

import csv
import sys
import time
from unittest.mock import patch

import numpy as np

from benchmarks.host_cost import (
    TOKENS,
    TOP_K,
    DispatchCall,
    Meter,
    MockPeers,
    NimbleRunner,
    StockRunner,
    fake_job,
    set_up_process,
)
from nimble_moe.workloads.routing import skewed

# The ranks and the experts of each group that is measured.
SHAPES = [(8, 8), (8, 128), (8, 256), (32, 128), (64, 256), (128, 128), (256, 256)]
CHUNKS = 1, 4, 16
STEPS = 60
PHASES = "to_first_rows", "dispatch", "combine"

Runner = NimbleRunner | StockRunner


def time_round_trip(meter: Meter, runner: Runner, dispatch: DispatchCall) -> list[float]:
    """Return the seconds of each of PHASES, and then the dispatch's number of collectives."""
    began = meter.restart()
    dispatched = dispatch()
    dispatch_ended = meter.now()
    num_collectives = len(meter.collective_times)
    runner.combine(dispatched)
    ended = meter.now()
    to_first_rows = meter.collective_times[1] - began  # collective 0 is the count gather
    return [to_first_rows, dispatch_ended - began, ended - dispatch_ended, num_collectives]


def measure(num_ranks: int, num_experts: int) -> list[list[int]]:
    """Return a CSV row for stock, with 0 chunks, and for each of CHUNKS. It needs a `fake_job`."""
    meter = Meter()
    stock = StockRunner(meter, num_ranks, num_experts)
    runners = [NimbleRunner(meter, num_ranks, num_experts, chunks) for chunks in CHUNKS]
    routing = skewed(0, [TOKENS] * num_ranks, np.ones(num_experts), TOP_K)
    peers = MockPeers(runners[0].dispatch_context.planner, num_experts)
    peers.count(routing)
    samples: dict[Runner, list] = {timed: [] for timed in (stock, *runners)}
    for runner in runners:
        calls = {timed: timed.prepare(routing) for timed in (stock, runner)}
        with stock.mock_device(), runner.mock_device(peers):
            for _ in range(STEPS):
                for timed, dispatch in calls.items():
                    samples[timed].append(time_round_trip(meter, timed, dispatch))

    rows = []
    for chunks, timings in zip((0, *CHUNKS), samples.values(), strict=True):
        *seconds, num_collectives = np.median(timings, axis=0)
        microseconds = [round(1e6 * each) for each in seconds]
        rows.append([num_ranks, num_experts, chunks, int(num_collectives), *microseconds])
    return rows


def main() -> None:
    set_up_process()
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["ranks", "experts", "chunks", "collectives", *(f"{p}_us" for p in PHASES)])
    with patch.object(time, "perf_counter", time.thread_time):  # other processes do not count
        for num_ranks, num_experts in SHAPES:
            with fake_job(num_ranks):
                table.writerows(measure(num_ranks, num_experts))


if __name__ == "__main__":
    main()
