"""A running checksum of the exchanges that follow no count gather, such as combines.

If ranks issued such exchanges in different orders, each would mistake the rows of one exchange for
those of another. The checksum detects this in two ways. It travels as each row's tag, and the
kernels turn a row with the wrong tag into NaN. It also travels in the next count gather, which then
raises an error on every rank.
"""

import zlib
from collections import deque


class CallOrder:
    """The checksum of one process group. In a correct program it is the same on every rank.

    Attributes:
        gathers: The number of count gathers so far.
        dispatches: The number of dispatches so far. The dispatcher increments it.
        checksum: Covers the exchanges since the last count gather, in order. It is under 2**31.
    """

    def __init__(self) -> None:
        self.gathers = 0
        self.dispatches = 0
        self.checksum = 0
        self._latest: deque[str] = deque(maxlen=2)  # for the error message

    def add(self, exchange: str) -> int:
        """Add an exchange that is about to be issued.

        Args:
            exchange: A description of it, which is the same on every rank.

        Returns:
            The new checksum, which is the tag for the exchange's rows.
        """
        self._latest.append(exchange)
        self.checksum = zlib.crc32(exchange.encode(), self.checksum) >> 1
        return self.checksum

    def restart(self) -> None:
        """Begin a new checksum. Call it after a count gather has compared the old one."""
        self.gathers += 1
        self.checksum = self.gathers % (1 << 31)
        self._latest.clear()

    def __str__(self) -> str:
        """Describe the exchanges since the last count gather, for the error on a mismatch."""
        latest = " and then ".join(self._latest)
        return f"they end with {latest} (checksum {self.checksum:x})" if latest else "none"
