"""Writes this rank's file of a recording, in the format of workloads/recording.py.

The training thread only starts a copy to the host. A background thread compresses and writes. If
the disk is full or the file is removed, the recording ends with a warning and training goes on.
"""

import atexit
import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nimble_moe.telemetry.periodic_thread import PeriodicThread
from nimble_moe.telemetry.timestamps import AsyncHostCopy
from nimble_moe.workloads.recording import encode_frame

log = logging.getLogger("nimble_moe")
_TICK_SECONDS = 0.25
_MAX_UNWRITTEN_CALLS = 1024  # further calls are dropped, so that a slow disk cannot fill memory

# These references let a recorder outlive its group until it has written everything.
_open_recorders: set["Recorder"] = set()
os.register_at_fork(after_in_child=_open_recorders.clear)


class Recorder:
    """Appends calls to one file, from a background thread.

    Args:
        path: The file. It and its folder are created at the first write.
        header: The bytes with which the file starts.
        max_bytes: The recorder stops before the file would grow beyond this size.
        is_alive: Returns whether the group still exists. Once it does not, the recorder closes.

    Attributes:
        is_ended: Whether `end` was called. Unlike `has_stopped`, it is the same on all ranks.
    """

    def __init__(
        self, path: Path, header: bytes, max_bytes: int, is_alive: Callable[[], bool]
    ) -> None:
        self.is_ended = False
        self._path = path
        self._header = header
        self._max_bytes = max_bytes
        self._is_alive = is_alive
        # Calls that are still being copied to the host, and calls that are ready to be written.
        self._copying: deque[tuple[dict[str, Any], AsyncHostCopy]] = deque()
        self._unwritten: deque[tuple[dict[str, Any], np.ndarray]] = deque()
        self._num_calls = 0
        self._added_call: int | None = None
        self._times: list[list[int | None]] = []  # of earlier calls, for the next call's frame
        self._bytes_written = 0
        self._write_lock = threading.Lock()
        _open_recorders.add(self)
        PeriodicThread("recorder", self._tick, _TICK_SECONDS)

    @property
    def has_stopped(self) -> bool:
        """Whether this rank writes no more. Other ranks do not know, so it must decide nothing."""
        return self not in _open_recorders

    def add(self, details: dict[str, Any], numbers: Tensor) -> None:
        """Record one call. Every rank must add the same calls, since they are matched by number.

        Args:
            details: The JSON of the call's frame. Its "experts" is the number of experts, or 0 for
                an all-to-all of plain bytes.
            numbers: Integers on any device: the expert ids [tokens, top_k], or for plain bytes
                the bytes sent to each rank, [ranks].
        """
        self._num_calls += 1
        self._added_call = self._num_calls
        if self._times:
            details = details | {"times": self._times}
            self._times = []
        if self.has_stopped or len(self._unwritten) >= _MAX_UNWRITTEN_CALLS:
            return
        if num_experts := details["experts"]:
            numbers = numbers.to(torch.int16 if num_experts < 1 << 15 else torch.int32)
        self._copying.append(({"call": self._num_calls, **details}, AsyncHostCopy(numbers)))
        self._collect_finished_copies()

    def pop_added_call(self) -> int | None:
        """Return the number of the last call added since this was last asked, if there is one."""
        number, self._added_call = self._added_call, None
        return number

    def add_times(self, call: int, measured: float, predicted: float | None) -> None:
        """Keep an earlier call's times, which are written with the next call.

        Args:
            call: The call's number, from `pop_added_call`.
            measured: The slowest rank's seconds for the call's first exchange.
            predicted: The seconds that the cost model expected, if it was asked.
        """
        predicted_us = None if predicted is None else max(round(predicted * 1e6), 1)
        self._times.append([call, round(measured * 1e6), predicted_us])

    def end(self) -> None:
        """End the recording. All ranks call this together, after any one of them has stopped."""
        self._collect_finished_copies()
        self.is_ended = True

    def close(self) -> None:
        """Write the calls that have reached the host, and stop."""
        self._collect_finished_copies()
        self._write()
        _open_recorders.discard(self)

    def _collect_finished_copies(self) -> None:
        while self._copying and self._copying[0][1].stamp.has_passed():
            details, copy = self._copying.popleft()
            self._unwritten.append((details, copy.host.numpy()))

    def _tick(self) -> bool:
        """Write what is ready. Return whether the thread should go on."""
        if self._is_alive() and not self.is_ended:
            self._write()
        else:
            self.close()
        return not self.has_stopped

    def _write(self) -> None:
        """Append the calls that are ready, or stop with a warning if that is not possible."""
        with self._write_lock:
            if not self._unwritten or self.has_stopped:
                return
            try:
                self._append_to_file()
            except FileNotFoundError:
                self._stop("it has been removed")
            except OSError as error:
                self._stop(str(error))

    def _append_to_file(self) -> None:
        if not self._bytes_written:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        # "r+b" does not create a file that was removed. The new file would lack the header.
        with self._path.open("r+b" if self._bytes_written else "wb") as file:
            if file.seek(0, os.SEEK_END) != self._bytes_written:
                self._stop("another program has changed it")
                return
            while self._unwritten:
                data = encode_frame(*self._unwritten.popleft())
                if not self._bytes_written:
                    data = self._header + data
                if self._bytes_written + len(data) > self._max_bytes:
                    self._stop("it has reached record_bytes")
                    return
                self._bytes_written += file.write(data)

    def _stop(self, reason: str) -> None:
        log.warning("nimble-moe: the recording %s ends here: %s.", self._path, reason)
        _open_recorders.discard(self)
        self._unwritten.clear()


@atexit.register
def close_all() -> None:
    """Close every recorder of this process, so that its file can be read. It also runs at exit."""
    for recorder in list(_open_recorders):
        recorder.close()
