"""An expert layer in plain PyTorch, watched in W&B and recorded. It says what logging cost.

WANDB_MODE=offline nimble-moe testbed python examples/watch.py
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

TOKENS, HIDDEN = 1024, 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--record", default="", help="a folder for a recording")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, config = dist.get_rank(), nimble_moe.Config(record=options.record)
    layers = [nimble_moe.Dispatcher(32, config=config) for _ in range(GRANITE_LAYERS)]
    tokens, weights = torch.randn(TOKENS, HIDDEN).bfloat16(), torch.rand(TOKENS, 8)
    run, reporter, seconds = wandb.init(project="nimble-moe") if rank == 0 else None, Reporter(), []
    for step in range(options.steps):  # each is one layer of a real model's routing
        ids = torch.from_numpy(granite(step, [TOKENS] * dist.get_world_size()).expert_ids[rank])
        began, layer = time.perf_counter(), layers[step % len(layers)]
        routed = layer.dispatch(tokens, ids, weights)
        output = layer.combine(routed.tokens, routed, weighted=True)
        if run is not None:
            logging_began = time.perf_counter()
            reporter.log(step, run)
            seconds.append((logging_began - began, time.perf_counter() - logging_began))
            run.log({"output": output[0, 0].item()}, step=step)
    if run is not None:
        run.finish()
        (_, first), (steps, logs) = seconds[0], np.transpose(seconds[1:])
        print(
            f"Logging took {logs.sum() / steps.sum():.2%} of the steps' time: a median of "
            f"{np.median(logs) * 1e3:.1f} ms beside {np.median(steps) * 1e3:.0f} ms. "
            f"The first call, which loads matplotlib, took {first:.1f} s."
        )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
