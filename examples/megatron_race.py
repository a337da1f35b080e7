"""Whole Megatron training steps on the testbed, stock against nimble-moe, on Granite's routing.

    python examples/megatron_race.py --shares 0.2 0.5 0.8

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
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nimble_moe import Topology
from nimble_moe.planning.simulator import line_rate
from nimble_moe.workloads.routing import Routing, granite

LAYERS, HIDDEN, EXPERT_WIDTH, BATCH = 2, 256, 512, (4, 256)


def routing(step: int, layer: int) -> Routing:
    return granite(step * LAYERS + layer, [BATCH[0] * BATCH[1]] * 8)


def all_to_all_seconds(topology: Topology, steps: int) -> float:
    """Stock's, at line rate: forward and backward, for the mean of the timed steps."""
    routings = (routing(step, layer) for step in range(1, steps + 1) for layer in range(LAYERS))
    return 2 * sum(line_rate(topology, each, 4 * HIDDEN) for each in routings) / steps


def take_turns(steps: int, lockstep: bool, modes: list[str], report: Path) -> None:
    """On each rank. Rank 0 reports each mode's mean seconds and NIC bytes, and its last loss."""
    import torch
    import torch.distributed as dist

    import nimble_moe.megatron
    from megatron_train import Trainer, join, python_reference, small_config
    from nimble_moe.bench.job import Job
    from nimble_moe.bench.results import Links
    from nimble_moe.exchange.channel import transport_for

    def at_line_rate(output: torch.Tensor, input: torch.Tensor, **call: Any) -> None:
        splits = (call[f"{side}_split_sizes"].tolist() for side in ("output", "input"))
        transport_for(call["group"]).exchange(output, input, *splits)

    def replay(router: Any, inputs: tuple, outputs: tuple) -> tuple:
        """The recorded choices, weighted by the model's own router."""
        ids = torch.from_numpy(routing(step, router.layer_number - 1).expert_ids[job.rank])
        chosen = torch.zeros_like(outputs[1]).scatter(1, ids, True)
        logits = router.gating(inputs[0]).view(chosen.shape)
        return logits.masked_fill(~chosen, -torch.inf).softmax(1), chosen

    def together(exchange: Callable, rows: torch.Tensor, *rest: torch.Tensor) -> object:
        rows.register_hook(lambda grad: dist.barrier())
        result = exchange(rows, *rest)
        dist.barrier()
        return result

    device, source = join(), os.environ["NIMBLE_TOPOLOGY"]
    job = Job(source, Topology.load(source), Links.TESTBED, device, transport_for(None))
    dist.all_to_all_single, trainers = at_line_rate, {}
    for mode in modes:  # stock is first
        if mode != "stock":
            nimble_moe.megatron.enable(nimble_moe.Config(mode))
        shapes = {"hidden_size": HIDDEN, "moe_ffn_hidden_size": EXPERT_WIDTH, "moe_router_topk": 8}
        config = small_config(num_layers=LAYERS, moe_aux_loss_coeff=0, **shapes)
        trainers[mode] = Trainer(config, python_reference(), BATCH, 0, device)
        for layer in trainers[mode].model.decoder.layers:
            layer.mlp.router.register_forward_hook(replay)
            for name in ("dispatch", "combine") if lockstep else ():
                setattr(layer.mlp, name, partial(together, getattr(layer.mlp, name)))

    laps, losses = {mode: [] for mode in modes}, {}
    for step in range(steps + 1):  # the first warms up
        for mode in np.roll(modes, step):
            lap, losses[mode] = job.time(trainers[mode].step)
            laps[mode].append((lap.seconds, lap.nic_bytes))
    if job.rank == 0:
        figures = {mode: [*np.mean(laps[mode][1:], axis=0), losses[mode]] for mode in modes}
        report.write_text(json.dumps(figures))
    dist.destroy_process_group()


def on_testbed(topology: Topology, *modes: str) -> dict[str, list[float]]:
    from nimble_moe.bench import testbed

    with tempfile.NamedTemporaryFile() as report:
        command = [sys.executable, "-W", "ignore", __file__, *sys.argv[1:], "--rank"]
        if code := testbed.run(topology, [*command, report.name, *modes]):
            sys.exit(code)
        return json.load(report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--lockstep", action="store_true")
    parser.add_argument("--rank", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        return take_turns(options.steps, options.lockstep, options.rank[1:], Path(options.rank[0]))
    if options.steps < 1 or not all(0.1 <= share <= 0.95 for share in options.shares):
        parser.error("Give one step or more, and shares from 0.1 to 0.95.")

    base, steps = Topology.load("testbed"), options.steps
    # Stock alone first, to learn how long the rest of a step takes.
    stock = on_testbed(base, "stock")["stock"][0]
    rest = stock - all_to_all_seconds(base, steps)
    for share in options.shares:
        topology = base.scaled(all_to_all_seconds(base, steps) * (1 - share) / (share * rest))
        figures = on_testbed(topology, "stock", "dedup")
        (stock, stock_bytes, stock_loss), (ours, our_bytes, our_loss) = figures.values()
        print(
            f"Measured on the shaped testbed: {topology}\n"
            f"  stock's all-to-all: {all_to_all_seconds(topology, steps) / stock:.0%} of its step\n"
            f"  step: {stock:.2f} s stock, {ours:.2f} s nimble-moe, {stock / ours:.2f}x\n"
            f"  NIC bytes, with the gradients' all-reduce: {stock_bytes / our_bytes:.2f}x fewer\n"
            f"  last loss: {stock_loss:.5f} stock, {our_loss:.5f} nimble-moe",
            flush=True,
        )
    return None


if __name__ == "__main__":
    main()
