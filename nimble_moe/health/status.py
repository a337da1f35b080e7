"""What is wrong now, in this process's groups, and the line that is logged when that changes."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from nimble_moe.topology.rates import format_bytes

log = logging.getLogger("nimble_moe")


class SlowLink(NamedTuple):
    host: str
    device: str
    link: str  # as in the group's topology
    expected: float  # bytes a second
    measured: float
    cause: str

    @property
    def name(self) -> str:
        return f"{self.link} ({self.device} on {self.host})"

    @property
    def share(self) -> float:
        return self.measured / self.expected

    def __str__(self) -> str:
        measured, expected = format_bytes(self.measured), format_bytes(self.expected)
        cause = f": {self.cause}" if self.cause else ""
        return f"{self.name} delivers {measured}/s of an expected {expected}/s{cause}."


class LateRank(NamedTuple):
    rank: int  # in the job
    host: str
    seconds: float


@dataclass(eq=False)
class GroupHealth:
    """Of one group. All of its ranks know it, and one of them `is_logging_rank`."""

    is_logging_rank: bool
    links: dict[str, SlowLink] = field(default_factory=dict)
    late: LateRank | None = None
    direct_because: str = ""  # if planned routes are switched off
    fell_back: bool = False  # one hop was measured to be quicker than the cost model's route

    def set_links(self, links: dict[str, SlowLink]) -> None:
        for name in sorted(links.keys() - self.links.keys()):
            self._say(f"link degraded: {links[name]} Routes avoid it where they can.")
        for name in sorted(self.links.keys() - links.keys()):
            was = self.links[name]
            self._say(
                f"link recovered: {was.name} is back from {format_bytes(was.measured)}/s to "
                f"about the expected {format_bytes(was.expected)}/s."
            )
        self.links = links

    def set_late(self, late: LateRank | None) -> None:
        if self.late is not None and (late is None or late.rank != self.late.rank):
            self._say(f"rank {self.late.rank} on {self.late.host} is no longer late.")
        if late is not None and late != self.late:
            self._say(
                f"rank {late.rank} on {late.host} is always late, by about "
                f"{late.seconds * 1e3:.3g} ms an exchange. Its links are not the cause: look at "
                "its GPU, its CPU and its data."
            )
        self.late = late

    def set_direct(self, because: str) -> None:
        if because != self.direct_because:
            self._say(f"routes are direct: {because}." if because else "routes are planned again.")
        self.direct_because = because

    def _say(self, line: str) -> None:
        if self.is_logging_rank:
            log.warning("nimble-moe: %s", line)
