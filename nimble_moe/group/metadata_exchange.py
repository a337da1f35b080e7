"""The count gather, and the rule that one rank's bad input is every rank's error.

A rank that raised on its own would leave the others waiting. So it joins the gather with a flag
set, and each record also carries a checksum of the *facts* on which all ranks must agree. If either
shows a problem, all ranks see it at once, gather the details as text, and raise the same error.
Nothing is left in flight, so the group stays usable. Notes on the links ride along too.

A call with `async_op=True` may not wait for its peers without end, since they may be waiting for
something that this rank does next. So it waits a moment, and a second gather says whether any rank
gave up. A rank that has seen the first gather end may wait for the second: all are in the call.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.tables import download, upload
from nimble_moe.errors import NimbleError, name_ranks
from nimble_moe.group.steering import LinkSteering
from nimble_moe.health.controller import NOTES
from nimble_moe.telemetry.metrics import totals
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.custom_ops import hidden_from_modes
from nimble_moe.transport.works import completes_within

_REPORT_BYTES = 16384
_ORDER = "their exchanges since the last count gather"
_SAME = "Make it the same on every rank."
_IN_ORDER = "Make the same dispatches, combines and backward passes on every rank, in one order."
_ADVICE = {
    _ORDER: f"Do not use their results. {_IN_ORDER} With debug=True, the first such call raises.",
    "which call this is": _IN_ORDER,
    "which dispatch is combined": _IN_ORDER,
    "whether rows need a gradient": "Run the experts on every rank, even on one that got no rows.",
}
HEADER = 2 + NOTES  # the checksum, the flags and the notes
_FAILED, _MAY_GIVE_UP = 1, 2
ASYNC_SECONDS = 0.25  # how long an asynchronous call waits for its peers


def checksum_of(facts: dict[str, str]) -> int:
    return zlib.crc32(repr(facts).encode()) >> 1


class MetadataExchange:
    """One call's facts and its failure, if any, on their way to the other ranks."""

    def __init__(
        self,
        transport: Transport,
        call: str,
        device: torch.device,
        steering: LinkSteering | None = None,
    ) -> None:
        self.transport, self.device, self.steering = transport, device, steering
        self.facts = {"which call this is": call}
        self.failure = ""
        self.checksum: int | None = None  # of the facts, if the caller has it already
        self.abandoned = False  # a rank did not wait for the gather, so nobody may act on it

    @contextmanager
    def checking(self) -> Iterator[dict[str, str]]:
        """Check this rank's input inside. A NimbleError is held back until `gather`."""
        try:
            yield self.facts
        except NimbleError as error:
            self.failure = str(error)

    def gather(
        self, numbers: np.ndarray, counts: Tensor | None = None, async_op: bool = False
    ) -> np.ndarray:
        """Every rank's `numbers`, then its `counts` from the device. The one host sync.

        Their lengths must not depend on anything that is still to be agreed. With `async_op`
        this rank may give up, and get no rows. Then all ranks find `abandoned` set.
        """
        header = np.array(self.header(), numbers.dtype)
        header[1] |= _MAY_GIVE_UP * (async_op and not self.failure)
        record = upload(np.concatenate([header, numbers]), self.device)
        if counts is not None:
            record = torch.cat([record, counts])
        if header[1] & _MAY_GIVE_UP:
            gathered, work = self.transport.start_gather(record)
            if not completes_within(work, ASYNC_SECONDS):
                self.transport.start_gather(record.new_ones(1))
                self.abandoned = True
                return np.empty((0, len(record) - HEADER), numbers.dtype)
            work.wait()
        else:
            gathered = self.transport.gather(record)
        records = download(gathered)
        if records[:, 1].max() & _MAY_GIVE_UP:
            records[:, 1] &= _FAILED
            self.abandoned = bool(download(self.transport.gather(record.new_zeros(1))).any())
        self.check(records[:, :HEADER])
        return records[:, HEADER:]

    def header(self) -> list[int]:
        """What each of this rank's records begins with. Call it just before the gather."""
        self.transport.doing = self.facts["which call this is"]
        checksum = checksum_of(self.facts) if self.checksum is None else self.checksum
        notes = self.steering.notes(self.device) if self.steering else [0] * NOTES
        return [checksum ^ self.transport.order.checksum, _FAILED * bool(self.failure), *notes]

    def check(self, headers: np.ndarray) -> None:
        """Take every rank's header [ranks, HEADER]. Raises on all ranks if any has failed."""
        totals.count_gathers += 1
        alike = headers[:, :2].tobytes() == headers[0, :2].tobytes() * len(headers)
        if self.failure or not alike:
            raise NimbleError(self._explanation())
        if self.abandoned:
            return
        self.transport.order.restart()
        if self.steering:
            self.steering.hear(headers[:, 2:], self.device)

    def raise_locally(self) -> None:
        """For calls that gather nothing, and so can tell only their own rank."""
        if self.failure:
            raise NimbleError(self.failure)

    def handshake(self) -> None:
        """Agree on the facts alone. It is as long as an all-to-all's gather, to meet one safely."""
        self.gather(np.zeros(all_to_all_numbers(self.transport.size), np.int64))

    def _explanation(self) -> str:
        if self.abandoned:  # the rank that gave up has gone on, and cannot be asked
            return self.failure or (
                "A rank has bad input for this all-to-all, or the ranks disagree on it. "
                "Call it with async_op=False to see the details."
            )
        facts = {_ORDER: str(self.transport.order)} | self.facts
        self.transport.order.restart()
        facts = {name: value[:200] for name, value in facts.items()}
        report = {"failure": self.failure[:800], "facts": facts}
        reports = gather_reports(self.transport, report, self.device)
        return explain(reports, self.transport.global_ranks)


def check_same_call(transport: Transport, call: str, device: torch.device) -> None:
    """For `debug=True`: raise on every rank unless all of them are about to make this call."""
    with hidden_from_modes():
        MetadataExchange(transport, call, device).handshake()


def gather_reports(transport: Transport, report: dict, device: torch.device) -> list[dict]:
    """Every rank's few kilobytes of JSON."""
    text = json.dumps(report).encode()
    if len(text) > _REPORT_BYTES:
        text = json.dumps({"failure": "a rank's report is too long", "facts": {}}).encode()
    record = np.frombuffer(text.ljust(_REPORT_BYTES), np.uint8).copy()
    reports = transport.gather(upload(record, device)).cpu().numpy()
    return [json.loads(each.tobytes()) for each in reports]


def all_to_all_numbers(size: int) -> int:
    """Two row sizes and two lists of splits."""
    return 2 + 2 * size


def explain(reports: list[dict], ranks: list[int]) -> str:
    """What is wrong, from each rank's "failure" and "facts"."""

    def holders(values: list[str]) -> dict[str, str]:
        """Each value, with the ranks that hold it."""
        found: dict[str, list[int]] = {}
        for rank, value in zip(ranks, values, strict=True):
            found.setdefault(value, []).append(rank)
        return {value: name_ranks(among) for value, among in found.items()}

    failures = holders([report["failure"] for report in reports])
    failures.pop("", None)
    if failures:
        return " ".join(f"On {who}: {text}" for text, who in list(failures.items())[:3])
    for name in dict.fromkeys(name for report in reports for name in report["facts"]):
        values = holders([report["facts"].get(name, "unset") for report in reports])
        if len(values) > 1:
            listed = "; ".join(f"{value} on {who}" for value, who in list(values.items())[:4])
            return f"Ranks disagree on {name}: {listed}. {_ADVICE.get(name, _SAME)}"
    return "Ranks disagree on a long setting. Give every rank the same Config and topology."
