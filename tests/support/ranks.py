"""Run a function on real processes, joined in a group over loopback, with a deadline."""

import datetime
import faulthandler
import json
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks fork from a server that has paid for the imports and the planner's compilation once.
_forked = multiprocessing.get_context("forkserver")
_forked.set_forkserver_preload(["tests.support.preload"])


def run_ranks(size, function, *args, env=None, fresh=False, timeout=150, backend="gloo"):
    """Each rank's result. `fresh` starts new interpreters, for variables read at import."""
    context = multiprocessing.get_context("spawn") if fresh else _forked
    with tempfile.TemporaryDirectory() as folder:
        job = (size, folder, backend, env, function, args, timeout)
        saved = dict(os.environ)
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
        os.environ.update((env or {}) if fresh else {})
        ranks = [context.Process(target=_main, args=(rank, *job)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            _join(ranks, time.monotonic() + timeout)
        finally:
            os.environ.clear()
            os.environ.update(saved)
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
            for path in sorted(Path(folder).glob("*.printed")):
                print(path.read_text(), end="")
        errors = sorted(Path(folder).glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        assert not errors, f"rank {errors[0].stem} failed:\n{errors[0].read_text()}"
        codes = [process.exitcode for process in ranks]
        assert codes == [0] * size, f"a rank crashed or hung; exit codes: {codes}"
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(size)]


def _join(ranks, deadline):
    while running := [process.sentinel for process in ranks if process.is_alive()]:
        if any(process.exitcode for process in ranks) or time.monotonic() > deadline:
            return
        wait(running, timeout=1)


def _main(rank, size, folder, backend, env, function, args, timeout):
    # The server's streams are those of whichever test started it. The caller prints these.
    printed = os.open(Path(folder, f"{rank}.printed"), os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(printed, stream)
    faulthandler.dump_traceback_later(0.9 * timeout, file=printed)
    os.environ.update(env or {})
    if backend == "nccl":
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        if size > torch.cuda.device_count():  # NCCL lets ranks of different hosts share a GPU
            os.environ["NCCL_HOSTID"] = f"rank{rank}"
        torch.cuda.set_device(rank % torch.cuda.device_count())
    tempfile.tempdir = folder
    torch.set_num_threads(1)
    try:
        limit = datetime.timedelta(seconds=100)
        store = f"file://{folder}/store"
        dist.init_process_group(backend, store, limit, world_size=size, rank=rank)
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        # Ours to free. In torch 2.6, gloo's thread would need the GIL that the destructor holds.
        barrier = dist.barrier(async_op=True)
        barrier.wait()
        dist.destroy_process_group()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)


def topology_file(
    nodes, gpus, kind="mesh", nics=None, nvlink=24, nic=9, links=None, folder=None, **more
):
    """The path of a topology with rates in kB/s: so slow that tiny tensors are worth relaying."""
    document = {
        "nodes": nodes,
        "gpus_per_node": gpus,
        "nvlink": more.pop("wiring", {"kind": kind, "bandwidth": f"{nvlink} kB/s"}),
        "nics": {"per_node": nics or gpus, "bandwidth": f"{nic} kB/s"},
        "links": links or {},
        **more,
    }
    with tempfile.NamedTemporaryFile("w", suffix=".json", dir=folder, delete=False) as file:
        json.dump(document, file)
    return file.name


def random_topology(rng, size, gpus=None):
    gpus = gpus or int(rng.choice([count for count in range(1, size + 1) if size % count == 0]))
    nics = int(rng.integers(1, gpus + 3))
    slow = {f"node0.nic{rng.integers(nics)}": "2 kB/s"} if rng.random() < 0.3 else {}
    kind = str(rng.choice(["mesh", "switch"]))
    return topology_file(size // gpus, gpus, kind, nics, int(rng.integers(5, 90)), links=slow)


def bits(tensor):
    return tensor.detach().contiguous().flatten().clone().view(torch.uint8)


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.numel() == 0 or torch.equal(bits(got), bits(want))
