"""Slows a cable, loads it or makes it lose packets, while a job runs.

A rank has no permission to configure the links. So it sends its request over a socket to its
parent process, where a FaultInjector applies it.
"""

import json
import os
import select
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pyroute2 import IPRoute, NetlinkError

from nimble_moe.bench.testbed import shaping
from nimble_moe.bench.testbed.namespaces import in_network
from nimble_moe.bench.testbed.wiring import Cable
from nimble_moe.errors import NimbleError, unknown_name_error

CONTROL_VARIABLE = "NIMBLE_TESTBED_CONTROL"  # holds the file descriptor of a rank's socket
_MAX_MESSAGE_BYTES = 1 << 16
_BACKGROUND_ETHERTYPE = 0x88B5  # reserved for local experiments
_MAX_BACKLOG_SECONDS = 0.05  # background traffic that is later than this is not made up for
# How often the injector wakes up, with and without background traffic to send.
_BUSY_POLL_SECONDS = 0.004
_IDLE_POLL_SECONDS = 0.1


class Fault(NamedTuple):
    """A cable's state, in both directions. It replaces the last one: `Fault(link)` is a repair.

    Attributes:
        link: The cable's name, as in a topology file: "node0.nic1", "node0.gpu0-gpu1", "leaf1" or
            "group0-group1".
        rate: The fraction of the topology's rate that the cable keeps, from 0.001 to 1.
        background: The fraction of that remaining rate that another job's traffic takes, below 1.
        loss: The fraction of data packets that are lost, below 1.
    """

    link: str
    rate: float = 1.0
    background: float = 0.0
    loss: float = 0.0

    def check(self, links: list[str]) -> None:
        """Check that the fault can be applied.

        Args:
            links: The names of the topology's cables.

        Raises:
            NimbleError: The cable is not among `links`, or a fraction is out of range.
        """
        if self.link not in links:
            raise unknown_name_error("link", self.link, links)
        if not (0.001 <= self.rate <= 1 and 0 <= self.background < 1 and 0 <= self.loss < 1):
            raise NimbleError(
                f"{self} is out of range. Give a rate from 0.001 to 1, and a background and a loss "
                "from 0 to below 1."
            )


ScheduledFaults = Sequence[tuple[float, Fault]]  # each with its time, in seconds after the start


def inject(fault: Fault) -> None:
    """Change a cable of the testbed. Any one rank may call it, and it returns after the change.

    Args:
        fault: The cable and its new state.

    Raises:
        NimbleError: This process is not a rank of the shaped testbed, the fault is invalid, or the
            kernel refused it.
    """
    if CONTROL_VARIABLE not in os.environ:
        raise NimbleError(
            "Links can be changed on the shaped testbed only. Start this program with "
            "`nimble-moe testbed`."
        )
    with socket.socket(fileno=os.dup(int(os.environ[CONTROL_VARIABLE]))) as parent:
        parent.send(json.dumps(fault).encode())
        if problem := json.loads(parent.recv(_MAX_MESSAGE_BYTES)):
            raise NimbleError(problem)


class FaultInjector:
    """A thread in the ranks' parent that applies requested and scheduled faults to the cables."""

    def __init__(self, cables: dict[str, Cable], scheduled: ScheduledFaults) -> None:
        self._cables = cables
        self._scheduled = sorted(scheduled)
        self._background: dict[str, _BackgroundTraffic] = {}  # by cable
        self._sockets: list[socket.socket] = []  # one to each rank

    def connect_rank(self) -> socket.socket:
        """Open a control socket, and return the end that a rank inherits."""
        parent_end, rank_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._sockets.append(parent_end)
        return rank_end

    def start(self) -> None:
        """Start the thread. The times of the scheduled faults count from now."""
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        start = time.monotonic()
        while True:
            is_busy = any(traffic.rate for traffic in self._background.values())
            self._answer_requests(_BUSY_POLL_SECONDS if is_busy else _IDLE_POLL_SECONDS)
            while self._scheduled and self._scheduled[0][0] <= time.monotonic() - start:
                _, fault = self._scheduled.pop(0)
                if problem := self._apply(fault):
                    print(f"nimble-moe: {problem}", flush=True)
            for traffic in self._background.values():
                traffic.send_due_frames()

    def _answer_requests(self, timeout: float) -> None:
        readable, _, _ = select.select(self._sockets, [], [], timeout)
        for connection in readable:
            if request := connection.recv(_MAX_MESSAGE_BYTES):
                problem = self._apply(Fault(*json.loads(request)))
                connection.send(json.dumps(problem).encode())
            else:  # the rank has ended
                self._sockets.remove(connection)

    def _apply(self, fault: Fault) -> str:
        """Apply a fault. Return an error message, or "" on success."""
        try:
            fault.check(list(self._cables))
            cable = self._cables[fault.link]
            for end in cable.ends:
                with in_network(end.namespace), IPRoute() as netlink:
                    shaping.set_rate(netlink, end.ifindex, fault.rate * cable.rate)
                    shaping.set_loss(netlink, end.ifindex, fault.loss)
            if fault.background and fault.link not in self._background:
                self._background[fault.link] = _BackgroundTraffic(cable)
            if fault.link in self._background:
                self._background[fault.link].rate = fault.background * fault.rate * cable.rate
        except NimbleError as error:
            return str(error)
        except (OSError, NetlinkError) as error:
            return (
                f"The kernel refused {fault} ({error}). Packet loss needs the kernel modules "
                "sch_ingress and act_mirred."
            )
        return ""


class _BackgroundTraffic:
    """Another job's traffic: Ethernet frames that leave each end of a cable and stop at the other.

    Attributes:
        rate: The bytes a second to send in each direction.
    """

    def __init__(self, cable: Cable) -> None:
        self.rate = 0.0
        self._sent_until = time.monotonic()
        self._sockets = []
        for end in cable.ends:
            with in_network(end.namespace):
                raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
            raw.bind((end.name, _BACKGROUND_ETHERTYPE))  # so that arrivals do not count as dropped
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, shaping.BACKGROUND_CLASS)
            raw.setblocking(False)
            self._sockets.append(raw)
        mac_a, mac_b = (raw.getsockname()[4] for raw in self._sockets)
        body = _BACKGROUND_ETHERTYPE.to_bytes(2).ljust(shaping.MTU, b"\0")
        self._frames = mac_b + mac_a + body, mac_a + mac_b + body

    def send_due_frames(self) -> None:
        """Send the frames that the rate asks for since the last call."""
        now = time.monotonic()
        self._sent_until = max(self._sent_until, now - _MAX_BACKLOG_SECONDS)
        while self.rate and self._sent_until < now:
            self._sent_until += shaping.MTU / self.rate
            for raw, frame in zip(self._sockets, self._frames, strict=True):
                with suppress(OSError):  # the queue is full
                    raw.send(frame)
