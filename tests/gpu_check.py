"""`make gpu-check`: the checks that need a GPU.

It tests the kernels and their speed, exchanges over NCCL and through windows, CUDA graphs, and
short training runs. One GPU is enough, since ranks can share it. It goes on after a failure, so
that one run lists every check that fails.
"""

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

MIN_BANDWIDTH_SHARE = 0.85  # of a plain device copy's bandwidth, for each kernel that moves rows
STEPS = 5  # in each training run
MODES = ("exact", "dedup")
EXAMPLES = Path(__file__).parents[1] / "examples"
# Ranks may share a GPU if NCCL takes them for different hosts.
SHARE_ONE_GPU = (
    'NCCL_HOSTID=rank$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 LOCAL_RANK=0 exec "$@"'
)


def host_syncs(nvlink):
    """Count how often a dispatch, a combine and their backward passes make the host wait."""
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
    """On each rank: return what each case relayed with collectives, and the host syncs."""
    with ThreadPoolExecutor() as thread:
        assert thread.submit(allow_queries_during_capture).result()
    return exchange_cases.run_cases("cuda", scale=50), host_syncs("collective")


def through_windows():
    """On each rank: return what each case relayed through windows, and the host syncs."""
    return exchange_cases.run_cases("cuda", 50, exchange_cases.WINDOW_CASES), host_syncs("window")


def report_speeds(device, size, hiddens, tokens, experts, repeats):
    """Print each kernel's speed, and return the lowest share of a plain copy's bandwidth."""
    copy = kernel_bandwidth.copy_rate(device, size, repeats)
    shares = []
    print(f"\nA plain device copy moves {copy / 1e9:.0f} GB/s, reads and writes together.")
    print(f"{'kernel':14}{'hidden':>7}{'GB/s':>7}{'of copy':>9}{'torch GB/s':>12}")
    for hidden in hiddens:
        calls = kernel_bandwidth.data_calls(device, size, hidden)
        for speed in kernel_bandwidth.time_calls(calls, device, repeats):
            rate = speed.num_bytes / speed.seconds
            torch_rate = speed.num_bytes / speed.reference_seconds
            shares.append(rate / copy)
            figures = f"{hidden:7}{rate / 1e9:7.0f}{rate / copy:9.0%}{torch_rate / 1e9:12.0f}"
            print(f"{speed.kernel:14}{figures}")
    print(f"\n{f'{tokens} tokens':14}{'us':>7}{'torch us':>12}")
    calls = kernel_bandwidth.routing_calls(device, tokens, experts)
    for speed in kernel_bandwidth.time_calls(calls, device, repeats):
        print(f"{speed.kernel:14}{speed.seconds * 1e6:7.0f}{speed.reference_seconds * 1e6:12.0f}")
    return min(shares)


def check_kernel(case):
    """Compare one kernel with its reference on the GPU."""
    kernel_cases.run_case(case, "cuda")
    torch.cuda.empty_cache()


def on_four_ranks(*call):
    """Call a function with its arguments on four NCCL ranks, and return their results."""
    warm_up()
    env = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}  # they may share a GPU
    return run_ranks(4, *call, env=env, fresh=True, backend="nccl")


def check_exchanges(cases):
    """Every case must relay rows, and a layer must make the host wait exactly once."""
    relayed, syncs = zip(*on_four_ranks(cases), strict=True)
    assert np.sum(relayed, axis=0).all(), "a case relayed nothing"
    assert set(syncs) == {1}, f"host syncs on each rank: {syncs}"


def check_speeds():
    """Every kernel that moves rows must come close to the bandwidth of a plain copy."""
    lowest = report_speeds(torch.device("cuda"), 1 << 30, (1024, 2048, 4096, 7168), 4096, 256, 20)
    torch.cuda.empty_cache()
    assert lowest >= MIN_BANDWIDTH_SHARE, (
        f"the slowest kernel has {lowest:.0%} of a copy's rate, not {MIN_BANDWIDTH_SHARE:.0%}"
    )


def on_all_gpus(*command, gpus):
    """Run a job with one rank on each GPU, or two on a single GPU, and return what it printed."""
    env = os.environ | {"WANDB_MODE": "offline"}
    launcher = [*TORCHRUN, f"--nproc-per-node={max(gpus, 2)}", "--no-python"]
    if gpus == 1:
        launcher += ["sh", "-c", SHARE_ONE_GPU, "sh"]
    return run(*launcher, *command, env=env)


def check_training(script, stock, nimble_modes, gpus):
    """Train with the `stock` options and with each mode's options, and compare the losses.

    The comparison is not bit for bit, because the stock path adds with atomics on a GPU.
    """
    losses = []
    for options in (stock, *nimble_modes):
        command = sys.executable, EXAMPLES / script, "--steps", STEPS, *options
        printed = on_all_gpus(*command, gpus=gpus)
        assert ("nimble-moe: " in printed) == (options is not stock), printed
        losses.append([float(each) for each in re.findall(r"^step \d+ loss (\S+)", printed, re.M)])
        assert len(losses[-1]) == STEPS, printed
        np.testing.assert_allclose(losses[-1], losses[0], rtol=0.02)


def megatron(gpus):
    """Train the Megatron example in each mode."""
    flags = [["--moe-dispatcher", "nimble", "--nimble-mode", mode] for mode in MODES]
    check_training("megatron_train.py", [], flags, gpus)


def deepspeed(gpus):
    """Train the DeepSpeed example in each mode."""
    config = json.loads((EXAMPLES / "deepspeed_config.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        flags = []
        for i, key in enumerate([False, *({"mode": mode} for mode in MODES)]):
            Path(folder, f"{i}.json").write_text(json.dumps(config | {"nimble": key}))
            flags.append(["--deepspeed_config", Path(folder, f"{i}.json")])
        check_training("deepspeed_classic.py", flags[0], flags[1:], gpus)


def check_command(*arguments, gpus):
    """A `nimble-moe` command must succeed on all GPUs."""
    print(on_all_gpus(*NIMBLE, *arguments, gpus=gpus))


def run_checks(checks):
    """Run every check in a dict of names and functions, and return the names of the failures."""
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
    gpus = torch.cuda.device_count()
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{gpus} x {torch.cuda.get_device_name()}, {versions}")
    checks = {f"kernel {case.__name__}": partial(check_kernel, case) for case in kernel_cases.CASES}
    checks |= {
        "kernel speeds": check_speeds,
        "relayed exchanges over NCCL, with one sync": partial(check_exchanges, over_nccl),
        "relayed exchanges through windows, with one sync": partial(
            check_exchanges, through_windows
        ),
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
        checks["doctor"] = partial(check_command, "doctor", gpus=gpus)
        checks["bench"] = partial(check_command, "bench", "hot-experts", *sizes, gpus=gpus)
    if failed := run_checks(checks):
        sys.exit(f"{len(failed)} of {len(checks)} checks failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
