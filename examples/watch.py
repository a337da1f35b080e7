"""Log the metrics of a plain PyTorch loop to W&B, optionally record it, and time the logging.

    WANDB_MODE=offline nimble-moe testbed python examples/watch.py

Each step dispatches and combines one layer of the routing that was recorded from a Granite model.
"""

import argparse
import time

import numpy as np
import torch
import torch.distributed as dist
import wandb

import nimble_moe
from nimble_moe.wandb import Reporter
from nimble_moe.workloads.routing import GRANITE_LAYERS, granite

TOKENS = 1024  # on each rank
HIDDEN = 1024
EXPERTS = 32
TOP_K = 8


def print_logging_cost(step_seconds: list[float], log_seconds: list[float]) -> None:
    """Compare the time of `Reporter.log` with that of the steps, with the first call apart."""
    steps, logs = np.array(step_seconds[1:]), np.array(log_seconds[1:])
    print(
        f"Logging took {logs.sum() / steps.sum():.2%} of the steps' time: a median of "
        f"{np.median(logs) * 1e3:.1f} ms beside {np.median(steps) * 1e3:.0f} ms. "
        f"The first call, which loads matplotlib, took {log_seconds[0]:.1f} s."
    )


def main() -> None:
    """Run --steps steps, while rank 0 logs to W&B."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--record", default="", help="a folder in which to record the traffic")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    config = nimble_moe.Config(record=options.record)
    layers = [nimble_moe.Dispatcher(EXPERTS, config=config) for _ in range(GRANITE_LAYERS)]
    tokens = torch.randn(TOKENS, HIDDEN).bfloat16()
    weights = torch.rand(TOKENS, TOP_K)
    run = wandb.init(project="nimble-moe") if rank == 0 else None
    reporter = Reporter()

    step_seconds, log_seconds = [], []
    for step in range(options.steps):
        routing = granite(step, [TOKENS] * dist.get_world_size())
        expert_ids = torch.from_numpy(routing.expert_ids[rank])
        layer = layers[step % len(layers)]
        step_began = time.perf_counter()
        routed = layer.dispatch(tokens, expert_ids, weights)
        output = layer.combine(routed.tokens, routed, weighted=True)
        if run is not None:
            log_began = time.perf_counter()
            reporter.log(step, run)  # before the step's own metrics
            log_seconds.append(time.perf_counter() - log_began)
            step_seconds.append(log_began - step_began)
            run.log({"output": output[0, 0].item()})  # with step= or without
    if run is not None:
        run.finish()
        print_logging_cost(step_seconds, log_seconds)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
