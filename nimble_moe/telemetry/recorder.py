"""Writes this rank's part of a recording, off the training thread. Trouble ends that alone."""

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
from nimble_moe.workloads.recording import frame

log = logging.getLogger("nimble_moe")
_MOST_WAITING = 1024  # calls. Beyond that, a slow disk loses calls and takes no more memory.
_open: set["Recorder"] = set()  # so that one outlives its group until it has written all
os.register_at_fork(after_in_child=_open.clear)


class Recorder:
    def __init__(
        self, path: Path, header: bytes, most_bytes: int, is_alive: Callable[[], bool]
    ) -> None:
        self._path, self._header, self._is_alive = path, header, is_alive
        self._most_bytes = most_bytes
        self._travelling: deque[tuple[dict[str, Any], AsyncHostCopy]] = deque()
        self._waiting: deque[tuple[dict[str, Any], np.ndarray]] = deque()
        self._calls, self._lock = 0, threading.Lock()
        self._written = 0  # bytes
        self.is_ended = False  # on all ranks of the group alike
        _open.add(self)
        PeriodicThread("recorder", self._tick, 0.25)

    @property
    def has_stopped(self) -> bool:
        """Whether this rank writes no more. Only it knows, so this may decide no collective."""
        return self not in _open

    def end(self) -> None:
        """Take no more calls. Call it on every rank alike, once one of them has stopped."""
        self._collect()
        self.is_ended = True

    def add(self, facts: dict[str, Any], numbers: Tensor) -> None:
        """Expert ids, or the bytes for each peer. Call it on every rank alike."""
        self._calls += 1
        if self in _open and len(self._waiting) < _MOST_WAITING:
            narrow = torch.int16 if facts["experts"] < 1 << 15 else torch.int32
            numbers = numbers.to(narrow) if facts["experts"] else numbers
            self._travelling.append(({"call": self._calls, **facts}, AsyncHostCopy(numbers)))
            self._collect()

    def close(self) -> None:
        self._collect()
        self._write()
        _open.discard(self)

    def _collect(self) -> None:
        while self._travelling and self._travelling[0][1].stamp.has_passed():
            facts, download = self._travelling.popleft()
            self._waiting.append((facts, download.host.numpy()))

    def _tick(self) -> bool:
        self._write() if self._is_alive() and not self.is_ended else self.close()
        return self in _open

    def _write(self) -> None:
        with self._lock:
            if not self._waiting or self not in _open:
                return
            try:
                if not self._written:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                # A file that is gone is not made again: it would lack its header.
                with self._path.open("r+b" if self._written else "wb") as file:
                    if file.seek(0, os.SEEK_END) != self._written:
                        return self._stop("another program has changed it")
                    while self._waiting:
                        data, self._header = self._header + frame(*self._waiting.popleft()), b""
                        if self._written + len(data) > self._most_bytes:
                            return self._stop("it has reached record_bytes")
                        self._written += file.write(data)
            except FileNotFoundError:
                self._stop("it has been removed")
            except OSError as error:
                self._stop(str(error))

    def _stop(self, reason: str) -> None:
        log.warning("nimble-moe: the recording %s ends here: %s.", self._path, reason)
        _open.discard(self)
        self._waiting.clear()


@atexit.register
def close_all() -> None:
    for recorder in list(_open):
        recorder.close()
