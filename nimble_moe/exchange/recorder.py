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

from nimble_moe.monitor.ticker import Ticker
from nimble_moe.transport.clock import Download
from nimble_moe.workloads.recording import frame

log = logging.getLogger("nimble_moe")
_MOST_WAITING = 1024  # calls. Beyond that, a slow disk loses calls and takes no more memory.
_open: set["Recorder"] = set()  # so that one outlives its group until it has written all
os.register_at_fork(after_in_child=_open.clear)


class Recorder:
    def __init__(
        self, path: Path, header: bytes, most_bytes: int, is_alive: Callable[[], bool]
    ) -> None:
        self._path, self._header, self._room, self._is_alive = path, header, most_bytes, is_alive
        self._travelling: deque[tuple[dict[str, Any], Download]] = deque()
        self._waiting: deque[tuple[dict[str, Any], np.ndarray]] = deque()
        self._calls, self._lock = 0, threading.Lock()
        _open.add(self)
        Ticker("recorder", self._tick, 0.25)

    def add(self, facts: dict[str, Any], numbers: Tensor) -> None:
        """Expert ids, or the bytes for each peer. Call it on every rank alike."""
        self._calls += 1
        if self in _open and len(self._waiting) < _MOST_WAITING:
            narrow = torch.int16 if facts["experts"] < 1 << 15 else torch.int32
            numbers = numbers.to(narrow) if facts["experts"] else numbers
            self._travelling.append(({"call": self._calls, **facts}, Download(numbers)))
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
        self._write() if self._is_alive() else self.close()
        return self in _open

    def _write(self) -> None:
        with self._lock:
            if not self._waiting or self not in _open:
                return
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("ab") as file:
                    while self._waiting:
                        data, self._header = self._header + frame(*self._waiting.popleft()), b""
                        self._room -= len(data)
                        if self._room < 0:
                            return self._stop("it has reached record_bytes")
                        file.write(data)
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
