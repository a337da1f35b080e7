"""Whole training steps on the testbed, stock against nimble-moe, on Granite's routing.

For each share, it sets the links so that stock's all-to-alls, at line rate, take that share of a
step, and then lets the two take turns. Stock's all-to-all runs at line rate, as in `bench`.

The ranks share this machine's cores, so one that still waits for its data lends its time to the
others, as no GPU can. That hides compute behind slow exchanges. --lockstep rules it out: all ranks
leave each exchange together, under either dispatcher.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from nimble_moe import Topology
from nimble_moe.planning.simulator import Workload, line_rate
from nimble_moe.workloads.routing import Routing, granite

LAYERS, HIDDEN, BATCH = 2, 256, (4, 256)
RANKS, EXPERTS, TOP_K = 8, 32, 8

Step = Callable[[], float]  # trains once, and returns the loss


class Race:
    """A framework fills in `join` and `build`."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--shares", type=float, nargs="+", default=[0.5])
        parser.add_argument("--steps", type=int, default=4)
        parser.add_argument("--width", type=int, default=512, help="of an expert")
        parser.add_argument("--lockstep", action="store_true")
        parser.add_argument("--rank", nargs="+", help=argparse.SUPPRESS)
        self.options, self.step = parser.parse_args(), 0
        if self.options.steps < 1 or not all(0.1 <= s <= 0.95 for s in self.options.shares):
            parser.error("Give one step or more, and shares from 0.1 to 0.95.")

    def join(self) -> None:
        """Start the process group."""
        raise NotImplementedError

    def build(self, mode: str) -> Step:
        """A model that replays `expert_ids`. The mode is "stock", which comes first, or "dedup"."""
        raise NotImplementedError

    def stock_workload(self, routing: Routing) -> Workload:
        """What stock sends for one layer: a dispatch and its combine, or one matrix of rows."""
        return routing

    def expert_ids(self, layer: int) -> Any:
        import torch

        return torch.from_numpy(_routing(self.step, layer).expert_ids[int(os.environ["RANK"])])

    def run(self) -> None:
        if self.options.rank:
            return self._take_turns(self.options.rank[1:], Path(self.options.rank[0]))
        base = Topology.load("testbed")
        # Stock alone first, to learn how long the rest of a step takes.
        rest = _on_testbed(base, "stock")["stock"][0] - self._all_to_all_seconds(base)
        for share in self.options.shares:
            topology = base.scaled(self._all_to_all_seconds(base) * (1 - share) / (share * rest))
            figures = _on_testbed(topology, "stock", "dedup")
            (stock, stock_bytes, stock_loss), (ours, our_bytes, our_loss) = figures.values()
            reached = self._all_to_all_seconds(topology) / stock
            print(
                f"Measured on the shaped testbed: {topology}\n"
                f"  stock's all-to-all: {reached:.0%} of its step\n"
                f"  step: {stock:.2f} s stock, {ours:.2f} s nimble-moe, {stock / ours:.2f}x\n"
                f"  NIC bytes, the all-reduce's too: {stock_bytes / our_bytes:.2f}x fewer\n"
                f"  last loss: {stock_loss:.5f} stock, {our_loss:.5f} nimble-moe",
                flush=True,
            )
        return None

    def _all_to_all_seconds(self, topology: Topology) -> float:
        """Stock's, at line rate: forward and backward, for the mean of the timed steps."""
        steps, seconds = self.options.steps, 0.0
        for step in range(1, steps + 1):
            for layer in range(LAYERS):
                workload = self.stock_workload(_routing(step, layer))
                calls = 2 if isinstance(workload, Routing) else 4
                seconds += calls * line_rate(topology, workload, 4 * HIDDEN)
        return seconds / steps

    def _take_turns(self, modes: list[str], report: Path) -> None:
        """On each rank. Rank 0 reports each mode's mean seconds and NIC bytes, and last loss."""
        import torch
        import torch.distributed as dist

        from nimble_moe.alltoall.splits import side_of
        from nimble_moe.bench.job import Job
        from nimble_moe.bench.results import Links
        from nimble_moe.group.context import transport_for

        def at_line_rate(output: torch.Tensor, input: torch.Tensor, **call: Any) -> None:
            sides = {"output": output, "input": input}
            splits = (side_of(t, call.get(f"{n}_split_sizes"), RANKS, n) for n, t in sides.items())
            transport_for(call["group"]).exchange(output, input, *(each.splits for each in splits))

        self.join()
        source, cpu = os.environ["NIMBLE_TOPOLOGY"], torch.device("cpu")
        job = Job(source, Topology.load(source), Links.TESTBED, cpu, transport_for(None))
        dist.all_to_all_single = at_line_rate
        steps, measurements, losses = {mode: self.build(mode) for mode in modes}, {}, {}
        for step in range(self.options.steps + 1):  # the first warms up
            self.step = step
            for mode in np.roll(modes, step):
                measurement, losses[mode] = job.time(steps[mode])
                measurements.setdefault(mode, []).append(
                    (measurement.seconds, measurement.nic_bytes)
                )
        if job.rank == 0:
            figures = {
                mode: [*np.mean(measurements[mode][1:], axis=0), losses[mode]] for mode in modes
            }
            report.write_text(json.dumps(figures))
        dist.destroy_process_group()


def _routing(step: int, layer: int) -> Routing:
    return granite(step * LAYERS + layer, [BATCH[0] * BATCH[1]] * RANKS)


def _on_testbed(topology: Topology, *modes: str) -> dict[str, list[float]]:
    from nimble_moe.bench import testbed

    with tempfile.NamedTemporaryFile() as report:
        command = [
            sys.executable,
            "-W",
            "ignore",
            *sys.orig_argv[1:],
            "--rank",
            report.name,
            *modes,
        ]
        if code := testbed.run(topology, command):
            sys.exit(code)
        return json.load(report)
