"""The header of the count gather, which makes one rank's bad input an error on every rank.

A rank that raised by itself would leave the others waiting in the next collective. So it joins the
count gather with a failure flag set. Each rank also sends a checksum of the call's *facts*: the
settings, shapes and dtypes on which all ranks must agree. If a flag is set or the checksums differ,
all ranks see that at once, gather the details as text, and raise the same error. Nothing is left in
flight, so the group stays usable.

Each rank's record starts with this header: the checksum, the flags, and then the link report from
steering.py.

A call with `async_op=True` must not wait for its peers indefinitely, since they may be waiting for
something that this rank does next. So it waits briefly, and a second gather tells all ranks whether
any rank gave up. A rank that saw the first gather finish can safely wait for the second, because
by then all ranks have entered the call.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.tables import download, upload
from nimble_moe.errors import NimbleError
from nimble_moe.group.reports import CALL_FACT, ORDER_FACT, explain_failure, gather_reports
from nimble_moe.group.steering import LinkSteering
from nimble_moe.health.link_report import LINK_REPORT_LENGTH
from nimble_moe.telemetry.totals import totals
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.custom_ops import hidden_from_modes
from nimble_moe.transport.works import completes_within

# Columns of the header. The checksum is in column 0.
_FLAGS, _LINK_REPORT_START = 1, 2
HEADER_LENGTH = _LINK_REPORT_START + LINK_REPORT_LENGTH  # the header's length, in integers
_FAILED, _MAY_GIVE_UP = 1, 2  # the bits of the flags

ASYNC_WAIT_SECONDS = 0.25  # how long an asynchronous call waits for its peers

# Texts are cut to these lengths, so that a rank's report fits into `gather_reports`.
_MAX_FACT_LENGTH, _MAX_FAILURE_LENGTH = 200, 800


def facts_checksum(facts: dict[str, str]) -> int:
    """Return a checksum of the facts, in their order. It has 31 bits, so that it fits an int32."""
    return zlib.crc32(repr(facts).encode()) >> 1


def all_to_all_record_length(num_ranks: int) -> int:
    """Return the integers that an all-to-all gathers: two row sizes and two lists of splits."""
    return 2 + 2 * num_ranks


class MetadataExchange:
    """Carries one call's facts, and its failure if any, to the other ranks.

    First check this rank's input inside `checking`. Then call `gather` or `handshake`, or else
    `raise_locally` if the call gathers nothing. A caller that issues the collective itself calls
    `header` before it and `check` after it.

    Args:
        transport: The group.
        call: What this call is, for errors and the watchdog, such as "a dispatch".
        device: Where the gather's tensors are put.
        steering: If given, it adds its link report to the header, and gets all ranks' reports.

    Attributes:
        facts: What all ranks must agree on, as text by name.
        failure: The error message of this rank's check, or "" if that passed.
        checksum: A caller that has cached the checksum of `facts` may set it here.
        abandoned: Whether some rank gave up waiting for the gather. Then no rank may plan on it.
    """

    def __init__(
        self,
        transport: Transport,
        call: str,
        device: torch.device,
        steering: LinkSteering | None = None,
    ) -> None:
        self.transport = transport
        self.device = device
        self.steering = steering
        self.facts = {CALL_FACT: call}
        self.failure = ""
        self.checksum: int | None = None
        self.abandoned = False

    @contextmanager
    def checking(self) -> Iterator[dict[str, str]]:
        """Hold back a NimbleError that the block raises, until all ranks can raise it together.

        Yields:
            `facts`, for the block to add to.
        """
        try:
            yield self.facts
        except NimbleError as error:
            self.failure = str(error)

    def gather(
        self, numbers: np.ndarray, counts: Tensor | None = None, async_op: bool = False
    ) -> np.ndarray:
        """Run the count gather. Collective, and the call's one host sync.

        The lengths must be the same on all ranks, even on a rank whose check has failed.

        Args:
            numbers: [n] int64 on the host.
            counts: [m] int64 on `device`, which are sent after `numbers`.
            async_op: Give up after `ASYNC_WAIT_SECONDS`. That sets `abandoned` on all ranks.

        Returns:
            [ranks, n + m] int64: every rank's numbers and counts. It is [0, n + m] on a rank that
            gave up.

        Raises:
            NimbleError: On every rank, if any rank's check failed or the ranks disagree on a fact.
        """
        may_give_up = async_op and not self.failure
        header = np.array(self.header(), numbers.dtype)
        if may_give_up:
            header[_FLAGS] |= _MAY_GIVE_UP
        record = upload(np.concatenate([header, numbers]), self.device)
        if counts is not None:
            record = torch.cat([record, counts])

        if may_give_up:
            gathered, work = self.transport.start_gather(record)
            if not completes_within(work, ASYNC_WAIT_SECONDS):
                self.transport.start_gather(
                    record.new_ones(1)
                )  # the second gather: 1 for "gave up"
                self.abandoned = True
                return np.empty((0, len(record) - HEADER_LENGTH), numbers.dtype)
            work.wait()
        else:
            gathered = self.transport.gather(record)
        records = download(gathered)

        if records[:, _FLAGS].max() & _MAY_GIVE_UP:
            records[:, _FLAGS] &= _FAILED  # ranks need not agree on async_op
            gave_up = download(self.transport.gather(record.new_zeros(1)))
            self.abandoned = bool(gave_up.any())
        self.check(records[:, :HEADER_LENGTH])
        return records[:, HEADER_LENGTH:]

    def handshake(self) -> None:
        """Compare only the facts and failures of all ranks. Collective.

        It sends as many numbers as an all-to-all's count gather. So if another rank makes that call
        by mistake, the two collectives match, and all ranks get a clear error.

        Raises:
            NimbleError: On every rank, if any rank's check failed or the ranks disagree on a fact.
        """
        self.gather(np.zeros(all_to_all_record_length(self.transport.size), np.int64))

    def raise_locally(self) -> None:
        """Raise the failure of this rank's check, if any, for a call that gathers nothing."""
        if self.failure:
            raise NimbleError(self.failure)

    def header(self) -> list[int]:
        """Return the `HEADER_LENGTH` integers that start this rank's record.

        Call it just before the gather, since it also marks the time at which this rank arrived.
        """
        self.transport.current_call = self.facts[CALL_FACT]
        checksum = facts_checksum(self.facts) if self.checksum is None else self.checksum
        flags = _FAILED if self.failure else 0
        report = (
            self.steering.before_gather(self.device) if self.steering else [0] * LINK_REPORT_LENGTH
        )
        return [checksum ^ self.transport.order.checksum, flags, *report]

    def check(self, headers: np.ndarray) -> None:
        """Check the gathered headers, and pass them on to steering.

        All ranks must call it, since it issues collectives to explain an error or to probe links.

        Args:
            headers: [ranks, HEADER_LENGTH] integers.

        Raises:
            NimbleError: On every rank, if any rank's check failed or the ranks disagree on a fact.
        """
        totals.count_gathers += 1
        checksums_and_flags = headers[:, :_LINK_REPORT_START]
        # For so few numbers, comparing bytes is quicker than comparing arrays.
        all_agree = checksums_and_flags.tobytes() == checksums_and_flags[0].tobytes() * len(headers)
        if self.failure or not all_agree:
            raise NimbleError(self._gather_explanation())
        if self.abandoned:
            return
        self.transport.order.restart()
        if self.steering:
            self.steering.after_gather(headers[:, _LINK_REPORT_START:], self.device)

    def _gather_explanation(self) -> str:
        """Gather all ranks' failures and facts as text, and word the error."""
        if self.abandoned:  # the rank that gave up has moved on, and would not join the gather
            return self.failure or (
                "A rank has bad input for this all-to-all, or the ranks disagree on it. "
                "Call it with async_op=False to see the details."
            )
        facts = {ORDER_FACT: str(self.transport.order)} | self.facts
        self.transport.order.restart()
        report = {
            "failure": self.failure[:_MAX_FAILURE_LENGTH],
            "facts": {name: value[:_MAX_FACT_LENGTH] for name, value in facts.items()},
        }
        reports = gather_reports(self.transport, report, self.device)
        return explain_failure(reports, self.transport.global_ranks)


def check_same_call(transport: Transport, call: str, device: torch.device) -> None:
    """Check that all ranks are about to make the same call, as `Config.debug` asks. Collective.

    Args:
        transport: The group.
        call: What this rank is about to do, such as "a dispatch".
        device: Where the gather's tensors are put.

    Raises:
        NimbleError: On every rank, if the ranks give different calls.
    """
    with hidden_from_modes():
        MetadataExchange(transport, call, device).handshake()
