"""Logs what a stalled rank is waiting for, before the group's timeout ends the job in silence.

A background thread checks the oldest unfinished collective. If that has run for too long, the
thread logs it and reports to the job's store that this rank is waiting. Most waiting ranks wait for
peers that are only waiting too. So a moment later the thread reads the reports and names the ranks
that are not waiting, which are the likely cause.
"""

import ctypes
import logging
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from nimble_moe.errors import format_ranks
from nimble_moe.telemetry.job_store import job_store
from nimble_moe.telemetry.periodic_thread import PeriodicThread

log = logging.getLogger("nimble_moe")
_CHECK_SECONDS = 0.25
_REPORT_SECONDS = 1.0  # how long the other ranks get to report that they are waiting too
_MAX_NAMED_RANKS = 16
_CU_STREAM_CAPTURE_MODE_RELAXED = 2


@dataclass(slots=True, eq=False)
class PendingCollective:
    """A collective that has been issued and may not have finished.

    Attributes:
        number: Its position among the group's collectives, which is the same on every rank.
        call: The call that it belongs to, such as "combine_forward".
        part: Which part of that call it is, such as "round 2 of 5".
        splits: The rows from each rank, and for each. An entry becomes 0 once it is known to have
            been transferred.
        began: The `time.monotonic()` at which it was issued.
        is_finished: Tests for its end without blocking. It is None while the host is in the call.
    """

    number: int
    call: str
    part: str
    splits: tuple[list[int], list[int]]
    began: float
    is_finished: Callable[[], bool] | None = None


class Watchdog:
    """Watches the collectives of one group from a background thread, until the group is destroyed.

    Args:
        group: The process group. It is held weakly.

    Attributes:
        timeout: The group's timeout in seconds.
        warn_after_seconds: How long a collective may run before it is logged as stalled.
        pending: The collectives that may be unfinished, oldest first. `Transport` adds them.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.timeout = _timeout_seconds(group)
        self.warn_after_seconds = self.timeout / 2
        self.pending: deque[PendingCollective] = deque()
        self._group = weakref.ref(group)
        self._global_ranks = dist.get_process_group_ranks(group)
        self._global_rank = self._global_ranks[dist.get_rank(group)]
        self._stalled: PendingCollective | None = None  # the collective that was logged as stalled
        self._read_reports_at = float("inf")
        self._store_key = f"{group.group_name}/{self._global_ranks[0]}"
        self._needs_relaxed_capture = "nccl" in dist.get_backend_config(group)
        PeriodicThread("watchdog", self._check, _CHECK_SECONDS)

    def describe(self, collective: PendingCollective) -> str:
        """Name a collective and the ranks that it still waits for, as part of a sentence."""
        peers = [
            rank
            for rank, received, sent in zip(self._global_ranks, *collective.splits, strict=True)
            if (received or sent) and rank != self._global_rank
        ]
        return (
            f"{collective.call}, {collective.part} (collective {collective.number} of its group), "
            f"for {format_ranks(peers, _MAX_NAMED_RANKS) if peers else 'the rest of the group'}"
        )

    def drop_finished(self) -> PendingCollective | None:
        """Remove finished collectives from the front of the queue, and return the oldest left."""
        with suppress(IndexError, ValueError):  # the queue is empty, or another thread was quicker
            while (oldest := self.pending[0]).is_finished is not None and oldest.is_finished():
                self.pending.remove(oldest)
            return oldest
        return None

    def _check(self) -> bool:
        """Look for a stall, on the background thread. Return whether to keep watching."""
        if self._group() not in c10d._world.pg_map:
            return False
        if self._needs_relaxed_capture and self.pending:
            self._needs_relaxed_capture = False
            allow_queries_during_capture()
        oldest = self.drop_finished()
        now = time.monotonic()
        if self._stalled is not None and self._stalled is not oldest:
            self._stalled = None
            log.warning("nimble-moe: rank %d is no longer waiting.", self._global_rank)
            self._report(is_waiting=False)
        if oldest is None or now - oldest.began < self.warn_after_seconds:
            return True
        if self._stalled is None:
            self._stalled = oldest
            self._read_reports_at = now + _REPORT_SECONDS
            log.error(
                "nimble-moe: rank %d has waited %.0f s in %s. The group times out at %.0f s.",
                self._global_rank,
                now - oldest.began,
                self.describe(oldest),
                self.timeout,
            )
            self._report(is_waiting=True)
        elif now > self._read_reports_at:
            self._read_reports_at = float("inf")
            self._log_missing_ranks()
        return True

    def _report(self, is_waiting: bool) -> None:
        self._append_to_store(f"{self._global_rank} {int(is_waiting)}")

    def _append_to_store(self, line: str) -> None:
        """Add a line "<rank> <1 if it is waiting, else 0>" to the group's reports."""
        with suppress(RuntimeError, ValueError):  # the store may have died with a rank
            job_store("waiting").append(self._store_key, f"{line}\n")  # type: ignore[attr-defined]

    def _log_missing_ranks(self) -> None:
        """Log the ranks whose latest report does not say that they are waiting."""
        with suppress(RuntimeError, ValueError):
            self._append_to_store("-1 0")  # reading a key that does not exist would block
            lines = job_store("waiting").get(self._store_key).decode().splitlines()
            is_waiting = {int(rank): int(flag) for rank, flag in map(str.split, lines)}
            missing = [rank for rank in self._global_ranks if not is_waiting.get(rank)]
            if missing:
                names = format_ranks(missing, _MAX_NAMED_RANKS)
                finding = f"not among those waiting, so dead or stuck: {names}."
            else:
                finding = (
                    "every rank of its group is waiting. A link may be down: run nimble-moe doctor."
                )
            log.error("nimble-moe: rank %d: %s", self._global_rank, finding)


def allow_queries_during_capture() -> bool:
    """Let the calling thread query CUDA events while another thread captures a CUDA graph.

    By default, such a query invalidates the capture.

    Returns:
        Whether the CUDA driver accepted the change.
    """
    with suppress(OSError, AttributeError):
        mode = ctypes.c_int(_CU_STREAM_CAPTURE_MODE_RELAXED)
        return not ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    return False


def _timeout_seconds(group: dist.ProcessGroup) -> float:
    """Return the timeout of the group's backend, or torch's default if that cannot be read."""
    for device_type in ("cuda", "cpu"):
        with suppress(RuntimeError, AttributeError):
            return group._get_backend(torch.device(device_type)).options._timeout.total_seconds()
    return c10d.default_pg_timeout.total_seconds()
