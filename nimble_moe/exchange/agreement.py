"""The count gather, and the rule that one rank's bad input is every rank's error.

A rank that raised on its own would leave the others waiting. So it joins the gather with a flag
set, and each record also carries a checksum of the *facts* on which all ranks must agree. If either
shows a problem, all ranks see it at once, gather the details as text, and raise the same error.
Nothing is left in flight, so the group stays usable. Notes on the links ride along too.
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
from nimble_moe.exchange.steering import Steering
from nimble_moe.monitor.metrics import totals
from nimble_moe.monitor.pilot import NOTES
from nimble_moe.transport.collectives import Transport

_REPORT_BYTES = 16384
HEADER = 2 + NOTES  # the checksum, the failure flag and the notes


def checksum_of(facts: dict[str, str]) -> int:
    return zlib.crc32(repr(facts).encode()) >> 1


class Agreement:
    """One call's facts and its failure, if any, on their way to the other ranks."""

    def __init__(
        self,
        transport: Transport,
        call: str,
        device: torch.device,
        steering: Steering | None = None,
    ) -> None:
        self.transport, self.device, self.steering = transport, device, steering
        self.facts = {"which call this is": call}
        self.failure = ""
        self.checksum: int | None = None  # of the facts, if the caller has it already

    @contextmanager
    def checking(self) -> Iterator[dict[str, str]]:
        """Check this rank's input inside. A NimbleError is held back until `gather`."""
        try:
            yield self.facts
        except NimbleError as error:
            self.failure = str(error)

    def gather(self, numbers: np.ndarray, counts: Tensor | None = None) -> np.ndarray:
        """Every rank's `numbers`, then its `counts` from the device. The one host sync.

        Their lengths must not depend on anything that is still to be agreed.
        """
        header = np.array(self.header(), numbers.dtype)
        record = upload(np.concatenate([header, numbers]), self.device)
        if counts is not None:
            record = torch.cat([record, counts])
        records = download(self.transport.gather(record))
        self.check(records[:, :HEADER])
        return records[:, HEADER:]

    def header(self) -> list[int]:
        """What each of this rank's records begins with. Call it just before the gather."""
        self.transport.doing = self.facts["which call this is"]
        checksum = checksum_of(self.facts) if self.checksum is None else self.checksum
        notes = self.steering.notes(self.device) if self.steering else [0] * NOTES
        return [checksum, bool(self.failure), *notes]

    def check(self, headers: np.ndarray) -> None:
        """Take every rank's header [ranks, HEADER]. Raises on all ranks if any has failed."""
        totals.count_gathers += 1
        if (
            self.failure
            or headers[:, :2].T.tobytes() != headers[0, :2].repeat(len(headers)).tobytes()
        ):
            raise NimbleError(explain(self._reports(), self.transport.global_ranks))
        if self.steering:
            self.steering.hear(headers[:, 2:], self.device)

    def raise_locally(self) -> None:
        """For calls that gather nothing, and so can tell only their own rank."""
        if self.failure:
            raise NimbleError(self.failure)

    def handshake(self) -> None:
        """Agree on the facts alone. It is as long as an all-to-all's gather, to meet one safely."""
        self.gather(np.zeros(all_to_all_numbers(self.transport.size), np.int64))

    def _reports(self) -> list[dict]:
        facts = {name: value[:200] for name, value in self.facts.items()}
        report = {"failure": self.failure[:800], "facts": facts}
        return gather_reports(self.transport, report, self.device)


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
            return f"Ranks disagree on {name}: {listed}. Make it the same on every rank."
    return "Ranks disagree on a long setting. Give every rank the same Config and topology."
