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

from nimble_kernels.tables import upload
from nimble_moe.errors import NimbleError, name_ranks
from nimble_moe.exchange.steering import Steering
from nimble_moe.exchange.transport import Transport
from nimble_moe.monitor.metrics import totals
from nimble_moe.monitor.pilot import NOTES

_REPORT_BYTES = 16384


class Agreement:
    """One call's facts and its failure, if any, on their way to the other ranks."""

    def __init__(self, transport: Transport, call: str, device: torch.device) -> None:
        self.transport, self.device = transport, device
        self.facts = {"which call this is": call}
        self.failure = ""
        self.steering: Steering | None = None

    @contextmanager
    def checking(self) -> Iterator[dict[str, str]]:
        """Check this rank's input inside. A NimbleError is held back until `gather`."""
        try:
            yield self.facts
        except NimbleError as error:
            self.failure = str(error)

    def gather(
        self, numbers: np.ndarray, counts: Tensor | None = None, *more: Tensor
    ) -> np.ndarray:
        """Every rank's `numbers`, then its `counts` and `more` from the device. The one host sync.

        Their lengths must not depend on anything that is still to be agreed.
        """
        checksum = zlib.crc32(repr(self.facts).encode()) >> 1
        notes = self.steering.notes(self.device) if self.steering else [0] * NOTES
        header = np.array([checksum, bool(self.failure), *notes], numbers.dtype)
        self.transport.doing = self.facts["which call this is"]
        record = upload(np.concatenate([header, numbers]), self.device)
        if counts is not None:
            record = torch.cat([record, counts, *more])
        records = self.transport.gather(record).cpu().numpy()
        totals.count_gathers += 1
        if self.failure or records[:, :2].tobytes() != header[:2].tobytes() * len(records):
            raise NimbleError(explain(self._reports(), self.transport.global_ranks))
        if self.steering:
            self.steering.hear(records[:, 2 : 2 + NOTES], self.device)
        return records[:, 2 + NOTES :]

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
