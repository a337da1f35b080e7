"""Check the verdict and the measured gain against a plain clock, on Granite's recorded routing.

    nimble-moe testbed -- python -m benchmarks.measured_gain

It observes a few calls, and then runs with `measure` until the summary is logged. Last it times the
same routings again, with a clock around each side's dispatch and combine, and nothing measuring.
"""

import time
from statistics import fmean

import torch
import torch.distributed as dist

import nimble_moe
from nimble_moe import Config, Dispatcher
from nimble_moe.dispatch.stock import StockDispatcher
from nimble_moe.group.measurement import MEASURED_CALLS
from nimble_moe.group.verdict import OBSERVED_CALLS
from nimble_moe.workloads.routing import granite

TOKENS, HIDDEN, EXPERTS, TOP_K = 256, 512, 32, 8


def inputs_at(step: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return this rank's tokens, expert ids and weights."""
    ids = granite(step, [TOKENS] * dist.get_world_size()).expert_ids[dist.get_rank()]
    return torch.randn(TOKENS, HIDDEN).bfloat16(), torch.from_numpy(ids), torch.rand(TOKENS, TOP_K)


def round_trip_seconds(dispatcher: Dispatcher | StockDispatcher, step: int) -> float:
    """Time a dispatch and its combine on the slowest rank."""
    inputs = inputs_at(step)
    dist.barrier()
    began = time.perf_counter()
    routed = dispatcher.dispatch(*inputs)
    dispatcher.combine(routed.tokens, routed)
    seconds = torch.tensor(time.perf_counter() - began)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def main() -> None:
    """Print the verdict, the summary and the clock's times."""
    dist.init_process_group("gloo")
    observer = Dispatcher(EXPERTS, config=Config(observe=True))
    for step in range(OBSERVED_CALLS):
        observer.observe(*inputs_at(step)[:2])

    dispatcher, num_steps = Dispatcher(EXPERTS, config=Config(measure=True)), 0
    while nimble_moe.metrics().get("nimble/measured/calls") != MEASURED_CALLS:
        round_trip_seconds(dispatcher, num_steps)
        num_steps += 1

    steps = range(num_steps - MEASURED_CALLS, num_steps)
    nimble, stock = (
        1e3 * fmean(round_trip_seconds(side, step) for step in steps)
        for side in (dispatcher, StockDispatcher(EXPERTS))
    )
    if dist.get_rank() == 0:
        print(
            f"Measuring ended after {num_steps} calls. By the clock: {nimble:.1f} ms with "
            f"nimble-moe, {stock:.1f} ms on the stock path, {stock / nimble:.2f}x."
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
