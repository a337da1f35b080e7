"""`make gpu-check`: all that only a GPU can show, on one GPU."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.distributed as dist
import triton

import exchange_cases
import kernel_cases
from nimble_moe import Config, Dispatcher
from nimble_moe.bench import bandwidth
from nimble_moe.dispatch.warm import warm_up
from nimble_moe.transport.watchdog import allow_queries_during_capture
from ranks import run_ranks, topology_file

GOAL = 0.85


def host_syncs():
    """How often a dispatch, a combine and their backward passes make the host wait."""
    dispatcher = Dispatcher(16, config=Config(topology=topology_file(2, 2), min_bytes=0))
    tokens = torch.randn(512 * (1 + dist.get_rank()), 256, device="cuda", requires_grad=True)
    weights, ids = torch.rand(len(tokens), 16, device="cuda", requires_grad=True).topk(4)
    for mode in ("default", "warn"):  # the first pass warms up
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(mode)
            routed = dispatcher.dispatch(tokens, ids, weights)
            output = dispatcher.combine(routed.tokens, routed, weighted=True)
            torch.autograd.grad(output, (tokens, weights), output.detach())
    torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in seen)


def over_nccl():
    with ThreadPoolExecutor() as thread:
        assert thread.submit(allow_queries_during_capture).result()
    return exchange_cases.run_cases("cuda", scale=50), host_syncs()


def report_speeds(device, size, hiddens, tokens, experts, repeats):
    """Print them, and return the lowest share of a copy's bandwidth."""
    copy, shares = bandwidth.copy_rate(device, size, repeats), []
    print(f"\nA plain device copy moves {copy / 1e9:.0f} GB/s, reads and writes together.")
    print(f"{'kernel':14}{'hidden':>7}{'GB/s':>7}{'of copy':>9}{'torch GB/s':>12}")
    for hidden in hiddens:
        for speed in bandwidth.measure(bandwidth.data_calls(device, size, hidden), device, repeats):
            ours, theirs = speed.moved / speed.seconds, speed.moved / speed.reference_seconds
            shares.append(ours / copy)
            figures = f"{hidden:7}{ours / 1e9:7.0f}{ours / copy:9.0%}{theirs / 1e9:12.0f}"
            print(f"{speed.kernel:14}{figures}")
    print(f"\n{f'{tokens} tokens':14}{'us':>7}{'torch us':>12}")
    calls = bandwidth.routing_calls(device, tokens, experts)
    for speed in bandwidth.measure(calls, device, repeats):
        print(f"{speed.kernel:14}{speed.seconds * 1e6:7.0f}{speed.reference_seconds * 1e6:12.0f}")
    return min(shares)


def main():
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} finds none here.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    for case in kernel_cases.CASES:
        kernel_cases.run_case(case, "cuda")
        print(f"{case.__name__}: equals its reference", flush=True)
    torch.cuda.empty_cache()

    warm_up()
    relayed, syncs = zip(*run_ranks(4, over_nccl, fresh=True, backend="nccl"), strict=True)
    assert np.sum(relayed, axis=0).all(), "a case relayed nothing"
    assert set(syncs) == {1}, f"host syncs on each rank: {syncs}"
    print("4 ranks over NCCL: relayed exchanges are right, with one host sync for a dispatch")

    lowest = report_speeds(torch.device("cuda"), 1 << 30, (1024, 2048, 4096, 7168), 4096, 256, 20)
    verdict = "meets" if lowest >= GOAL else "MISSES"
    print(f"\nThe slowest kernel, at {lowest:.0%} of a copy, {verdict} the goal of {GOAL:.0%}.")


if __name__ == "__main__":
    main()
