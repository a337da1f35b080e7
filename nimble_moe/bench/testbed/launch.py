"""Runs a command as one rank for each GPU of a topology, and leaves nothing behind.

    launcher            the caller of `run`, which stays in the machine's namespaces
      isolated child    creates the new namespaces
        init            process 1 of the PID namespace: builds the links, and applies faults
          ranks         each in a network namespace of its own

Each of these processes dies with its parent. So however the launcher ends, init ends too. The
kernel then kills every rank and all that they started, and the links go with them.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from shutil import which

from pyroute2 import NetlinkError

from nimble_moe.bench.testbed import namespaces
from nimble_moe.bench.testbed.faults import CONTROL_VARIABLE, FaultInjector, ScheduledFaults
from nimble_moe.bench.testbed.processes import (
    Rendezvous,
    job_environment,
    shell_exit_code,
    start_rank,
    wait_for_ranks,
)
from nimble_moe.bench.testbed.wiring import NIC_INTERFACE, build_links, rank_address
from nimble_moe.errors import NimbleError
from nimble_moe.planning.fabric import Fabric
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes

_MAX_RANKS = 128
# The rates that can be shaped, in bytes a second.
_MIN_RATE = 1e3
_MAX_RATE = 1e9
_SUGGESTED_RATE = 24e6  # for the fastest link: that of the preset "testbed"


class TestbedUnavailable(NimbleError):
    """This machine does not allow the namespaces or the traffic shaping that the testbed needs."""

    __test__ = False  # pytest would collect it by its name


def run(topology: Topology, command: Sequence[str], faults: ScheduledFaults = ()) -> int:
    """Run a command once for each GPU of a topology, on links that have the topology's rates.

    Each rank gets torchrun's variables, GLOO_SOCKET_IFNAME and NIMBLE_TOPOLOGY. If one rank fails,
    the others are stopped.

    Args:
        topology: At most 128 GPUs in equal nodes, with links of 1 kB/s to 1 GB/s.
        command: The program and its arguments.
        faults: Pairs of a time, in seconds after the start, and the Fault to apply then.

    Returns:
        The exit code of the first rank that failed, or 0.

    Raises:
        TestbedUnavailable: This machine does not allow the testbed.
        NimbleError: The testbed cannot build the topology, the program does not exist, or a fault
            is invalid.
    """
    _check_job(topology, command)
    _check_links(topology)
    for _, fault in faults:
        fault.check(sorted({link.cable for link in Fabric(topology).links}))
    sys.stdout.flush()  # or the forked processes would inherit what is still buffered
    sys.stderr.flush()
    with _topology_file(topology) as topology_fd:
        read_fd, error_fd = os.pipe()
        child = _fork(_ShapedJob(topology, command, faults, topology_fd, error_fd).run_isolated)
        os.close(error_fd)
        try:
            with os.fdopen(read_fd) as pipe:
                problem = pipe.read()
            code = _wait_for_child(child)
        except BaseException:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
    if problem:
        raise TestbedUnavailable(
            f"This machine does not allow the testbed ({problem}). It needs Linux with "
            "unprivileged user namespaces and the veth, bridge, htb and u32 modules; in Docker, "
            "run the container with --privileged."
        )
    return code


def run_on_loopback(topology: Topology, command: Sequence[str], links: str = "loopback") -> int:
    """Run the same ranks as `run` does, but over plain loopback, with no namespaces or shaping.

    Args:
        topology: At most 128 GPUs. The ranks read it from NIMBLE_TOPOLOGY.
        command: The program and its arguments.
        links: The value of NIMBLE_TESTBED on the ranks. A benchmark reports the cost model's times
            for "loopback", and measured times for "unshaped".

    Returns:
        The exit code of the first rank that failed, or 0.

    Raises:
        NimbleError: The topology is too large, or the program does not exist.
    """
    _check_job(topology, command)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        free_port = listener.getsockname()[1]
    with _topology_file(topology) as topology_fd:
        path = f"/proc/{os.getpid()}/fd/{topology_fd}"
        rendezvous = Rendezvous("127.0.0.1", free_port, "lo")
        environment = job_environment(topology, path, links, rendezvous)
        ranks = [start_rank(topology, command, rank, environment) for rank in range(topology.ranks)]
        return wait_for_ranks(ranks)


@dataclass(frozen=True)
class _ShapedJob:
    """The part of `run` that happens in forked processes.

    Attributes:
        topology: As given to `run`.
        command: As given to `run`.
        faults: As given to `run`.
        topology_fd: An open file with the topology's JSON.
        error_fd: A pipe to the launcher. It is closed once the links are up, or else it carries the
            reason why they are not.
    """

    topology: Topology
    command: Sequence[str]
    faults: ScheduledFaults
    topology_fd: int
    error_fd: int

    def run_isolated(self) -> int:
        """Enter new namespaces, fork their process 1, and return its exit code."""
        try:
            namespaces.isolate()
        except OSError as error:
            return self._fail(error)
        init = _fork(self._run_init)
        os.close(self.error_fd)
        return _wait_for_child(init)

    def _run_init(self) -> int:
        """Build the links, start the ranks on them, and return the job's exit code."""
        try:
            namespaces.mount_proc()
            rank_namespaces, cables = build_links(self.topology)
        except (OSError, NetlinkError) as error:
            return self._fail(error)
        os.close(self.error_fd)
        # This process has capabilities that an ordinary user's ranks lack, so they may not read its
        # files through /proc. A process without those capabilities holds the topology open instead.
        holder = subprocess.Popen(["sleep", "infinity"], stdin=self.topology_fd)
        rendezvous = Rendezvous(rank_address(0), 29500, NIC_INTERFACE)
        shared = job_environment(self.topology, f"/proc/{holder.pid}/fd/0", "shaped", rendezvous)
        injector = FaultInjector(cables, self.faults)
        ranks = []
        for rank, namespace in enumerate(rank_namespaces):
            with namespaces.in_network(namespace), injector.connect_rank() as control:
                environment = shared | {CONTROL_VARIABLE: str(control.fileno())}
                ranks.append(
                    start_rank(self.topology, self.command, rank, environment, [control.fileno()])
                )
        injector.start()
        return wait_for_ranks(ranks)

    def _fail(self, error: Exception) -> int:
        """Pass an error to the launcher, and return the exit code."""
        os.write(self.error_fd, str(error).encode())
        return 1


def _check_job(topology: Topology, command: Sequence[str]) -> None:
    if topology.ranks > _MAX_RANKS:
        raise NimbleError(
            f"The testbed runs at most {_MAX_RANKS} ranks, not {topology.ranks}. Use fewer nodes."
        )
    if not command or not which(command[0]):
        problem = f"There is no program {command[0]!r}" if command else "There is no command"
        raise NimbleError(f"{problem}. Put one after the options, as in: -- python train.py")


def _check_links(topology: Topology) -> None:
    if (
        topology.usual_node.pcie_rate
        or topology.domains
        or topology.odd_nodes
        or topology.placement
    ):
        raise NimbleError(
            "The testbed builds only equal nodes with an NVLink mesh or switch. It cannot build "
            "PCIe links, or NVLink between nodes. Try this topology with `nimble-moe simulate`."
        )
    rates = Fabric(topology).rates
    out_of_range = rates[(rates < _MIN_RATE) | (rates > _MAX_RATE)]
    if len(out_of_range):
        raise NimbleError(
            f"The testbed shapes links of 1 kB/s to 1 GB/s, not {format_bytes(out_of_range[0])}/s. "
            f"Scale all links alike with --scale {_SUGGESTED_RATE / rates.max():.1g}."
        )


@contextmanager
def _topology_file(topology: Topology) -> Iterator[int]:
    """Write the topology to a file with no name, which leaves no trace. Ranks open it in /proc."""
    with tempfile.TemporaryFile("w") as file:
        json.dump(topology.to_dict(), file)
        file.flush()
        yield file.fileno()


def _fork(main: Callable[[], int]) -> int:
    """Run `main` in a child that exits with its result, and return the child's process id."""
    if child := os.fork():
        return child
    code = 1
    try:
        namespaces.die_with_parent()
        code = main()
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(code)


def _wait_for_child(pid: int) -> int:
    _, status = os.waitpid(pid, 0)
    return shell_exit_code(os.waitstatus_to_exitcode(status))
