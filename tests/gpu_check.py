"""`make gpu-check`: all that only a GPU can show. It goes on after a failure, to list them all."""

import json
import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import triton

from nimble_moe import Config, Dispatcher
from nimble_moe.bench import kernel_bandwidth
from nimble_moe.dispatch.warmup import warm_up
from nimble_moe.transport.watchdog import allow_queries_during_capture
from tests.kernels import kernel_cases
from tests.support import exchange_cases
from tests.support.commands import NIMBLE, TORCHRUN, run
from tests.support.ranks import run_ranks, topology_file

GOAL, STEPS, MODES = 0.85, 5, ("exact", "dedup")
EXAMPLES = Path(__file__).parents[1] / "examples"
# Ranks may share a GPU if NCCL takes them for different hosts.
SHARING = 'NCCL_HOSTID=rank$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 LOCAL_RANK=0 exec "$@"'


def host_syncs(nvlink):
    """How often a dispatch, a combine and their backward passes make the host wait."""
    config = Config(topology=topology_file(2, 2), min_bytes=0, nvlink=nvlink)
    dispatcher = Dispatcher(16, config=config)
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
    return exchange_cases.run_cases("cuda", scale=50), host_syncs("collective")


def through_windows():
    return exchange_cases.run_cases("cuda", 50, exchange_cases.WINDOW_CASES), host_syncs("window")


def report_speeds(device, size, hiddens, tokens, experts, repeats):
    """Print them, and return the lowest share of a copy's bandwidth."""
    copy, shares = kernel_bandwidth.copy_rate(device, size, repeats), []
    print(f"\nA plain device copy moves {copy / 1e9:.0f} GB/s, reads and writes together.")
    print(f"{'kernel':14}{'hidden':>7}{'GB/s':>7}{'of copy':>9}{'torch GB/s':>12}")
    for hidden in hiddens:
        for speed in kernel_bandwidth.measure(
            kernel_bandwidth.data_calls(device, size, hidden), device, repeats
        ):
            ours, theirs = speed.moved / speed.seconds, speed.moved / speed.reference_seconds
            shares.append(ours / copy)
            figures = f"{hidden:7}{ours / 1e9:7.0f}{ours / copy:9.0%}{theirs / 1e9:12.0f}"
            print(f"{speed.kernel:14}{figures}")
    print(f"\n{f'{tokens} tokens':14}{'us':>7}{'torch us':>12}")
    calls = kernel_bandwidth.routing_calls(device, tokens, experts)
    for speed in kernel_bandwidth.measure(calls, device, repeats):
        print(f"{speed.kernel:14}{speed.seconds * 1e6:7.0f}{speed.reference_seconds * 1e6:12.0f}")
    return min(shares)


def kernel(case):
    kernel_cases.run_case(case, "cuda")
    torch.cuda.empty_cache()


def on_four_ranks(*call):
    warm_up()
    env = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}  # they may share a GPU
    return run_ranks(4, *call, env=env, fresh=True, backend="nccl")


def exchanges(cases):
    relayed, syncs = zip(*on_four_ranks(cases), strict=True)
    assert np.sum(relayed, axis=0).all(), "a case relayed nothing"
    assert set(syncs) == {1}, f"host syncs on each rank: {syncs}"


def speeds():
    lowest = report_speeds(torch.device("cuda"), 1 << 30, (1024, 2048, 4096, 7168), 4096, 256, 20)
    torch.cuda.empty_cache()
    assert lowest >= GOAL, f"the slowest kernel has {lowest:.0%} of a copy's rate, not {GOAL:.0%}"


def on_all_gpus(*command, gpus):
    """What a job printed, with a rank on each GPU. A lone GPU is shared by two."""
    env = os.environ | {"WANDB_MODE": "offline"}
    launcher = [*TORCHRUN, f"--nproc-per-node={max(gpus, 2)}", "--no-python"]
    return run(*launcher, *["sh", "-c", SHARING, "sh"] * (gpus == 1), *command, env=env)


def training(script, stock, ours, gpus):
    """Each mode's losses follow stock's. Stock adds with atomics on a GPU, so not bit for bit."""
    losses = []
    for options in (stock, *ours):
        command = sys.executable, EXAMPLES / script, "--steps", STEPS, *options
        printed = on_all_gpus(*command, gpus=gpus)
        assert ("nimble-moe: " in printed) == (options is not stock), printed
        losses.append([float(each) for each in re.findall(r"^step \d+ loss (\S+)", printed, re.M)])
        assert len(losses[-1]) == STEPS, printed
        np.testing.assert_allclose(losses[-1], losses[0], rtol=0.02)


def megatron(gpus):
    flags = [["--moe-dispatcher", "nimble", "--nimble-mode", mode] for mode in MODES]
    training("megatron_train.py", [], flags, gpus)


def deepspeed(gpus):
    config = json.loads((EXAMPLES / "deepspeed_config.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        flags = []
        for i, key in enumerate([False, *({"mode": mode} for mode in MODES)]):
            Path(folder, f"{i}.json").write_text(json.dumps(config | {"nimble": key}))
            flags.append(["--deepspeed_config", Path(folder, f"{i}.json")])
        training("deepspeed_classic.py", flags[0], flags[1:], gpus)


def command(*arguments, gpus):
    print(on_all_gpus(*NIMBLE, *arguments, gpus=gpus))


def run_checks(checks):
    """Run them all, whatever fails. Returns the names of those that did."""
    failed = []
    for name, check in checks.items():
        began = time.monotonic()
        try:
            check()
        except Exception:
            traceback.print_exc()
            failed.append(name)
        verdict = "FAILED" if name in failed else "ok"
        print(f"{verdict:8}{name} ({time.monotonic() - began:.0f} s)", flush=True)
    return failed


def main():
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} finds none here.")
    gpus, versions = torch.cuda.device_count(), (torch.__version__, triton.__version__)
    print("{} x {}, torch {}, Triton {}".format(gpus, torch.cuda.get_device_name(), *versions))
    checks = {f"kernel {case.__name__}": partial(kernel, case) for case in kernel_cases.CASES}
    checks |= {
        "kernel speeds": speeds,
        "relayed exchanges over NCCL, with one sync": partial(exchanges, over_nccl),
        "relayed exchanges through windows, with one sync": partial(exchanges, through_windows),
        "a StaticDispatcher in a CUDA graph": partial(
            on_four_ranks, exchange_cases.static_layer, "cuda", 100
        ),
    }
    for check in (megatron, deepspeed):
        if find_spec(check.__name__):
            checks[f"training with {check.__name__}"] = partial(check, gpus)
        else:
            print(f"{'skipped':8}training with {check.__name__}, which is not installed")
    if gpus > 1:
        sizes = "--tokens", 4096, "--hidden", 7168, "--steps", 20
        checks["doctor"] = partial(command, "doctor", gpus=gpus)
        checks["bench"] = partial(command, "bench", "hot-experts", *sizes, gpus=gpus)
    if failed := run_checks(checks):
        sys.exit(f"{len(failed)} of {len(checks)} checks failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
