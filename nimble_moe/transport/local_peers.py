"""Lets the ranks of one node coordinate while they set up their windows.

They communicate through the job's store. A collective would either need a new communicator, or
stall the whole group when one node fails.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from nimble_moe.errors import ExchangeFailed, format_ranks, shorten
from nimble_moe.telemetry.job_store import job_store
from nimble_moe.transport.collectives import Transport

_POLL_SECONDS = 0.01
_OK, _FAILED = "+", "-"  # the first character of a rank's report
_TIMEOUT_KEY = "given up"  # a rank that times out stores its error under this key
_num_set_ups = Counter[tuple[int, ...]]()  # so far, for each tuple of global ranks

# The two steps of every set-up. Errors quote them, as in "rank 2 could not allocate its window".
ALLOCATE_STEP = "allocate its window"
MAP_STEP = "map the windows of its local peers"


class LocalPeers:
    """One set-up among the ranks of a node. They all must create their set-ups in the same order.

    Args:
        transport: The group's transport.
        members: The group's ranks on this node, in order, including this rank.
        seconds: How long to wait for the other members in each step.

    Attributes:
        local_index: This rank's index in `members`.
        splits: For each rank of the group, 1 if it is a local peer and otherwise 0.
        name: Identifies this set-up within the job. It is the same on all members.
        store: The part of the job's store that belongs to this set-up.
    """

    def __init__(self, transport: Transport, members: Sequence[int], seconds: float) -> None:
        self.transport = transport
        self.members = list(members)
        self.seconds = seconds
        self.local_index = self.members.index(transport.rank)
        peers = set(self.members) - {transport.rank}
        self.splits = [int(rank in peers) for rank in range(transport.size)]
        self._global_ranks = tuple(transport.global_ranks[rank] for rank in members)
        _num_set_ups[self._global_ranks] += 1
        self.name = f"{'-'.join(map(str, self._global_ranks))}/{_num_set_ups[self._global_ranks]}"
        self.store = job_store(f"windows/{self.name}")

    def run_step(self, step: str, attempt: Callable[[], str | None]) -> list[str]:
        """Run one step of the set-up and gather its results. This is collective among the members.

        Args:
            step: What the step does, in words that can follow "could not".
            attempt: Does this rank's part. It may return a text for the other members.

        Returns:
            Each member's text, or "" if it returned none.

        Raises:
            ExchangeFailed: The step failed on some member, or a member did not report in time.
                All members raise it.
        """
        self._raise_if_timed_out()
        try:
            report = _OK + (attempt() or "")
        except (OSError, RuntimeError, AttributeError) as error:  # older torch lacks some functions
            report = _FAILED + shorten(str(error).partition("\n")[0])
        keys = [f"{step}/{rank}" for rank in self._global_ranks]
        deadline = time.monotonic() + self.seconds
        self.store.set(keys[self.local_index], report)
        while not self.store.check(keys):
            if time.monotonic() > deadline and (late := self._missing_ranks(keys)):
                limit = f"within {self.seconds:g} s (startup_seconds)"
                self.store.set(_TIMEOUT_KEY, f"{format_ranks(late)} did not {step} {limit}")
            self._raise_if_timed_out()
            time.sleep(_POLL_SECONDS)
        reports = [self.store.get(key).decode() for key in keys]
        for rank, report in zip(self._global_ranks, reports, strict=True):
            if report.startswith(_FAILED):
                raise ExchangeFailed(f"rank {rank} could not {step} ({report[1:]})")
        return [report[1:] for report in reports]

    def _raise_if_timed_out(self) -> None:
        """Raise if any member has timed out, so a late rank does not wait for ranks that left."""
        if self.store.check([_TIMEOUT_KEY]):
            raise ExchangeFailed(self.store.get(_TIMEOUT_KEY).decode())

    def _missing_ranks(self, keys: list[str]) -> list[int]:
        """Return the global ranks of the members whose key is not yet in the store."""
        pairs = zip(self._global_ranks, keys, strict=True)
        return [rank for rank, key in pairs if not self.store.check([key])]
