"""Says what a rank is waiting for, before the group's timeout ends the job in silence."""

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

from nimble_moe.errors import name_ranks
from nimble_moe.telemetry.periodic_thread import PeriodicThread
from nimble_moe.telemetry.publisher import job_store

log = logging.getLogger("nimble_moe")
_TICK_SECONDS = 0.25
_ROLL_CALL_SECONDS = 1.0  # for the others to say that they are waiting too
_RELAXED_CAPTURE = 2


@dataclass(slots=True, eq=False)
class Wait:
    """One collective that has been issued."""

    number: int
    exchange: str
    part: str
    splits: tuple[list[int], list[int]]  # peers that are known to be done are set to 0
    began: float
    is_over: Callable[[], bool] | None = None  # None while the host is in the call


class Watchdog:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._rank = weakref.ref(group), dist.get_rank(group)
        self._ranks = dist.get_process_group_ranks(group)
        self.timeout = _timeout_of(group)
        self.patience = self.timeout / 2
        self.waits: deque[Wait] = deque()
        self._stalled: tuple[Wait, float] | None = None
        self._key = f"{group.group_name}/{self._ranks[0]}"
        self._on_gpu = "nccl" in dist.get_backend_config(group)
        PeriodicThread("watchdog", self._tick, _TICK_SECONDS)

    def describe(self, wait: Wait) -> str:
        peers = [
            self._ranks[peer]
            for peer, amounts in enumerate(zip(*wait.splits, strict=True))
            if any(amounts) and peer != self._rank
        ]
        return (
            f"{wait.exchange}, {wait.part} (collective {wait.number} of its group), for "
            f"{name_ranks(peers, 16) if peers else 'the rest of the group'}"
        )

    def _tick(self) -> bool:
        if self._group() not in c10d._world.pg_map:
            return False
        if self._on_gpu and self.waits:
            self._on_gpu = False
            allow_queries_during_capture()
        wait, now, me = self.oldest(), time.monotonic(), self._ranks[self._rank]
        if self._stalled and self._stalled[0] is not wait:
            self._stalled = None
            log.warning("nimble-moe: rank %d is no longer waiting.", me)
            self._tell(f"{me} 0")
        if wait is None or now - wait.began < self.patience:
            return True
        if self._stalled is None:
            self._stalled = wait, now + _ROLL_CALL_SECONDS
            log.error(
                "nimble-moe: rank %d has waited %.0f s in %s. The group times out at %.0f s.",
                *(me, now - wait.began, self.describe(wait), self.timeout),
            )
            self._tell(f"{me} 1")
        elif now > self._stalled[1]:
            self._stalled = wait, float("inf")
            self._name_the_absent()
        return True

    def oldest(self) -> Wait | None:
        """The first that is not over. Those before it are forgotten."""
        with suppress(IndexError, ValueError):  # the other thread may be quicker
            while (wait := self.waits[0]).is_over is not None and wait.is_over():
                self.waits.remove(wait)
            return wait
        return None

    def _tell(self, line: str) -> None:
        with suppress(RuntimeError, ValueError):  # the store may have died with a rank
            job_store("waiting").append(self._key, f"{line}\n")  # type: ignore[attr-defined]

    def _name_the_absent(self) -> None:
        """Most ranks wait for others that are only waiting too."""
        with suppress(RuntimeError, ValueError):
            self._tell("-1 0")  # so that the key exists
            lines = job_store("waiting").get(self._key).decode().splitlines()
            waiting = dict(map(int, line.split()) for line in lines)  # type: ignore[arg-type, var-annotated]
            absent = [rank for rank in self._ranks if not waiting.get(rank)]
            log.error(
                "nimble-moe: rank %d: %s",
                self._ranks[self._rank],
                f"not among those waiting, so dead or stuck: {name_ranks(absent, 16)}."
                if absent
                else "all of its group are waiting. A link may be down: run nimble-moe doctor.",
            )


def _timeout_of(group: dist.ProcessGroup) -> float:
    for kind in ("cuda", "cpu"):
        with suppress(RuntimeError, AttributeError):
            return group._get_backend(torch.device(kind)).options._timeout.total_seconds()
    return c10d.default_pg_timeout.total_seconds()


def allow_queries_during_capture() -> bool:
    """By default, any thread that queries an event spoils another's capture of a CUDA graph."""
    with suppress(OSError, AttributeError):
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        return not ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    return False
