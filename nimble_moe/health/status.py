"""The current health of a group, as metrics read it, and the log line for each change."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from nimble_moe.topology.rates import format_bytes

log = logging.getLogger("nimble_moe")


class SlowLink(NamedTuple):
    """A cable and the rate that it delivers. `str()` gives a sentence for users.

    Attributes:
        host: The machine that the cable is attached to, or "the network".
        device: The device on that machine, such as "mlx5_2", or "a switch".
        link: The cable's name in the group's topology, such as "node1.nic2".
        expected: Its nominal rate, in bytes a second.
        measured: The rate that it delivers, in bytes a second.
        cause: What counters and probes show about the cause. Empty if they show nothing.
    """

    host: str
    device: str
    link: str
    expected: float
    measured: float
    cause: str

    @property
    def name(self) -> str:
        """The cable with its device and host, such as "node1.nic2 (mlx5_2 on gpu-17)"."""
        return f"{self.link} ({self.device} on {self.host})"

    @property
    def share(self) -> float:
        """The fraction of its nominal rate that the cable delivers."""
        return self.measured / self.expected

    def __str__(self) -> str:
        measured, expected = format_bytes(self.measured), format_bytes(self.expected)
        cause = f": {self.cause}" if self.cause else ""
        return f"{self.name} delivers {measured}/s of an expected {expected}/s{cause}."


class LateRank(NamedTuple):
    """A rank that keeps its group waiting in nearly every count gather.

    Attributes:
        rank: The global rank.
        host: The name of its machine.
        seconds: Its median delay.
    """

    rank: int
    host: str
    seconds: float


@dataclass(eq=False)
class GroupHealth:
    """What is wrong in one group now. Every rank of the group holds the same facts.

    Attributes:
        is_logging_rank: Whether this is the one rank of the group that logs changes.
        links: The slow cables, by name.
        planned_around: The cables that traffic has moved off. A cable is among them some calls
            before it is confirmed as slow and enters `links`.
        late: The rank that is always late, if there is one.
        direct_reason: Why direct routes are forced. Empty while routes are planned.
        fell_back: Whether a trial found one hop to be quicker than the cost model's route.
    """

    is_logging_rank: bool
    links: dict[str, SlowLink] = field(default_factory=dict)
    planned_around: frozenset[str] = frozenset()
    late: LateRank | None = None
    direct_reason: str = ""
    fell_back: bool = False

    def set_links(self, links: dict[str, SlowLink]) -> None:
        """Replace the slow cables, and log each one that has degraded or recovered."""
        for name in sorted(links.keys() - self.links.keys()):
            self._log(f"link degraded: {links[name]} Routes avoid it where they can.")
        for name in sorted(self.links.keys() - links.keys()):
            link = self.links[name]
            self._log(
                f"link recovered: {link.name} is back from {format_bytes(link.measured)}/s to "
                f"about the expected {format_bytes(link.expected)}/s."
            )
        self.links = links

    def set_late(self, late: LateRank | None) -> None:
        """Replace the late rank, and log the change. None means that no rank is late."""
        if self.late is not None and (late is None or late.rank != self.late.rank):
            self._log(f"rank {self.late.rank} on {self.late.host} is no longer late.")
        if late is not None and late != self.late:
            self._log(
                f"rank {late.rank} on {late.host} is always late, by about "
                f"{late.seconds * 1e3:.3g} ms an exchange. Its links are not the cause: look at "
                "its GPU, its CPU and its data."
            )
        self.late = late

    def set_direct(self, reason: str) -> None:
        """Record why direct routes are forced, and log a change. "" means that they are not."""
        if reason != self.direct_reason:
            self._log(f"routes are direct: {reason}." if reason else "routes are planned again.")
        self.direct_reason = reason

    def _log(self, line: str) -> None:
        if self.is_logging_rank:
            log.warning("nimble-moe: %s", line)
