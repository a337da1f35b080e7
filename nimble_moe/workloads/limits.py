"""The largest workload that is accepted, so that a wrong file fails fast and in little memory."""

import os
from pathlib import Path

from nimble_moe.errors import NimbleError

MAX_FILE_BYTES = 1 << 28  # of a NumPy file or of a recording's frame, compressed or not
MAX_ELEMENTS = 1 << 27  # numbers in a NumPy file, or in one step
MAX_EXPERTS = 1 << 20
MAX_PAIR_BYTES = 1 << 46  # from one rank to another, so that a sum over a thousand ranks is exact


def read_at_most(path: Path, max_bytes: int, remedy: str = "Check the path.") -> bytes:
    """Read a file or a pipe, up to a limit.

    Args:
        path: The file. A FIFO that no process has opened for writing counts as empty.
        max_bytes: The largest size that is accepted.
        remedy: The last sentence of the error for a larger file.

    Returns:
        The whole contents.

    Raises:
        NimbleError: If there are more than `max_bytes`.
        OSError: If the file cannot be read.
    """
    # A blocking open would wait forever on a FIFO that has no writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device
        data = file.read(size or max_bytes + 1) if size <= max_bytes else b""
    if max(size, len(data)) > max_bytes:
        raise NimbleError(f"The file is over the limit of {max_bytes >> 20} MiB. {remedy}")
    return data
