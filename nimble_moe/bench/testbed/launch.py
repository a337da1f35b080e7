"""Start a command as N ranks, watch them, and leave nothing behind.

The ranks' parent is process 1 of a PID namespace, and dies with the launcher. So however the
launcher ends, the kernel kills every rank and all that they started, and the links go with them.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from shutil import which

from pyroute2 import NetlinkError

from nimble_moe.bench.testbed import namespaces
from nimble_moe.bench.testbed.faults import CONTROL, Fault, FaultInjector
from nimble_moe.bench.testbed.wiring import NIC, address, wire
from nimble_moe.errors import NimbleError
from nimble_moe.planning.fabric import Fabric
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes

_MOST_RANKS = 128
_SLOWEST, _FASTEST = 1e3, 1e9  # bytes a second
_GRACE_SECONDS = 3
_DEFAULTS = {
    "OMP_NUM_THREADS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # or torch warns of each address that it has no host name
    # Keep freed memory, as CUDA's caching allocator does. Page faults would be timed otherwise.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}


class TestbedUnavailable(NimbleError):
    """This machine does not allow the namespaces or the shaping."""

    __test__ = False  # despite its name


Timetable = Sequence[tuple[float, Fault]]


def run(topology: Topology, command: Sequence[str], faults: Timetable = ()) -> int:
    """Run `command` once for each GPU of the topology. Returns the first failure's code, or 0.

    Each of `faults` strikes so many seconds after the start.
    """
    _check(topology, command)
    _check_rates(topology)
    for _, fault in faults:
        fault.check(sorted({link.cable for link in Fabric(topology).links}))
    sys.stdout.flush()
    sys.stderr.flush()
    with _topology_file(topology) as file:
        listen, report = os.pipe()  # closes once the links are up, or says why they are not
        outer = _fork(lambda: _isolated(topology, command, faults, file, report))
        os.close(report)
        try:
            with os.fdopen(listen) as pipe:
                problem = pipe.read()
            code = _exit_code(os.waitpid(outer, 0)[1])
        except BaseException:
            os.kill(outer, signal.SIGKILL)
            os.waitpid(outer, 0)
            raise
    if problem:
        raise TestbedUnavailable(
            f"This machine does not allow the testbed ({problem}). It needs Linux with "
            "unprivileged user namespaces and the veth, bridge, htb and u32 modules; in Docker, "
            "run the container with --privileged."
        )
    return code


def run_on_loopback(topology: Topology, command: Sequence[str], links: str = "loopback") -> int:
    """The same ranks on plain loopback. They find `links` in NIMBLE_TESTBED."""
    _check(topology, command)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with _topology_file(topology) as file:
        path = f"/proc/{os.getpid()}/fd/{file}"
        shared = _variables(topology, path, links, "127.0.0.1", port, "lo")
        ranks = range(topology.ranks)
        return _watch([_start(topology, command, rank, shared) for rank in ranks])


def _check(topology: Topology, command: Sequence[str]) -> None:
    if topology.ranks > _MOST_RANKS:
        raise NimbleError(
            f"The testbed runs at most {_MOST_RANKS} ranks, not {topology.ranks}. Use fewer nodes."
        )
    if not command or not which(command[0]):
        problem = f"There is no program {command[0]!r}" if command else "There is no command"
        raise NimbleError(f"{problem}. Put one after the options, as in: -- python train.py")


def _check_rates(topology: Topology) -> None:
    if (
        topology.usual_node.pcie_rate
        or topology.domains
        or topology.odd_nodes
        or topology.placement
    ):
        raise NimbleError(
            "The testbed builds equal nodes with an NVLink mesh or switch, and no PCIe or NVLink "
            "between nodes. Try this topology with nimble-moe simulate."
        )
    rates = Fabric(topology).rates
    for rate in rates[(rates < _SLOWEST) | (rates > _FASTEST)][:1]:
        raise NimbleError(
            f"The testbed shapes links of 1 kB/s to 1 GB/s, not {format_bytes(rate)}/s. "
            f"Keep the proportions with --scale {24e6 / rates.max():.1g}."
        )


@contextmanager
def _topology_file(topology: Topology) -> Iterator[int]:
    """A file with no name, so that nothing is left of it. Ranks read it through /proc."""
    with tempfile.TemporaryFile("w") as file:
        json.dump(topology.to_dict(), file)
        file.flush()
        yield file.fileno()


def _fork(main: Callable[[], int]) -> int:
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


def _isolated(
    topology: Topology, command: Sequence[str], faults: Timetable, file: int, report: int
) -> int:
    def give_up(error: Exception) -> int:
        os.write(report, str(error).encode())
        return 1

    def init() -> int:
        try:
            namespaces.mount_proc()
            networks, cables = wire(topology)
        except (OSError, NetlinkError) as error:
            return give_up(error)
        os.close(report)
        # We hold capabilities that the ranks of an ordinary user lack, so our files are shut to
        # them. A process like them holds the topology open instead.
        holder = subprocess.Popen(["sleep", "infinity"], stdin=file)
        path = f"/proc/{holder.pid}/fd/0"
        shared, ranks = _variables(topology, path, "shaped", address(0), 29500, NIC), []
        injector = FaultInjector(cables, list(faults))
        for rank, network in enumerate(networks):
            with namespaces.inside(network), injector.new_line() as line:
                variables = shared | {CONTROL: str(line.fileno())}
                ranks.append(_start(topology, command, rank, variables, line.fileno()))
        injector.start()
        return _watch(ranks)

    try:
        namespaces.isolate()
    except OSError as error:
        return give_up(error)
    child = _fork(init)
    os.close(report)
    return _exit_code(os.waitpid(child, 0)[1])


def _variables(
    topology: Topology, path: str, links: str, host: str, port: int, interface: str
) -> dict[str, str]:
    return {
        **_DEFAULTS,
        **os.environ,
        "WORLD_SIZE": str(topology.ranks),
        "LOCAL_WORLD_SIZE": str(topology.gpus_per_node),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": interface,
        "NIMBLE_TOPOLOGY": path,
        "NIMBLE_TESTBED": links,
    }


def _start(
    topology: Topology, command: Sequence[str], rank: int, shared: dict[str, str], *kept_open: int
) -> subprocess.Popen:
    own = {"RANK": rank, "LOCAL_RANK": topology.gpu_of(rank), "GROUP_RANK": topology.node_of(rank)}
    return subprocess.Popen(
        command,
        env=shared | {name: str(value) for name, value in own.items()},
        stdin=subprocess.DEVNULL,
        pass_fds=kept_open,
        preexec_fn=namespaces.die_with_parent,
    )


def _watch(ranks: list[subprocess.Popen]) -> int:
    """Wait for all ranks. When one fails, give the others a moment to say why, then end them."""
    try:
        while not any(codes := [rank.poll() for rank in ranks]):
            if None not in codes:
                return 0
            time.sleep(0.1)
        failed, code = next((rank, code) for rank, code in enumerate(codes) if code)
        _wait(ranks)
        if any(rank.returncode is None for rank in ranks):
            print(f"Rank {failed} failed, so the others are being stopped.", file=sys.stderr)
        return code if code > 0 else 128 - code
    finally:
        for rank in ranks:
            rank.terminate()
        _wait(ranks)
        for rank in ranks:
            rank.kill()


def _wait(ranks: list[subprocess.Popen]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for rank in ranks:
        with suppress(subprocess.TimeoutExpired):
            rank.wait(max(deadline - time.monotonic(), 0))


def _exit_code(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code
