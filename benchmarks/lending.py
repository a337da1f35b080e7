"""Times a whole MoE layer on the testbed, forward and backward, with and without lending.

    python -m benchmarks.lending

It runs 2 x 8 ranks on Granite's routing, and then on balanced routing. Entrants take turns. With
--balance it times nothing, and prints how evenly the planner's loans spread Granite's rows.

The ranks share a few cores. So real matrix products would hide the skew, because an idle rank
leaves its CPU time to a busy one, as no GPU can. Here the experts sleep instead, for a time that is
proportional to their rows. That time is set so that the experts take half of stock's layer.

Tokens, weights and gradients really travel, over the shaped links. Borrowed weights are freed after
the combine and fetched again, as in every layer of a model but the last.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import nimble_moe
from nimble_moe import Config, Dispatcher, Topology
from nimble_moe.bench import testbed
from nimble_moe.bench.job import Job, join_job
from nimble_moe.bench.steps import random_tensor
from nimble_moe.dispatch.spare_slots import SpareSlots
from nimble_moe.dispatch.stock import StockDispatcher
from nimble_moe.planning.costs import CPU_COSTS, GPU_COSTS
from nimble_moe.planning.loans import FLOPS_PER_PARAMETER, ExpertShape, LoanPlanner, lending_figures
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.workloads.routing import GRANITE_LAYERS, Routing, balanced, granite

TOPOLOGY = "testbed-switch"
ROUTINGS = ["granite", "balanced"]
EXPERTS, TOP_K, TOKENS, HIDDEN = 32, 8, 1024, 512
# An expert then has 1.5 times the bytes of a rank's tokens, as in DeepSeek-V3 at 4,096 tokens.
WIDTH = TOKENS // 2


class SleepingExperts(torch.autograd.Function):
    """Takes a third of `seconds` in the forward pass, and the rest in the backward pass."""

    @staticmethod
    def forward(ctx: Any, seconds: float, rows: Tensor, *weights: Tensor) -> Tensor:
        ctx.seconds = seconds
        ctx.save_for_backward(*weights)
        time.sleep(seconds / 3)
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        time.sleep(ctx.seconds * 2 / 3)
        return None, grad, *(weight.detach() for weight in ctx.saved_tensors)


def layer_step(job: Job, dispatcher: Any, routing: Routing, row_seconds: float) -> Callable:
    """Make one rank's inputs, and return a function that runs the layer forward and backward."""
    ids = torch.from_numpy(routing.expert_ids[job.rank])
    tokens = random_tensor(job, TOKENS, HIDDEN, dtype=torch.bfloat16).requires_grad_()
    scores = random_tensor(job, TOKENS, TOP_K, dtype=torch.float32).requires_grad_()
    shape = 3, EXPERTS // job.transport.size, WIDTH, HIDDEN
    weights = [each.requires_grad_() for each in random_tensor(job, *shape, dtype=torch.bfloat16)]

    def experts(rows: Tensor, weights: list[Tensor]) -> Tensor:
        return SleepingExperts.apply(len(rows) * row_seconds, rows, *weights)

    def step() -> tuple[Tensor, ...]:
        routed = dispatcher.dispatch(tokens, ids, scores)
        if getattr(dispatcher, "spare_experts", 0):
            slots = SpareSlots(dispatcher, routed, weights)
            own_rows, spare_rows = slots.split(routed.tokens)
            own_output = experts(own_rows, weights)
            rows = slots.append_output(own_output, lambda borrowed: experts(spare_rows, borrowed))
            output = dispatcher.combine(rows, routed)
            for borrowed in dispatcher._context.borrowed_weights:  # as the next layer would
                borrowed.free()
        else:
            output = dispatcher.combine(experts(routed.tokens, weights), routed)
        return torch.autograd.grad(output, [tokens, *weights], tokens.detach())

    return step


def race(job: Job, entrants: dict, routings: list[Routing], row_seconds: float) -> dict[str, float]:
    """Return each entrant's mean seconds over the routings, after a step that is not timed."""
    seconds: dict[str, list[float]] = {name: [] for name in entrants}
    for dispatcher in entrants.values():
        layer_step(job, dispatcher, routings[0], 0)()
    for turn, routing in enumerate(routings):
        for name in np.roll([*entrants], turn):
            step = layer_step(job, entrants[name], routing, row_seconds)
            seconds[name].append(job.time(step)[0].seconds)
    if job.rank == 0:
        for name, each in seconds.items():
            print(f"  steps of {name}:", *np.round(each, 2), file=sys.stderr)
    return {name: float(np.mean(each)) for name, each in seconds.items()}


def run_as_rank(num_layers: int, titles: list[str]) -> None:
    """Set the experts' time from stock's exchanges, and then race on each kind of routing."""
    with join_job(TOPOLOGY) as job:
        say = print if job.rank == 0 else lambda *_, **__: None
        tokens = [TOKENS] * job.transport.size
        skewed = [granite(i * GRANITE_LAYERS // num_layers, tokens) for i in range(num_layers)]
        even = [balanced(seed, tokens, EXPERTS, TOP_K) for seed in range(num_layers)]
        stock = {"stock": StockDispatcher(EXPERTS)}
        exchanges = race(job, stock, skewed, 0)["stock"]
        row_seconds = exchanges / np.mean([each.copies().sum(axis=0).max() for each in skewed])

        expert_size = 3 * WIDTH * HIDDEN
        tflops = FLOPS_PER_PARAMETER * expert_size / row_seconds / 1e12
        # Without trials, whose slower candidates would fall among the few timed steps.
        settings = {"topology": TOPOLOGY, "guard": False, "matmul_tflops": tflops}
        ours = {
            name: Dispatcher(EXPERTS, config=Config(**settings, **more), expert_size=expert_size)
            for name, more in (
                ("source rail", {"routes": "source_rail", "spare_experts": 0}),
                ("lending", {"spare_experts": 1}),
            )
        }
        say(f"Measured on the shaped testbed: {job.topology}")
        # Unlike the source's rail, this monitors and probes the links, just as lending does.
        plain = {"no lending": Dispatcher(EXPERTS, config=Config(**settings, spare_experts=0))}
        races = {"granite": (skewed, stock | ours), "balanced": (even, ours | plain)}
        for title in titles:
            routings, entrants = races[title]
            lent = nimble_moe.metrics()["nimble/bytes_lent"]
            seconds = race(job, entrants, routings, row_seconds)
            lent = job.gather(nimble_moe.metrics()["nimble/bytes_lent"] - lent).sum()
            say(f"{title}: {lent / (num_layers + 1) / 1e6:.1f} MB of weights and gradients a layer")
            for name, each in seconds.items():
                ratio = seconds["source rail"] / each
                share = f", of which {1 - exchanges / each:.0%} experts" if name == "stock" else ""
                say(f"  {name:12}{each:7.2f} s  {ratio:.3f}x over source rail{share}", flush=True)


def print_balance() -> None:
    """Print the skew as placed, with nearly free weights, and with an H100's costs."""
    shape = ExpertShape(7168, 3 * 7168 * 2048, 2)  # DeepSeek-V3's
    for nodes in (1, 2, 4):
        topology = Topology.load(f"h100:{nodes}")
        tokens = [4096] * topology.ranks
        loads = [granite(layer, tokens).rows_per_expert() for layer in range(GRANITE_LAYERS)]
        figures = []
        for costs in (CPU_COSTS, GPU_COSTS):
            planner = LoanPlanner(TokenPlanner(topology, None, Config(), costs), EXPERTS, 1, shape)
            figures.append(lending_figures([*map(planner.plan, loads)]))
        skews = figures[0]["skew_before"], *(each["skew_after"] for each in figures)
        print(f"| {nodes} × 8 |", " | ".join(f"{skew:.2f}" for skew in skews), "|")


def main() -> None:
    """Start this script again as the testbed's ranks, unless this is one of them."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--layers", type=int, default=6, help="how many of Granite's layers to time (default: 6)"
    )
    parser.add_argument(
        "--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS, help="(default: both)"
    )
    parser.add_argument("--balance", action="store_true", help="print only the planner's balance")
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.balance:
        print_balance()
    elif options.rank:
        run_as_rank(options.layers, options.routings)
    else:
        command = [sys.executable, *sys.orig_argv[1:], "--rank"]
        sys.exit(testbed.run(Topology.load(TOPOLOGY), command))


if __name__ == "__main__":
    main()
