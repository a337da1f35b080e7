"""Change a link while a job runs. Ranks ask; their parent, which may touch the links, does it."""

import json
import os
import select
import socket
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from pyroute2 import IPRoute, NetlinkError

from nimble_moe.bench.testbed import shaping
from nimble_moe.bench.testbed.namespaces import inside
from nimble_moe.bench.testbed.wiring import Cable
from nimble_moe.errors import NimbleError, unknown

CONTROL = "NIMBLE_TESTBED_CONTROL"  # a rank's socket to its parent
_EXPERIMENTAL = 0x88B5  # the EtherType of background traffic
_TICK_SECONDS = 0.004


class Fault(NamedTuple):
    """A link's state, in both directions. Each is a share: `Fault(link)` is a healthy link."""

    link: str  # as in a topology file: "node0.nic1", "node0.gpu0-gpu1", "leaf1", "group0-group1"
    rate: float = 1.0  # of the topology's rate
    background: float = 0.0  # of that rate, taken by another job
    loss: float = 0.0  # of the packets

    def check(self, links: list[str]) -> None:
        if self.link not in links:
            raise unknown("link", self.link, links)
        if not (0.001 <= self.rate <= 1 and 0 <= self.background < 1 and 0 <= self.loss < 1):
            raise NimbleError(
                f"{self} is out of range. Give a rate from 0.001 to 1, and a background and a loss "
                "from 0 to below 1."
            )


def inject(fault: Fault) -> None:
    """On any one rank of the testbed. The link has changed when this returns."""
    if CONTROL not in os.environ:
        raise NimbleError(
            "Links can be changed on the shaped testbed only. Use nimble-moe testbed."
        )
    with socket.socket(fileno=os.dup(int(os.environ[CONTROL]))) as parent:
        parent.send(json.dumps(fault).encode())
        if problem := json.loads(parent.recv(1 << 16)):
            raise NimbleError(problem)


class _Rival:
    """Another job's traffic: frames that leave each end of a cable and stop at the other."""

    def __init__(self, cable: Cable) -> None:
        self.rate, self._sockets, self._sent_until = 0.0, [], time.monotonic()
        for end in cable.ends:
            with inside(end.network):
                raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
            raw.bind((end.name, _EXPERIMENTAL))  # so that arrivals do not count as dropped
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, shaping.RIVAL)
            raw.setblocking(False)
            self._sockets.append(raw)
        a, b = (raw.getsockname()[4] for raw in self._sockets)
        body = _EXPERIMENTAL.to_bytes(2).ljust(shaping.MTU, b"\0")
        self._frames = b + a + body, a + b + body

    def catch_up(self) -> None:
        now = time.monotonic()
        self._sent_until = max(self._sent_until, now - 0.05)
        while self.rate and self._sent_until < now:
            self._sent_until += shaping.MTU / self.rate
            for raw, frame in zip(self._sockets, self._frames, strict=True):
                with suppress(OSError):  # its queue is full
                    raw.send(frame)


class FaultInjector:
    """Serves the ranks' requests, and faults that are due so many seconds after the start."""

    def __init__(self, cables: dict[str, Cable], timetable: list[tuple[float, Fault]]) -> None:
        self._cables, self._timetable = cables, sorted(timetable)
        self._rivals: dict[str, _Rival] = {}
        self._lines: list[socket.socket] = []

    def new_line(self) -> socket.socket:
        """A rank's end of a socket to us."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lines.append(ours)
        return theirs

    def start(self) -> None:
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        began = time.monotonic()
        while True:
            busy = any(rival.rate for rival in self._rivals.values())
            for line in select.select(self._lines, [], [], _TICK_SECONDS if busy else 0.1)[0]:
                if request := line.recv(1 << 16):
                    line.send(json.dumps(self._apply(Fault(*json.loads(request)))).encode())
                else:
                    self._lines.remove(line)
            while self._timetable and self._timetable[0][0] <= time.monotonic() - began:
                if problem := self._apply(self._timetable.pop(0)[1]):
                    print(f"nimble-moe: {problem}", flush=True)
            for rival in self._rivals.values():
                rival.catch_up()

    def _apply(self, fault: Fault) -> str:
        """What went wrong, if anything."""
        try:
            fault.check(list(self._cables))
            cable = self._cables[fault.link]
            for end in cable.ends:
                with inside(end.network), IPRoute() as netlink:
                    shaping.set_rate(netlink, end.index, fault.rate * cable.rate)
                    shaping.set_loss(netlink, end.index, fault.loss)
            if fault.background and fault.link not in self._rivals:
                self._rivals[fault.link] = _Rival(cable)
            if fault.link in self._rivals:
                self._rivals[fault.link].rate = fault.background * fault.rate * cable.rate
        except NimbleError as error:
            return str(error)
        except (OSError, NetlinkError) as error:
            return f"The kernel refused {fault} ({error}). It needs sch_ingress and act_mirred."
        return ""
