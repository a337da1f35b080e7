"""How large a workload may be, and reading a file no further than a limit."""

import os
from pathlib import Path

from nimble_moe.errors import NimbleError

MOST_BYTES = 1 << 28  # of a NumPy file or a recording's frame, packed or unpacked
MOST_NUMBERS = 1 << 27  # in a NumPy file, or in one step
MOST_EXPERTS = 1 << 20
MOST_TRAFFIC = 1 << 46  # bytes a pair, so that a thousand of them still add up exactly


def read_at_most(path: Path, most_bytes: int) -> bytes:
    """The bytes of a file or a pipe. One that has more is refused."""
    # A plain open would wait for ever on a FIFO that nothing writes to.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device
        data = file.read(size or most_bytes + 1) if size <= most_bytes else b""
    if max(size, len(data)) > most_bytes:
        raise NimbleError(
            f"It is over the limit of {most_bytes >> 20} MiB. Check the path, or keep fewer steps."
        )
    return data
