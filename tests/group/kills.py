"""Kills a rank at a random moment, and checks that all other ranks raise and none hangs.

    nimble-moe testbed python kills.py TIMES [NVLINK ...]

Each of the TIMES kills happens in a separate job, forked from these processes. Survivors stay alive
after their error, so that no rank is unblocked by another's exit. The jobs cycle through the given
values of `Config.nvlink`, or else through "collective" and "window".
"""

import datetime
import os
import signal
import sys
import threading
import time

import numpy as np
import torch
import torch.distributed as dist

import nimble_moe
from nimble_kernels.warmup import warm_host_kernels
from nimble_moe.dispatch.warmup import warm_up
from tests.support.oracle import make_batches, make_gains, oracle, run_layer

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEADLINE_SECONDS = 30  # far less than the group's timeout


def job(trial, routes, victim, delay, failed):
    os.environ["MASTER_PORT"] = str(29600 + trial)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=600))
    rng, nvlink = np.random.default_rng(trial), routes[trial % len(routes)]
    config = nimble_moe.Config(min_bytes=0, rounds=4 + (nvlink == "window"), nvlink=nvlink)
    dispatcher = nimble_moe.Dispatcher(SIZE, config=config)
    gains = make_gains(SIZE, 128, torch.float32)
    ids = [rng.integers(SIZE, size=(200 if rank == 0 else 20, 2)) for rank in range(SIZE)]
    batches = make_batches(trial, ids, 128, torch.float32)
    want = oracle(batches, gains, RANK, SIZE)
    try:
        run_layer(dispatcher, batches[RANK], gains)  # or most kills would hit its imports
        if victim == RANK:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        while True:  # every result that is returned must be correct
            got = [each.double() for each in run_layer(dispatcher, batches[RANK], gains)[0]]
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
    except nimble_moe.ExchangeFailed:
        os.write(failed, b"raised")
        time.sleep(600)


def main(times, routes):
    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # pay for its imports only once
    warm_up()
    warm_host_kernels()
    store = dist.TCPStore(os.environ["MASTER_ADDR"], 29599, SIZE, RANK == 0)
    rng = np.random.default_rng(0)
    for trial in range(times):
        victim, delay = rng.integers(SIZE), rng.uniform(0.05, 0.4)
        listen, failed = os.pipe()
        if not (child := os.fork()):
            try:
                signal.alarm(DEADLINE_SECONDS)
                job(trial, routes, victim, delay, failed)
            finally:
                os._exit(1)
        os.close(failed)
        assert os.read(listen, 9) == b"raised" or victim == RANK, f"rank {RANK} hung in {trial}"
        os.close(listen)
        if store.add(f"done/{trial}", 1) == SIZE:
            store.set(f"over/{trial}", "")
        store.wait([f"over/{trial}"])
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    store.add("left", 1)
    while RANK == 0 and store.add("left", 0) < SIZE:
        time.sleep(0.05)
    print(f"rank {RANK} came through {times} kills", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or ["collective", "window"])
