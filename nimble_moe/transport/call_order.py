"""A running checksum of the exchanges that follow no count gather, such as combines.

Ranks that issue those in different orders would take each other's rows for their own. The checksum
travels as each row's tag, which turns such rows into NaN, and in the next count gather, which then
raises on every rank.
"""

import zlib
from collections import deque


class CallOrder:
    """One for each process group. All of it is the same on every rank of a correct program."""

    def __init__(self) -> None:
        self.gathers = self.dispatches = self.checksum = 0
        self._latest: deque[str] = deque(maxlen=2)

    def add(self, exchange: str) -> int:
        """Note an exchange that is about to be issued. Returns its tag, which is under 2**31."""
        self._latest.append(exchange)
        self.checksum = zlib.crc32(exchange.encode(), self.checksum) >> 1
        return self.checksum

    def restart(self) -> None:
        """After a count gather, which has compared the checksums."""
        self.gathers += 1
        self.checksum = self.gathers % (1 << 31)
        self._latest.clear()

    def __str__(self) -> str:
        latest = " and then ".join(self._latest)
        return f"they end with {latest} (checksum {self.checksum:x})" if latest else "none"
