"""The ranks of one node, and how they hear from each other while they set up their windows.

They talk through the job's store. A collective would need a new communicator, or would stall the
whole group on one node's failure.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from nimble_moe.errors import ExchangeFailed, name_ranks, shorten
from nimble_moe.telemetry.publisher import job_store
from nimble_moe.transport.collectives import Transport

_POLL_SECONDS = 0.01
_OK, _FAILED, _GIVEN_UP = "+", "-", "given up"
_set_ups = Counter[tuple[int, ...]]()  # so far, by their global ranks


class LocalPeers:
    """One set-up among `members`, which are ranks of the group. Each makes one, in one order."""

    def __init__(self, transport: Transport, members: Sequence[int], seconds: float) -> None:
        self.transport, self.members, self.seconds = transport, list(members), seconds
        self.place = self.members.index(transport.rank)
        others = set(self.members) - {transport.rank}
        self.splits = [int(rank in others) for rank in range(transport.size)]
        self._ranks = tuple(transport.global_ranks[each] for each in members)
        _set_ups[self._ranks] += 1
        self.name = f"{'-'.join(map(str, self._ranks))}/{_set_ups[self._ranks]}"
        self.store = job_store(f"windows/{self.name}")

    def gather(self, step: str, attempt: Callable[[], str | None]) -> list[str]:
        """Run one step of the set-up, and return what it gave on each mate.

        Raises:
            ExchangeFailed: on every mate, if the step fails on any or one does not report in time.
        """
        self._raise_if_given_up()
        try:
            report = _OK + (attempt() or "")
        except (OSError, RuntimeError, AttributeError) as error:  # the last is an older torch's
            report = _FAILED + shorten(str(error).partition("\n")[0])
        keys, deadline = [f"{step}/{rank}" for rank in self._ranks], time.monotonic() + self.seconds
        self.store.set(keys[self.place], report)
        while not self.store.check(keys):
            if time.monotonic() > deadline and (late := self._absent(keys)):
                limit = f"within {self.seconds:g} s (startup_seconds)"
                self.store.set(_GIVEN_UP, f"{name_ranks(late)} did not {step} {limit}")
            self._raise_if_given_up()
            time.sleep(_POLL_SECONDS)
        reports = [self.store.get(key).decode() for key in keys]
        for rank, each in zip(self._ranks, reports, strict=True):
            if each.startswith(_FAILED):
                raise ExchangeFailed(f"rank {rank} could not {step} ({each[1:]})")
        return [each[1:] for each in reports]

    def _raise_if_given_up(self) -> None:
        """So a late rank learns that it was late, and does not wait in its turn."""
        if self.store.check([_GIVEN_UP]):
            raise ExchangeFailed(self.store.get(_GIVEN_UP).decode())

    def _absent(self, keys: list[str]) -> list[int]:
        pairs = zip(self._ranks, keys, strict=True)
        return [rank for rank, key in pairs if not self.store.check([key])]
