"""Starts the ranks' processes with torchrun's variables, and stops them all if one fails."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from nimble_moe.bench.testbed import namespaces
from nimble_moe.topology import Topology

_GRACE_SECONDS = 3  # that ranks get to end by themselves, and then again after SIGTERM
# Variables that the user's own environment overrides.
_DEFAULT_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # or torch warns of each address that it has no host name
    # Keep freed memory, as CUDA's caching allocator does. Page faults would be timed otherwise.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}


class Rendezvous(NamedTuple):
    """Where the ranks find each other."""

    address: str  # of rank 0
    port: int
    interface: str  # that gloo binds to


def job_environment(
    topology: Topology, topology_path: str, links: str, rendezvous: Rendezvous
) -> dict[str, str]:
    """Return the variables that all ranks share. `links` is the value of NIMBLE_TESTBED."""
    return {
        **_DEFAULT_VARIABLES,
        **os.environ,
        "WORLD_SIZE": str(topology.ranks),
        "LOCAL_WORLD_SIZE": str(topology.gpus_per_node),
        "MASTER_ADDR": rendezvous.address,
        "MASTER_PORT": str(rendezvous.port),
        "GLOO_SOCKET_IFNAME": rendezvous.interface,
        "NIMBLE_TOPOLOGY": topology_path,
        "NIMBLE_TESTBED": links,
    }


def start_rank(
    topology: Topology,
    command: Sequence[str],
    rank: int,
    environment: dict[str, str],
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen:
    """Start one rank, in the caller's network namespace. It is killed if the caller ends."""
    rank_variables = {
        "RANK": str(rank),
        "LOCAL_RANK": str(topology.gpu_of(rank)),
        "GROUP_RANK": str(topology.node_of(rank)),
    }
    return subprocess.Popen(
        command,
        env=environment | rank_variables,
        stdin=subprocess.DEVNULL,
        pass_fds=pass_fds,
        preexec_fn=namespaces.die_with_parent,
    )


def wait_for_ranks(ranks: list[subprocess.Popen]) -> int:
    """Wait until all ranks have ended, and return the exit code of the first to fail, or 0.

    After a failure, the other ranks get a moment to print their own errors, and are then stopped.
    """
    try:
        while not any(codes := [rank.poll() for rank in ranks]):
            if None not in codes:
                return 0
            time.sleep(0.1)
        failed_rank, code = next((rank, code) for rank, code in enumerate(codes) if code)
        _wait_briefly(ranks)
        if any(rank.returncode is None for rank in ranks):
            print(f"Rank {failed_rank} failed, so the others are being stopped.", file=sys.stderr)
        return shell_exit_code(code)
    finally:
        for rank in ranks:
            rank.terminate()
        _wait_briefly(ranks)
        for rank in ranks:
            rank.kill()


def shell_exit_code(code: int) -> int:
    """Turn Python's exit code for signal N, which is -N, into a shell's 128 + N."""
    return code if code >= 0 else 128 - code


def _wait_briefly(ranks: list[subprocess.Popen]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for rank in ranks:
        with suppress(subprocess.TimeoutExpired):
            rank.wait(max(deadline - time.monotonic(), 0))
