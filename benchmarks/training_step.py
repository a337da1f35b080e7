"""Times whole training steps on the testbed, with the stock dispatcher and with nimble-moe.

This is the part that megatron_step.py and deepspeed_step.py share. Both replay Granite's routing.

For each of --shares, the link rates are scaled until the stock all-to-alls, at line rate, take that
share of a step. The two dispatchers then take turns. The stock all-to-all goes through nimble-moe's
transport, as in `nimble-moe bench`, because gloo's own does not reach line rate.

The ranks share this machine's cores. So a rank that waits for its data leaves its CPU time to the
others, as no GPU can, and that hides compute behind slow exchanges. --lockstep rules this out: all
ranks leave each exchange together, under either dispatcher.
"""

import argparse
import json
import os
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nimble_moe import Topology
from nimble_moe.planning.simulator import Workload, line_rate
from nimble_moe.workloads.routing import Routing, granite

NUM_LAYERS = 2
HIDDEN_SIZE = 256  # of float32 tokens
BATCH_SIZE = 4  # on each rank
SEQUENCE_LENGTH = 256
NUM_RANKS = 8
NUM_EXPERTS = 32
TOP_K = 8

TrainStep = Callable[[], float]  # trains on one batch, and returns the loss


class ModeResult(NamedTuple):
    """What one dispatcher achieved in one job."""

    seconds: float  # of the mean step
    nic_bytes: float  # of the mean step, over all ranks
    last_loss: float  # on rank 0


class StepBenchmark(ABC):
    """The benchmark, less the framework: a subclass starts the process group and builds the model.

    The script runs first as a launcher, which starts the same script again as the testbed's ranks.

    Attributes:
        options: The parsed command line.
        step: The number of the step that is running, which selects its routing.
    """

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--shares",
            type=float,
            nargs="+",
            default=[0.5],
            help="the fractions of a stock step that its all-to-alls should take (default: 0.5)",
        )
        parser.add_argument("--steps", type=int, default=4, help="timed steps (default: 4)")
        parser.add_argument(
            "--width", type=int, default=512, help="an expert's hidden size (default: 512)"
        )
        parser.add_argument(
            "--lockstep", action="store_true", help="put a barrier after every exchange of rows"
        )
        # The launcher gives its ranks a file for the results, followed by the modes to time.
        parser.add_argument("--rank", nargs="+", help=argparse.SUPPRESS)
        self.options = parser.parse_args()
        self.step = 0
        shares = self.options.shares
        if self.options.steps < 1 or not all(0.1 <= share <= 0.95 for share in shares):
            parser.error("Give one step or more, and shares from 0.1 to 0.95.")

    @abstractmethod
    def init_distributed(self) -> None:
        """Start the process group, as the framework does."""

    @abstractmethod
    def build_step(self, mode: str) -> TrainStep:
        """Build a model that routes by `expert_ids`. The mode is first "stock", then "dedup"."""

    def stock_workload(self, routing: Routing) -> Workload:
        """Return what the stock dispatcher sends for a layer: the routing, or a matrix of rows."""
        return routing

    def expert_ids(self, layer: int) -> Any:
        """Return this rank's recorded expert ids for a layer of this step, as a tensor [T, K]."""
        import torch

        return torch.from_numpy(_routing(self.step, layer).expert_ids[int(os.environ["RANK"])])

    def run(self) -> None:
        """Run as one of the ranks, or else as their launcher."""
        if self.options.rank:
            results_path, *modes = self.options.rank
            self._run_as_rank(modes, Path(results_path))
        else:
            self._run_as_launcher()

    def _run_as_launcher(self) -> None:
        base = Topology.load("testbed")
        # The stock dispatcher runs alone first, to show how long the rest of a step takes.
        on_links = self._all_to_all_seconds(base)
        compute = _run_on_testbed(base, "stock")["stock"].seconds - on_links
        for share in self.options.shares:
            topology = base.scaled(on_links * (1 - share) / (share * compute))
            results = _run_on_testbed(topology, "stock", "dedup")
            stock, nimble = results["stock"], results["dedup"]
            reached_share = self._all_to_all_seconds(topology) / stock.seconds
            print(
                f"Measured on the shaped testbed: {topology}\n"
                f"  stock all-to-alls: {reached_share:.0%} of the stock step\n"
                f"  step: {stock.seconds:.2f} s stock, {nimble.seconds:.2f} s nimble-moe, "
                f"{stock.seconds / nimble.seconds:.2f}x\n"
                f"  NIC bytes, with the gradients' all-reduce: "
                f"{stock.nic_bytes / nimble.nic_bytes:.2f}x fewer\n"
                f"  last loss: {stock.last_loss:.5f} stock, {nimble.last_loss:.5f} nimble-moe",
                flush=True,
            )

    def _all_to_all_seconds(self, topology: Topology) -> float:
        """Return the stock all-to-alls' time at line rate, forward and backward, in a mean step."""
        seconds = 0.0
        for step in range(1, self.options.steps + 1):
            for layer in range(NUM_LAYERS):
                workload = self.stock_workload(_routing(step, layer))
                # A routing stands for a dispatch and its combine, and a matrix for one of them.
                repeats = 2 if isinstance(workload, Routing) else 4
                seconds += repeats * line_rate(topology, workload, 4 * HIDDEN_SIZE)
        return seconds / self.options.steps

    def _run_as_rank(self, modes: list[str], results_path: Path) -> None:
        """Let the modes take turns, in an order that rotates. Rank 0 saves their results."""
        import torch
        import torch.distributed as dist

        from nimble_moe.bench.job import Job
        from nimble_moe.bench.results import Links
        from nimble_moe.group.registry import transport_for

        self.init_distributed()
        source = os.environ["NIMBLE_TOPOLOGY"]
        device = torch.device("cpu")
        job = Job(source, Topology.load(source), Links.TESTBED, device, transport_for(None))
        dist.all_to_all_single = _all_to_all_at_line_rate
        train_steps = {mode: self.build_step(mode) for mode in modes}
        measurements = {mode: [] for mode in modes}
        losses = {}
        for step in range(self.options.steps + 1):
            self.step = step
            for mode in np.roll(modes, step):
                measurement, losses[mode] = job.time(train_steps[mode])
                if step > 0:  # step 0 warms up
                    measurements[mode].append((measurement.seconds, measurement.nic_bytes))
        if job.rank == 0:
            results = {
                mode: ModeResult(*np.mean(measurements[mode], axis=0), losses[mode])
                for mode in modes
            }
            results_path.write_text(json.dumps(results))
        dist.destroy_process_group()


def _routing(step: int, layer: int) -> Routing:
    return granite(step * NUM_LAYERS + layer, [BATCH_SIZE * SEQUENCE_LENGTH] * NUM_RANKS)


def _all_to_all_at_line_rate(output: Any, input: Any, **options: Any) -> None:
    """Stand in for torch's all_to_all_single, with the same direct sends but at full duplex."""
    from nimble_moe.alltoall.splits import side_of
    from nimble_moe.group.registry import transport_for

    output_splits = side_of(output, options.get("output_split_sizes"), NUM_RANKS, "output").splits
    input_splits = side_of(input, options.get("input_split_sizes"), NUM_RANKS, "input").splits
    transport_for(options["group"]).exchange(output, input, output_splits, input_splits)


def _run_on_testbed(topology: Topology, *modes: str) -> dict[str, ModeResult]:
    """Run this same command as the testbed's ranks, and return each mode's result."""
    from nimble_moe.bench import testbed

    with tempfile.NamedTemporaryFile() as results:
        # Unlike sys.argv, sys.orig_argv keeps the `-m benchmarks.NAME`.
        command = [sys.executable, "-W", "ignore", *sys.orig_argv[1:]]
        if code := testbed.run(topology, [*command, "--rank", results.name, *modes]):
            sys.exit(code)
        return {mode: ModeResult(*fields) for mode, fields in json.load(results).items()}
