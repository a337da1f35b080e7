"""A rank is killed at a random point, so many times: `nimble-moe testbed python kills.py TIMES`.

Each time is a job of its own, forked from these processes. Survivors stay alive after their error,
so that none is freed by another's exit. The jobs take turns at the values of `nvlink` that follow
TIMES, or else at both routes.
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
PATIENCE = 30  # seconds, and far less than the group's timeout


def job(trial, routes, victim, delay, failed):
    os.environ["MASTER_PORT"] = str(29600 + trial)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=600))
    rng, nvlink = np.random.default_rng(trial), routes[trial % len(routes)]
    config = nimble_moe.Config(min_bytes=0, rounds=4 + (nvlink == "window"), nvlink=nvlink)
    dispatcher, gains = (
        nimble_moe.Dispatcher(SIZE, config=config),
        make_gains(SIZE, 128, torch.float32),
    )
    ids = [rng.integers(SIZE, size=(200 if rank == 0 else 20, 2)) for rank in range(SIZE)]
    batches = make_batches(trial, ids, 128, torch.float32)
    want = oracle(batches, gains, RANK, SIZE)
    try:
        run_layer(dispatcher, batches[RANK], gains)  # or most kills would land in its imports
        if victim == RANK:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        while True:  # whatever is returned is whole
            got = [each.double() for each in run_layer(dispatcher, batches[RANK], gains)[0]]
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
    except nimble_moe.ExchangeFailed:
        os.write(failed, b"raised")
        time.sleep(600)


def main(times, routes):
    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # it imports much, so do that once
    warm_up()
    warm_host_kernels()
    store, rng = (
        dist.TCPStore(os.environ["MASTER_ADDR"], 29599, SIZE, RANK == 0),
        np.random.default_rng(0),
    )
    for trial in range(times):
        victim, delay, (listen, failed) = rng.integers(SIZE), rng.uniform(0.05, 0.4), os.pipe()
        if not (child := os.fork()):
            try:
                signal.alarm(PATIENCE)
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
